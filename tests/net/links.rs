//! How links between hosts are chosen, and what they carry.

use std::collections::VecDeque;
use std::thread;

use halyard::{Endpoint, Peer, Selector};
use halyard_tests::{DEADLINE, Scratch};

use crate::hosts::{Host, isolated, isolated_output};
use crate::talk::{LOOPBACK, converse, finish, pass, pattern, refusal, try_open, until};

#[test]
fn hosts_with_only_ipv6_connect_on_first_use() {
    isolated(|| {
        let (near, far) = (Host::new(), Host::new());
        near.join(&far, "rail0", "2001:db8::{}/64");
        let (left, right) = (near.open(&[]), far.open(&[]));
        left.add_peer(&right.address()).unwrap();
        left.progress();
        assert_eq!(near.run("ss --no-header --tcp"), "");
        converse(&left, &right, "tcp");
        assert_eq!(near.run("ss --no-header --tcp").lines().count(), 1);
    });
}

#[test]
fn real_link_is_found_among_duplicate_bridges_and_dead_ends() {
    isolated(|| {
        let ([near, far], impostor, nowhere) = (Host::pair(), Host::new(), Host::new());
        // The far host's first three addresses lead home, to another endpoint, and to nothing.
        let containers = [Host::new(), Host::new()];
        for (host, container) in [&near, &far].into_iter().zip(&containers) {
            host.join(container, "docker0", "172.17.0.{}/16");
        }
        near.join(&impostor, "other", "198.51.100.{}/24");
        nowhere.join(&far, "other", "198.51.100.{}/24");
        near.join(&nowhere, "hole", "203.0.113.{}/24");
        nowhere.run("ip address flush dev hole");
        impostor.join(&far, "hole", "203.0.113.{}/24");
        let port = ("TCP_PORTS", "5000");
        let settings =
            [port, ("TCP_INTERFACES", "172.17.0.0/16,other,hole,rail0"), ("TCP_RAILS", "1")];
        let (left, right, wrong) =
            (near.open(&settings), far.open(&settings), impostor.open(&[port]));
        converse(&left, &right, "tcp");
        assert!(near.bytes_sent("rail0") > 3 << 20);
        assert_eq!(wrong.address_of(Peer::from_number(1)), None);
    });
}

#[test]
fn large_messages_are_striped_and_order_holds_though_one_rail_is_slow() {
    const MESSAGES: usize = 1_000_000;
    let length = |number: usize| match number {
        _ if number % 20_000 == 7 => (2 << 20) + number,
        _ if number % 1000 == 3 => 70_000,
        _ => 8 + number % 50,
    };
    isolated(|| {
        let [near, far] = Host::pair();
        near.join(&far, "rail1", "198.51.100.{}/24");
        near.run("tc qdisc add dev rail1 root tbf rate 400mbit burst 128k latency 1s");
        let (sender, receiver) = (near.open(&[]), far.open(&[]));
        let peer = pass(&sender, &receiver, 8);
        let sending = thread::spawn(move || {
            let mut window = VecDeque::new();
            for number in 0..MESSAGES {
                window.push_back(
                    sender.start_send(peer, 2, pattern(length(number), number)).unwrap(),
                );
                let oldest = window.pop_front_if(|_| number >= 2000);
                oldest.map(|oldest| sender.wait(oldest, DEADLINE).unwrap());
            }
            sender.flush(DEADLINE).unwrap();
        });
        let mut buffer = vec![0; 4 << 20];
        for number in 0..MESSAGES {
            let message = receiver.receive(Selector::tag(2), &mut buffer, DEADLINE).unwrap();
            assert!(
                buffer[..message.length] == pattern(length(number), number),
                "message {number}"
            );
        }
        sending.join().unwrap();
        assert!(near.bytes_sent("rail0") > 20 << 20 && near.bytes_sent("rail1") > 20 << 20);
    });
}

#[test]
fn peer_that_closes_before_its_second_rail_is_made_is_no_cause_for_a_warning() {
    let output = isolated_output(|| {
        let [near, far] = Host::pair();
        near.join(&far, "rail1", "198.51.100.{}/24");
        let (left, right) = (near.open(&[]), far.open(&[]));
        let is_dialling = || !near.run("ss --no-header --tcp state syn-sent").is_empty();
        // A wrong hardware address holds the dial up.
        near.run("ip neighbour add 198.51.100.2 lladdr 02:00:00:00:00:01 dev rail1");
        pass(&left, &right, 8);
        until("the dial", is_dialling);
        drop(right);
        near.run("ip neighbour delete 198.51.100.2 dev rail1");
        until("the dial to end", || !is_dialling());
    });
    output.inspect(|output| assert_eq!(output.stderr, ""));
}

#[test]
fn any_source_receives_keep_each_senders_order_across_backends() {
    isolated(|| {
        let [near, far] = Host::pair();
        let (receiver, local, remote) = (near.open(&[]), near.open(&[]), far.open(&[]));
        let senders = [&receiver, &local, &remote];
        let length = |number| if number % 10 == 0 { 100_000 } else { number };
        for number in 0..200 {
            for sender in senders {
                let peer = sender.add_peer(&receiver.address()).unwrap();
                sender.start_send(peer, 2, pattern(length(number), number)).unwrap();
            }
        }
        let mut seen = std::collections::BTreeMap::<_, usize>::new();
        for _ in 0..600 {
            let request = receiver.start_receive(Selector::tag(2), vec![0; 100_000]).unwrap();
            let message = finish(&receiver, request, &senders);
            let next = seen.entry(receiver.backend_of(message.envelope.peer).unwrap()).or_default();
            assert!(message.bytes() == pattern(length(*next), *next));
            *next += 1;
        }
        assert_eq!(format!("{seen:?}"), r#"{"self": 200, "shm": 200, "tcp": 200}"#);
    });
}

fn loopback_pair() -> (Endpoint, Endpoint, Peer) {
    let (sender, receiver) = (try_open(&LOOPBACK).unwrap(), try_open(&LOOPBACK).unwrap());
    let peer = pass(&sender, &receiver, 8);
    (sender, receiver, peer)
}

#[test]
fn burst_arrives_though_its_sender_makes_no_further_call() {
    let (sender, receiver, peer) = loopback_pair();
    for burst in [1, 2, 3, 4, 5, 100] {
        (0..burst).for_each(|number| assert!(sender.inject(peer, 2, &[number]).unwrap()));
        for number in 0..burst {
            let mut byte = [0];
            receiver.receive(Selector::tag(2), &mut byte, DEADLINE).unwrap();
            assert_eq!(byte, [number]);
        }
        sender.progress();
    }
}

#[test]
fn small_messages_share_segments_under_load() {
    isolated(|| {
        let host = Host::new();
        let (sender, receiver, peer) = host.enter(loopback_pair);
        (0..5000).for_each(|_| until("room", || sender.inject(peer, 2, &[0; 8]).unwrap()));
        (0..5000)
            .for_each(|_| _ = receiver.receive(Selector::tag(2), &mut [0; 8], DEADLINE).unwrap());
        // Alone in a segment, each would take 98 bytes.
        assert!(host.bytes_sent("lo") < 5000 * 50);
    });
}

#[test]
fn large_message_is_read_straight_into_its_buffer() {
    let (sender, receiver, _) = loopback_pair();
    pass(&sender, &receiver, 16 << 20);
    assert!(
        receiver.statistics().get("backends.tcp.bytes_received_in_place") > (16 << 20) * 99 / 100
    );
}

#[test]
fn containers_that_share_a_directory_use_shm_and_leave_no_file() {
    isolated(|| {
        let directory = Scratch::new();
        let settings = [("SOCKET_DIR", directory.to_str().unwrap())];
        converse(&Host::new().open(&settings), &Host::new().open(&settings), "shm");
        assert_eq!(directory.read_dir().unwrap().count(), 0);
    });
}

#[test]
fn new_mapping_at_an_old_address_is_sent_as_it_is_now() {
    for backend in ["shm", "tcp"] {
        let open = || try_open(&[("BACKENDS", backend), LOOPBACK[1]]).unwrap();
        send_from_new_mappings(open(), open());
    }
}

fn send_from_new_mappings(sender: Endpoint, receiver: Endpoint) {
    const LENGTH: usize = 1 << 20;
    let peer = pass(&sender, &receiver, 8);
    let receiving = thread::spawn(move || {
        for round in 0..20 {
            let mut bytes = vec![0; LENGTH];
            receiver.receive(Selector::tag(2), &mut bytes, DEADLINE).unwrap();
            assert!(bytes == pattern(LENGTH, round), "round {round}");
        }
    });
    let (mut place, rights) = (std::ptr::null_mut(), libc::PROT_READ | libc::PROT_WRITE);
    for round in 0..20 {
        let fixed = if round > 0 { libc::MAP_FIXED } else { 0 };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | fixed;
        // SAFETY: it replaces only the last round's mapping, which nothing borrows any more.
        let bytes = unsafe {
            place = libc::mmap(place, LENGTH, rights, flags, -1, 0);
            std::slice::from_raw_parts_mut(place.cast(), LENGTH)
        };
        bytes.copy_from_slice(&pattern(LENGTH, round));
        sender.send(peer, 2, bytes).unwrap();
    }
    receiving.join().unwrap();
}

#[test]
fn remote_peer_without_a_network_backend_is_a_clear_error() {
    isolated(|| {
        let [near, far] = Host::pair();
        let (networked, local) = (near.open(&[]), far.open(&[("BACKENDS", "self,shm")]));
        for (from, to) in [(&networked, &local), (&local, &networked)] {
            let error = refusal(from, &to.address());
            assert!(
                error.contains("another machine") && error.contains("no network backend"),
                "{error}"
            );
        }
    });
}
