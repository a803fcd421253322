//! The shipped rings, inbox and bell, with loom's atomics in place of the processor's.

#![allow(dead_code, reason = "the modules hold more than these tests use")]

#[path = "../src/inbound.rs"]
mod inbound;
#[path = "../src/mailbox.rs"]
mod mailbox;
#[path = "../src/outbound.rs"]
mod outbound;
#[path = "../src/ring.rs"]
mod ring;

/// A pair of heavy and light barriers acts as a full fence on each side.
mod sync {
    pub use loom::sync::atomic::{AtomicU32, AtomicU64};
    use loom::sync::atomic::{Ordering, fence};

    pub fn light_barrier() {
        fence(Ordering::SeqCst);
    }

    pub fn heavy_barrier() -> bool {
        fence(Ordering::SeqCst);
        true
    }
}

use std::time::Duration;

use halyard_hal::{Error, Flow, Header, Payload, Peer, Sink};
use inbound::{Inbound, Senders};
use loom::thread;
use mailbox::{Front, INBOX, Mailbox, RingState, Shape, Slot};
use outbound::{BUSY_AFTER, Outbound};

/// Runs `test` under every schedule, with a mailbox of an inbox and one ring.
fn explore(slots: u32, test: fn(Mailbox)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.max_branches = 20_000;
    let start = std::time::Instant::now();
    model.check(move || {
        assert!(start.elapsed() < Duration::from_secs(300), "the model ran past its deadline");
        let slot = |_| Slot { control: 0.into(), words: [0.into(), 0.into()], body: [0; 5].into() };
        let (front, states) = (Front::default(), [RingState::default(), RingState::default()]);
        let memory: Vec<_> = (0..2 * slots).map(slot).collect();
        let shape = Shape { rings: 2, slots, bytes: 1024 };
        // SAFETY: the parts outlive the test, which joins its threads and sends no payloads.
        test(unsafe {
            Mailbox::new(shape, &front, states.as_ptr(), memory.as_ptr(), std::ptr::null_mut())
        });
    });
}

/// The numbers received from each of two senders.
#[derive(Default)]
struct Log([Vec<u64>; 2]);

impl Sink for Log {
    fn frame(&mut self, peer: Peer, header: Header, _: Payload<'_>) -> Flow {
        assert_eq!(header.words[1], !header.words[0], "a frame was read before it was whole");
        self.0[peer.index()].push(header.words[0]);
        Flow::Continue
    }

    fn failed(&mut self, peer: Peer, error: Error) {
        panic!("{peer}: {error}");
    }
}

/// Senders that the receiver never answers.
struct Strangers;

impl Senders for Strangers {
    fn heard(&mut self, _: Peer) {}

    fn heard_at_length(&mut self, _: Peer) {}

    fn room_made(&mut self, _: Peer) {}

    fn take_cell(&mut self, _: Peer, _: ring::Cell, _: usize) -> Option<*mut u8> {
        None
    }
}

fn sender(mailbox: Mailbox, number: u32) -> Outbound {
    Outbound::new(mailbox, Peer::from_number(number))
}

fn try_send(outbound: &mut Outbound, number: u64) -> bool {
    outbound.push(Header { words: [number, !number], kind: 0 }, 0, |_| 0)
}

/// Sends the numbers from `first` until one does not fit or `count` have, and says how many did.
fn send_some(outbound: &mut Outbound, first: u64, count: u64) -> u64 {
    (first..first + count).take_while(|&number| try_send(outbound, number)).count() as u64
}

/// Brings sender 0 to where it has sent `frames` and all have been read.
fn warm_up(mailbox: Mailbox, frames: u32) -> (Outbound, Inbound, Log) {
    let (mut outbound, mut inbound, mut log) =
        (sender(mailbox, 0), Inbound::new(mailbox), Log::default());
    for number in 0..frames {
        assert!(try_send(&mut outbound, number.into()));
        inbound.poll(&mut log, &mut Strangers);
    }
    (outbound, inbound, log)
}

/// Polls beside `senders` and after them; then each one's numbers must have come, in order.
fn receive_from(senders: Vec<thread::JoinHandle<u64>>, mut inbound: Inbound, mut log: Log) {
    inbound.poll(&mut log, &mut Strangers);
    let sent: Vec<_> = senders.into_iter().map(|sender| sender.join().unwrap()).collect();
    while inbound.poll(&mut log, &mut Strangers) {}
    for (received, sent) in log.0.iter().zip(sent) {
        assert_eq!(*received, (0..sent).collect::<Vec<_>>());
    }
}

const BUSY: u64 = BUSY_AFTER as u64;

#[test]
fn ring_wraps_without_losing_or_tearing_a_frame() {
    explore(2, |mailbox| {
        let (mut outbound, inbound, log) = warm_up(mailbox, BUSY_AFTER);
        let sending = thread::spawn(move || BUSY + send_some(&mut outbound, BUSY, 4));
        receive_from(vec![sending], inbound, log);
    });
}

#[test]
fn inbox_keeps_each_of_two_senders_in_order() {
    explore(4, |mailbox| {
        let spawn = |number| thread::spawn(move || send_some(&mut sender(mailbox, number), 0, 2));
        receive_from(vec![spawn(0), spawn(1)], Inbound::new(mailbox), Log::default());
    });
}

#[test]
fn order_holds_into_a_ring_and_out_of_it() {
    explore(8, |mailbox| {
        let (mut outbound, inbound, log) = warm_up(mailbox, BUSY_AFTER - 1);
        mailbox.ring(INBOX).writer().ring_wanted.store(1, std::sync::atomic::Ordering::Relaxed);
        let sending = thread::spawn(move || {
            assert_eq!(send_some(&mut outbound, BUSY - 1, 2), 2);
            assert!(!outbound.return_idle_ring() && outbound.return_idle_ring());
            BUSY + 1 + send_some(&mut outbound, BUSY + 1, 1)
        });
        receive_from(vec![sending], inbound, log);
    });
}

#[test]
fn sleeper_sees_the_frame_or_is_woken() {
    explore(2, |mailbox| {
        let sending =
            thread::spawn(move || try_send(&mut sender(mailbox, 0), 0) && mailbox.bell().answer());
        mailbox.bell().arm();
        let seen = Inbound::new(mailbox).poll(&mut Log::default(), &mut Strangers);
        assert!(sending.join().unwrap() || seen, "a wake-up was lost");
    });
}

#[test]
fn sender_that_dies_with_the_inbox_locked_blocks_nobody() {
    explore(4, |mailbox| {
        let (mut inbound, mut log, dead) =
            (Inbound::new(mailbox), Log::default(), Peer::from_number(1));
        // It took the lock and published a frame, but never stored its position.
        let inbox = mailbox.ring(INBOX);
        inbox.writer().owner.store(mailbox::mark(dead), std::sync::atomic::Ordering::Relaxed);
        assert!(ring::Producer::new(inbox, dead, None).push(
            Header { words: [0, !0], kind: 0 },
            0,
            |_| 0
        ));
        let early = thread::spawn(move || send_some(&mut sender(mailbox, 0), 0, 1));
        inbound.drain(dead, &mut log, &mut Strangers);
        inbound.reclaim(dead);
        let sent = early.join().unwrap();
        assert!(try_send(&mut sender(mailbox, 0), sent));
        while inbound.poll(&mut log, &mut Strangers) {}
        assert_eq!(log.0, [(0..=sent).collect(), vec![0]]);
    });
}
