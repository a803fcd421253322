//! Runs both sides of the handshake on any bytes, for property tests and for the fuzzer.
//!
//! No generator can guess a proof. So the first byte of an input says how many messages the far
//! end gets right, and the other bytes follow those.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use halyard_config::Settings;
use halyard_hal::{Card, Descriptor, Peer};
use zerocopy::{IntoBytes, transmute};

use super::arrival::Arrival;
use super::dial::{Dial, Goal};
use super::line::Line;
use super::wire::{Challenge, Hello, Opening, Proof, Reply, Role, Text};
use super::worker::Token;
use super::{News, Offering, Service};
use crate::Address;

const NONCE: [u8; 16] = [7; 16];

fn start() -> Service {
    let offering =
        Offering { name: "shm".into(), card: Card::default(), network: false, shortfall: None };
    Service::start(&Settings::default(), None, vec![offering], Box::new(|_| unreachable!()))
        .unwrap()
}

/// Our end of a connection, and the far end.
fn connection() -> (Line, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    (Line::new(Descriptor::new(ours), true).unwrap(), theirs)
}

/// Whether a caller that gets `right` messages right, and then sends `bytes`, is linked.
fn links_caller(right: u8, bytes: &[u8]) -> bool {
    let (service, (line, mut caller)) = (start(), connection());
    let (shared, mut arrival) = (&service.shared, Arrival::new(line));
    if right > 0 {
        caller.write_all(Opening::new(NONCE).as_bytes()).unwrap();
        assert!(arrival.hear(shared).is_err());
    }
    if right > 1 {
        let mut said = [0; size_of::<Opening>()];
        caller.read_exact(&mut said).unwrap();
        let Opening { nonce, .. } = transmute!(said);
        caller.write_all(Proof::new(service.address(), Role::Dialler, &nonce).as_bytes()).unwrap();
    }
    caller.write_all(bytes).unwrap();
    let heard = arrival.hear(shared);
    let mut unread = vec![0; bytes.len() + 1];
    let read = bytes.len() - nix::unistd::read(&arrival.line.socket, &mut unread).unwrap_or(0);
    let allowed = [size_of::<(Opening, Proof)>(), size_of::<Proof>(), size_of::<Hello>()];
    assert!(read <= allowed[usize::from(right)], "it read {read} bytes");
    let Ok(Some(hello)) = heard else { return false };
    assert!(right > 1, "a caller got in without the secret");
    let Ok(address) = Address::from_bytes(&hello.address) else { return false };
    assert!(address.listeners().count() < 8);
    let linked = arrival.link(shared, &address, &hello).unwrap();
    linked.inspect(|&peer| check_link(&service, peer)).is_some()
}

/// Whether an acceptor that gets `right` messages right, and then sends `bytes`, is linked.
fn links_acceptor(right: u8, bytes: &[u8]) -> bool {
    let (service, (line, mut acceptor)) = (start(), connection());
    let (shared, address) = (&service.shared, Address::new(1, [1; 16]));
    let challenge = Challenge {
        id: address.id().into(),
        proof: Proof::new(&address, Role::Acceptor, &NONCE),
        backends: Text::new("shm"),
    };
    let honest = [Opening::new(NONCE).as_bytes().to_vec(), challenge.as_bytes().to_vec()];
    acceptor.write_all(&[&honest[..right.into()].concat(), bytes].concat()).unwrap();
    let peer = service.add_peer(&address).unwrap();
    shared.directory().start_dialling(peer);
    let mut dial = Dial::new(shared, Token::LinkDial(peer), peer, address, Goal::Link);
    let linked = dial.succeeds_on(shared, line, NONCE);
    let mut said = [0; size_of::<(Opening, Proof, Hello)>()];
    let told_more = acceptor.read(&mut said).unwrap() > size_of::<Opening>();
    assert!(right > 1 || !(linked || told_more), "an acceptor was trusted without the secret");
    if linked {
        assert_eq!(bytes[0], Reply::ACCEPTED);
        check_link(&service, peer);
    }
    linked
}

/// Panics unless what the engine and the user are told of `peer` is in range.
fn check_link(service: &Service, peer: Peer) {
    let [News::Linked { contact, .. }] = &service.take_news()[..] else { panic!("it is no news") };
    assert!((1..Peer::LIMIT).contains(&contact.known_as.number()));
    assert!(!service.describe(peer).contains(char::is_control));
}

/// Panics if `input` gets anything of either side without the secret, or harms it with the secret.
pub fn check_handshake(input: &[u8]) {
    // More would only fill the socket.
    let Some((right, bytes)) = input[..input.len().min(4096)].split_first() else { return };
    links_caller(right % 3, bytes);
    links_acceptor(right % 3, bytes);
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::wire::Introduction;
    use super::*;

    /// A sound hello and a sound reply.
    fn messages() -> [Vec<u8>; 2] {
        let introduction =
            Introduction::new("far", Some(3)).to(Peer::from_number(1), &Card::default());
        let reply = Reply::new(Reply::ACCEPTED, "", introduction.clone());
        let (address, backend) = (Address::new(1, [1; 16]).to_bytes(), Text::new("shm"));
        let hello = Hello { purpose: Hello::LINK, address, backend, introduction };
        [hello.as_bytes().into(), reply.as_bytes().into()]
    }

    #[test]
    fn only_a_whole_message_after_a_proof_makes_a_link() {
        let sides: [fn(u8, &[u8]) -> bool; 2] = [links_caller, links_acceptor];
        for (links, message) in sides.into_iter().zip(messages()) {
            assert_eq!([0, 1, 2].map(|right| links(right, &message)), [false, false, true]);
            assert!(!links(2, &message[..message.len() - 1]));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..Default::default() })]

        #[test]
        fn junk_at_any_step_does_no_harm(input in vec(any::<u8>(), 0..1000)) {
            check_handshake(&input);
        }

        #[test]
        fn damaged_messages_do_no_harm(
            side in 0..2usize,
            changes in vec((0..220usize, any::<u8>()), 1..12),
        ) {
            let mut message = messages()[side].clone();
            changes.into_iter().for_each(|(at, byte)| message[at] = byte);
            check_handshake(&[&[2], &message[..]].concat());
        }
    }
}
