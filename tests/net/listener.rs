//! What an endpoint's TCP listener lets in. Each test dials only a listener that it opened.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread;

use halyard::{Address, Peer};
use halyard_tests::DEADLINE;

use crate::hosts::{Host, isolated};
use crate::talk::{LOOPBACK, converse, descriptors, pattern, refusal, try_open};

const PORT: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 5000);
const AT_PORT: [(&str, &str); 3] = [LOOPBACK[0], LOOPBACK[1], ("TCP_PORTS", "5000")];

/// What a rank of wire version 999 says first.
fn foreign_opening() -> Vec<u8> {
    [&b"HLYD"[..], &999u32.to_le_bytes(), &[0; 16]].concat()
}

/// Sends `bytes` to the listener, and gives what comes back before it hangs up.
fn answer_to(bytes: &[u8]) -> Vec<u8> {
    let (mut stream, mut answer) = (TcpStream::connect(PORT).unwrap(), Vec::new());
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream.write_all(bytes).unwrap();
    let end = stream.read_to_end(&mut answer).map_err(|cause| cause.kind());
    assert!(matches!(end, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    answer
}

#[test]
fn only_a_network_backend_opens_a_port_and_only_in_the_range() {
    isolated(|| {
        let [host, _other] = Host::pair();
        let listening = || host.run("ss --no-header --numeric --listening --tcp");
        let _local = host.open(&[("BACKENDS", "self,shm")]);
        assert_eq!(listening(), "");
        let range = [("TCP_PORTS", "5000-5001")];
        let _both = [host.open(&range), host.open(&range)];
        assert!(["192.0.2.1:5000", "192.0.2.1:5001"].iter().all(|it| listening().contains(it)));
        let error = host.enter(|| try_open(&range)).err().unwrap().to_string();
        assert!(error.contains("no TCP port is free in 5000-5001"), "{error}");
    });
}

#[test]
fn absent_interface_fails_start_up_and_the_real_ones_are_listed() {
    isolated(|| {
        let [host, _other] = Host::pair();
        let error =
            host.enter(|| try_open(&[("TCP_INTERFACES", "ib0")])).err().unwrap().to_string();
        assert!(error.contains("\"ib0\"") && error.contains("rail0 (192.0.2.1/24)"), "{error}");
    });
}

#[test]
fn junk_and_silence_are_dropped_and_keep_no_peer_out() {
    const SILENT: usize = 400;
    isolated(|| {
        Host::new().enter(|| {
            let (server, client) = (try_open(&AT_PORT).unwrap(), try_open(&LOOPBACK).unwrap());
            assert_eq!(answer_to(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"), b"");
            // A right opening, taken from the endpoint itself, and then a wrong proof.
            let opening = answer_to(&foreign_opening());
            answer_to(&[opening, pattern(1000, 0)].concat());
            assert_eq!(server.address_of(Peer::from_number(1)), None);

            let before = descriptors();
            let silent: Vec<_> = (0..SILENT).map(|_| TcpStream::connect(PORT).unwrap()).collect();
            converse(&client, &server, "tcp");
            assert!(descriptors() < before + SILENT + 80);
            for mut stream in silent {
                stream.set_read_timeout(Some(DEADLINE)).unwrap();
                assert_eq!(stream.read_to_end(&mut Vec::new()).unwrap(), 0);
            }
        });
    });
}

#[test]
fn ranks_of_different_wire_versions_refuse_each_other() {
    isolated(|| {
        let [near, far] = Host::pair();
        let former: Address = far.open(&[("TCP_PORTS", "5000")]).address();
        let listener = far.enter(|| TcpListener::bind("192.0.2.2:5000").unwrap());
        let foreign = thread::spawn(move || {
            let (mut stream, mut opening) = (listener.accept().unwrap().0, [0; 24]);
            stream.read_exact(&mut opening).and(stream.write_all(&foreign_opening())).unwrap();
            opening
        });
        let error = refusal(&near.open(&[]), &former);
        assert!(error.contains("it speaks wire version 999 and this process speaks"), "{error}");

        // As the acceptor, it names its own version and says no more.
        let _server = near.open(&AT_PORT);
        let answer = near.enter(|| answer_to(&foreign_opening()));
        assert_eq!((answer.len(), &answer[..8]), (24, &foreign.join().unwrap()[..8]));
    });
}
