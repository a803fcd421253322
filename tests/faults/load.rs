//! Ten times the usual load, and a soak.

use std::mem::MaybeUninit;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use halyard::raw::{Buffer, Packer, Payload, SendMode};
use halyard::{Endpoint, Outcome, Peer, Request, Selector};
use halyard_tests::connectx::Fabric;
use halyard_tests::{DEADLINE, Footprint, Run, again, in_time, role, staged};
use nix::time::{ClockId, clock_gettime};

use crate::containers::{all_to_all, assert_passed};
use crate::soak::{self, soak};
use crate::talk::{pass, until};
use crate::{BACKENDS, open};

#[test]
fn all_to_all_of_256_ranks_takes_no_more_shared_memory_each_than_one_of_25() {
    let shared_by_each = |ranks| {
        let report = all_to_all(ranks, 64, "shm", "exec");
        assert_passed(&report, ranks, "shm");
        assert_eq!(report.output.complaints(), "");
        report.stats.sum("/backends/shm/shared_bytes") / ranks as u64
    };
    assert_eq!(shared_by_each(256), shared_by_each(25));
}

struct Pair {
    sender: Endpoint,
    receiver: Endpoint,
    to: Peer,
}

impl Pair {
    fn send(&self, tags: impl Iterator<Item = u64>) -> Vec<Request> {
        tags.map(|tag| self.sender.start_send(self.to, tag, vec![0; 8]).unwrap()).collect()
    }

    fn offer(&self, count: u64) -> Vec<Request> {
        (0..count)
            .map(|_| self.sender.start_send_synchronous(self.to, 0, vec![]).unwrap())
            .collect()
    }

    fn receive(&self, tags: impl Iterator<Item = u64>) -> Vec<Request> {
        let post = |tag| self.receiver.start_receive(Selector::tag(tag), vec![0; 8]).unwrap();
        tags.map(post).collect()
    }

    fn await_arrival(&self, count: u64) {
        let arrived = || self.receiver.statistics().get("matching.unexpected") >= count;
        until("arrivals", || {
            (0..100).for_each(|_| (self.sender.progress(), self.receiver.progress()).0);
            arrived()
        });
    }

    /// Takes the results of both ends' requests, and says how many were cancelled.
    fn settle(&self, sends: Vec<Request>, receives: Vec<Request>) -> usize {
        let (mut left, mut cancelled) = (sends.len() + receives.len(), 0);
        while left > 0 {
            for endpoint in [&self.sender, &self.receiver] {
                while let Some(completed) = endpoint.wait_next(Duration::ZERO) {
                    assert!(!matches!(completed.outcome, Outcome::Failed(_)), "{completed:?}");
                    cancelled += usize::from(matches!(completed.outcome, Outcome::Cancelled));
                    left -= 1;
                }
            }
        }
        cancelled
    }

    fn cancel_sends(&self, sends: Vec<Request>) {
        let count = sends.len();
        scattered(count as u64).for_each(|at| assert!(self.sender.cancel(sends[at as usize])));
        assert_eq!(self.settle(sends, Vec::new()), count);
    }
}

/// Each number below `count` once, in no order.
fn scattered(count: u64) -> impl Iterator<Item = u64> {
    (0..count).map(move |at| at * 1_000_003 % count)
}

type Work = fn(&Pair, u64);

const WORKS: [(&str, Work); 5] = [
    ("posted receives", |pair, count| {
        let receives = pair.receive(0..count);
        pair.settle(pair.send(scattered(count)), receives);
    }),
    ("unexpected messages", |pair, count| {
        let sends = pair.send(0..count);
        pair.await_arrival(count);
        pair.settle(sends, pair.receive(scattered(count)));
    }),
    ("cancelled receives", |pair, count| {
        let receives = pair.receive(0..count);
        scattered(count).for_each(|at| assert!(pair.receiver.cancel(receives[at as usize])));
        assert_eq!(pair.settle(Vec::new(), receives), count as usize);
    }),
    ("cancelled queued sends", |pair, count| pair.cancel_sends(pair.offer(count))),
    ("cancelled offers", |pair, count| {
        let sends = pair.offer(count);
        pair.await_arrival(count);
        pair.cancel_sends(sends);
    }),
];

/// It counts processor time, which load on the machine hardly changes. Work that is quadratic takes
/// a hundred times as long, and caches account for the rest of the margin.
#[test]
fn ten_times_the_requests_take_time_and_memory_in_proportion() {
    const USUAL: u64 = 10_000;
    let used = || Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap());
    let cost = move |backend, work: Work, count| {
        let (sender, receiver) = (open(backend, &[]), open(backend, &[]));
        let pair = Pair { to: pass(&sender, &receiver, 0), sender, receiver };
        let (before, start) = (Footprint::now(), used());
        work(&pair, count);
        (used() - start, before.growth(count as usize).heap)
    };
    in_time(move || {
        for (backend, (name, work)) in
            BACKENDS.into_iter().flat_map(|it| WORKS.map(|work| (it, work)))
        {
            let trial = || (cost(backend, work, USUAL), cost(backend, work, 10 * USUAL));
            let mut trials =
                (0..4).map(|_| trial()).inspect(|it| println!("{backend}, {name}: {it:?}"));
            let is_linear =
                trials.any(|(usual, tenfold)| tenfold.0 < 30 * usual.0 && tenfold.1 < 2048);
            assert!(is_linear, "{name} over {backend}");
        }
    });
}

/// Stops its engine in the middle of a send, between two meetings.
struct Stall(Arc<Barrier>);

impl Packer for Stall {
    fn length(&self) -> usize {
        1
    }

    fn pack(&mut self, into: &mut [MaybeUninit<u8>]) -> usize {
        (0..2).for_each(|_| _ = self.0.wait());
        into[0].write(0);
        1
    }

    fn unpack(&mut self, _: Payload<'_>) {
        unreachable!("it is only sent");
    }
}

/// So they share no lock, which is what keeps such threads from scaling in other libraries.
#[test]
fn threads_with_endpoints_of_their_own_go_on_while_another_is_stuck_inside_its_engine() {
    let pair = |backend| {
        let (sender, receiver) = (open(backend, &[]), open(backend, &[]));
        Pair { to: pass(&sender, &receiver, 0), sender, receiver }
    };
    in_time(move || {
        for backend in BACKENDS {
            let (stuck, meeting) = (pair(backend), Arc::new(Barrier::new(2)));
            let stall = Buffer::Packed(Box::new(Stall(meeting.clone())));
            let stuck = thread::spawn(move || {
                // SAFETY: the packer owns all that it touches.
                unsafe { stuck.sender.send_raw(stuck.to, 0.into(), stall, SendMode::Standard) }
            });
            meeting.wait();
            let others = [(); 8].map(|()| {
                thread::spawn(move || {
                    let own = pair(backend);
                    own.settle(own.send(0..1000), own.receive(0..1000))
                })
            });
            assert_eq!(others.map(|other| other.join().unwrap()), [0; 8]);
            meeting.wait();
            stuck.join().unwrap().unwrap();
        }
    });
}

#[test]
fn soak_delivers_each_message_once_and_in_order_while_memory_and_descriptors_stay_flat() {
    soak("tcp", &[], 250);
}

#[test]
fn soak_does_the_same_over_mlx5_on_the_model() {
    if role().is_some() {
        return soak("mlx5", &[], 250);
    }
    let (fabric, mut child) = (Fabric::new(""), again("on the model"));
    child.envs(fabric.variables()).env("HALYARD_BACKEND_PATH", staged("lib/halyard/backends"));
    child.run_within(DEADLINE * soak::rounds() as u32).succeeded();
    assert!(fabric.count("requests") > 1000);
}
