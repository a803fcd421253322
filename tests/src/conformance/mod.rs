//! What every backend must do, as tests over [`Endpoint`]. [`conformance!`](crate::conformance!)
//! runs them all on one kind of endpoint, bare and behind [`Stalling`].

mod network;
mod stalling;
mod transfers;

use halyard_hal::{Endpoint, Header, Rest, Span};
use network::peer;
pub use network::{Fixture, Network, frame};
pub use stalling::Stalling;
pub use transfers::*;

/// Defines a module of tests that hold `$fixture`, a [`Fixture`], to the backend contract.
#[macro_export]
macro_rules! conformance {
    ($name:ident, $fixture:expr) => {
        mod $name {
            #[allow(unused_imports)]
            use super::*;
            $crate::conformance!(@each $fixture;
                frames_of_every_length_arrive_whole_and_in_order,
                full_backend_refuses_and_then_recovers,
                frame_is_as_long_as_its_filler_says,
                each_of_many_senders_stays_in_order,
                armed_endpoint_is_woken_by_a_frame,
                detaching_delivers_what_has_arrived,
                get_reads_the_peer_if_it_is_offered,
                gets_finish_once_with_the_bytes_asked_for,
                get_beyond_its_registration_fails,
                deregistered_memory_is_no_longer_read
            );
        }
    };
    (@each $fixture:expr; $($test:ident),+) => {$(
        #[test]
        fn $test() {
            $crate::conformance::$test(&$fixture);
            $crate::conformance::$test(&$crate::conformance::Stalling::around($fixture));
        }
    )+};
}

/// Lengths on both sides of each power of two, with every kind and header bit, in both directions.
pub fn frames_of_every_length_arrive_whole_and_in_order(fixture: &impl Fixture) {
    let mut network = Network::new(fixture, 1);
    let (other, longest) = (network.spoke(0), network.reach.max_payload);
    assert!(longest >= 64 && (1..=longest).contains(&network.reach.min_piece));
    let edges =
        (7..usize::BITS - 1).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    let lengths = (0..=130).chain(edges).chain([longest]).filter(|&length| length <= longest);
    for (number, length) in lengths.cycle().take(600).enumerate() {
        network.send(0, other, frame(number, length));
        network.send(other, 0, frame(!number, length));
    }
    network.settle();
}

/// A receiver that does not poll stops its sender, which loses nothing and later goes on.
pub fn full_backend_refuses_and_then_recovers(fixture: &impl Fixture) {
    let mut network = Network::new(fixture, 1);
    let sender = network.spoke(0);
    for length in [0, network.reach.max_payload] {
        network.send(sender, 0, frame(0, length));
        let mut refusals = 0;
        for number in 0.. {
            assert!(number * length.max(16) < 1 << 30, "a gigabyte was accepted and none read");
            refusals =
                if network.try_send(sender, 0, frame(number, length)) { 0 } else { refusals + 1 };
            if refusals == 100 {
                break;
            }
        }
        network.settle();
    }
}

/// A filler may write less than it asked room for, and is called only when the frame is taken.
pub fn frame_is_as_long_as_its_filler_says(fixture: &impl Fixture) {
    let mut network = Network::new(fixture, 1);
    let (sender, capacity) = (network.spoke(0), network.reach.max_payload);
    for (number, length) in
        [0, 1, 40, 41, capacity - 1, capacity].repeat(20).into_iter().enumerate()
    {
        let (header, payload) = frame(number, length);
        network.until("room", |network| {
            let mut called = false;
            let sent = network.nodes[sender].send_with(peer(0), header, capacity, |room| {
                assert_eq!(room.len(), capacity);
                called = true;
                halyard_hal::Payload::from(&payload[..]).write_to(room)
            });
            assert_eq!(sent, called);
            sent
        });
        network.expect(sender, 0, (header, payload));
    }
    network.settle();
}

/// Twelve senders take turns at being the busy ones.
pub fn each_of_many_senders_stays_in_order(fixture: &impl Fixture) {
    let mut network = Network::new(fixture, 12);
    for number in 0..3000 {
        let sender = network.spoke((number / 500 * 4 + number % 5) % 12);
        network.send(sender, 0, frame(number, number * 7 % 65));
        if number % 500 == 0 {
            // Long enough for a backend's housekeeping.
            (0..10_000).for_each(|_| _ = network.poll_all());
        }
    }
    network.settle();
}

/// After [`Endpoint::arm`] and one more poll, a frame makes the descriptor readable.
pub fn armed_endpoint_is_woken_by_a_frame(fixture: &impl Fixture) {
    let mut network = Network::new(fixture, 1);
    let sender = network.spoke(0);
    for number in 0..50 {
        network.send(sender, 0, frame(number, 8));
        network.settle();
        network.nodes[0].disarm();
        let may_sleep = network.nodes[0].arm() == Rest::UntilWoken && !network.poll(0);
        if network.try_send(sender, 0, frame(number, 8)) {
            if sender == 0 {
                assert_eq!(network.nodes[0].arm(), Rest::Busy, "it would sleep on its own frame");
            } else if may_sleep {
                network.wait_until_readable(0, sender);
            }
        }
        network.settle();
    }
}

/// Frames that were flushed before their sender went away are not lost.
pub fn detaching_delivers_what_has_arrived(fixture: &impl Fixture) {
    let mut network = Network::new(fixture, 2);
    for spoke in 0..2 {
        let sender = network.spoke(spoke);
        (0..20).for_each(|number| network.send(sender, 0, frame(number, 50)));
        network.until("a flush", |network| network.nodes[sender].flushed(peer(0)));
        network.detach(0, sender);
        assert!(network.all_arrived(), "frames were lost");
        if sender == 0 {
            break;
        }
    }
}

/// A backend that offers `get` copies exactly the bytes asked for.
pub fn get_reads_the_peer_if_it_is_offered(fixture: &impl Fixture) {
    let mut network = Network::new(fixture, 1);
    let (owner, (_, theirs)) = (network.spoke(0), frame(1, 300_000));
    let mut ours = vec![0; theirs.len()];
    let local = Span::of_mut(&mut ours[1..299_999]);
    // SAFETY: both ranges are within live vectors.
    let result = unsafe { network.nodes[0].get(peer(owner), local, theirs[1..].as_ptr() as u64) };
    if network.reach.get_limit > 0 {
        result.unwrap();
        assert!(ours[1..299_999] == theirs[1..299_999]);
    }
    assert_eq!((ours[0], ours[299_999]), (0, 0));
}

/// A frame as the tests keep it.
pub type Frame = (Header, Vec<u8>);
