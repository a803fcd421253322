//! Small conversations between endpoints that one thread drives.

use std::thread;
use std::time::{Duration, Instant};

use halyard::{Completed, Endpoint, Error, Outcome, Peer, Request, Result, Selector};
use halyard_tests::DEADLINE;

/// Settings under which two endpoints of one host talk by TCP, and only on loopback.
pub const LOOPBACK: [(&str, &str); 2] = [("BACKENDS", "self,tcp"), ("TCP_INTERFACES", "lo")];

pub fn try_open(settings: &[(&str, &str)]) -> Result<Endpoint> {
    settings
        .iter()
        .fold(Endpoint::builder(), |builder, (name, value)| builder.set(*name, value))
        .open()
}

#[track_caller]
pub fn until(awaited: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < DEADLINE, "timed out waiting for {awaited}");
        if start.elapsed() > Duration::from_millis(50) {
            thread::sleep(Duration::from_micros(50));
        }
    }
}

/// How many files this process has open.
pub fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Bytes that depend on their offset and on `seed`.
pub fn pattern(length: usize, seed: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 251 + at / 4099 + seed) as u8).collect()
}

/// Waits for a request of `owner`, while `others` make progress too.
#[track_caller]
pub fn finish(owner: &Endpoint, request: Request, others: &[&Endpoint]) -> Completed {
    let mut completed = None;
    until("a request", || {
        others.iter().for_each(|other| other.progress());
        completed = owner.test(request).unwrap();
        completed.is_some()
    });
    completed.unwrap()
}

/// The error that a request of `owner` ends in.
#[track_caller]
pub fn failure(owner: &Endpoint, request: Request) -> Error {
    match finish(owner, request, &[]).outcome {
        Outcome::Failed(error) => error,
        other => panic!("{other:?}"),
    }
}

/// Sends a message, checks what arrives, and gives the sender's number for the receiver.
#[track_caller]
pub fn pass(from: &Endpoint, to: &Endpoint, length: usize) -> Peer {
    let (peer, bytes) = (from.add_peer(&to.address()).unwrap(), pattern(length, length));
    let receive = to.start_receive(Selector::tag(1), vec![0; length]).unwrap();
    let sent = finish(from, from.start_send(peer, 1, bytes.clone()).unwrap(), &[to]);
    assert!(matches!(sent.outcome, Outcome::Done), "{:?}", sent.outcome);
    assert!(finish(to, receive, &[from]).bytes() == bytes, "{length} bytes arrived wrong");
    peer
}

/// Passes messages of each protocol both ways, and checks which backend carried them.
#[track_caller]
pub fn converse(left: &Endpoint, right: &Endpoint, backend: &str) {
    for length in [0, 8, 5000, 65536, 65537, 3 << 20] {
        for (from, to) in [(left, right), (right, left)] {
            assert_eq!(from.backend_of(pass(from, to, length)).unwrap(), backend);
        }
    }
}

/// Why `from` cannot connect to `to`.
#[track_caller]
pub fn refusal(from: &Endpoint, to: &halyard::Address) -> String {
    from.connect(from.add_peer(to).unwrap(), DEADLINE).unwrap_err().to_string()
}
