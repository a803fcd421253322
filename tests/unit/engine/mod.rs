//! The engine through its safe API, over `self`, `shm` and `tcp`.

mod allocation;
mod closing;
mod flow;
mod life;
mod messages;
mod processes;
mod sleepers;
mod waits;

use std::time::{Duration, Instant};

use halyard::{Builder, Completed, Endpoint, Outcome, Peer, Request};
use halyard_tests::{DEADLINE, in_time};

type Changes = &'static [(&'static str, &'static str)];

const SMALLEST: Changes = &[("SHM_RINGS", "1"), ("SHM_RING_SLOTS", "2"), ("SHM_RING_BYTES", "1K")];
const TCP: Changes =
    &[("BACKENDS", "self,tcp"), ("TCP_INTERFACES", "lo"), ("TCP_EAGER_LIMIT", "128K")];
/// Settings under which every protocol takes each of its paths.
const VARIANTS: [Changes; 5] =
    [&[], SMALLEST, &[("SHM_CMA", "no")], &[("SHM_EAGER_LIMIT", "0")], TCP];
/// Lengths on both sides of each threshold.
#[rustfmt::skip]
const LENGTHS: [usize; 16] = [
    0, 1, 8, 32, 33, 40, 41, 2048, 4096, 4097, 16 << 10, (16 << 10) + 1, 128 << 10, (128 << 10) + 1,
    300_000, (1 << 20) + 3,
];

fn builder(changes: Changes) -> Builder {
    let local = Endpoint::builder().set("BACKENDS", "self,shm");
    changes.iter().fold(local, |builder, (name, value)| builder.set(*name, value))
}

/// Bytes that depend on their offset and on `seed`.
fn pattern(seed: usize, length: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 251 + at / 65521 + seed * 7) as u8).collect()
}

/// Two connected endpoints that one thread drives.
struct Pair {
    sender: Endpoint,
    receiver: Endpoint,
    /// The receiver, as the sender knows it.
    to: Peer,
    /// The sender, as the receiver knows it.
    from: Peer,
}

impl Pair {
    fn new(changes: Changes) -> Self {
        let (sender, receiver) =
            (builder(changes).open().unwrap(), builder(changes).open().unwrap());
        let to = sender.add_peer(&receiver.address()).unwrap();
        let from = receiver.add_peer(&sender.address()).unwrap();
        sender.connect(to, DEADLINE).unwrap();
        receiver.connect(from, DEADLINE).unwrap();
        Self { sender, receiver, to, from }
    }

    /// Runs `test` under each of [`VARIANTS`].
    fn each(test: fn(Self)) {
        in_time(move || VARIANTS.into_iter().map(Self::new).for_each(test));
    }

    fn until<T>(&self, mut found: impl FnMut() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(found) = found() {
                return found;
            }
            assert!(start.elapsed() < DEADLINE, "timed out");
            self.spin(1);
        }
    }

    fn spin(&self, rounds: usize) {
        for _ in 0..rounds {
            self.sender.progress();
            self.receiver.progress();
        }
    }

    fn flush(&self) {
        self.until(|| self.sender.flush(Duration::ZERO).ok());
    }

    fn sent(&self, request: Request) -> Completed {
        self.until(|| self.sender.test(request).unwrap())
    }

    fn received(&self, request: Request) -> Completed {
        self.until(|| self.receiver.test(request).unwrap())
    }
}

#[track_caller]
fn assert_holds(completed: &Completed, bytes: &[u8]) {
    assert!(matches!(completed.outcome, Outcome::Done), "{:?}", completed.outcome);
    assert!(completed.bytes() == bytes, "{} bytes are wrong", bytes.len());
}

#[track_caller]
fn failure(completed: Completed) -> halyard::Error {
    match completed.outcome {
        Outcome::Failed(error) => error,
        outcome => panic!("{outcome:?} is no failure"),
    }
}
