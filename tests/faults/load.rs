//! Ten times the usual load, and a soak.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, thread};

use halyard::{Endpoint, Outcome, Peer, Request, Selector, SharedEndpoint};
use halyard_tests::connectx::Fabric;
use halyard_tests::{DEADLINE, Footprint, Run, again, in_time, role, staged};
use nix::time::{ClockId, clock_gettime};

use crate::containers::{all_to_all, assert_passed};
use crate::ledger::Talker;
use crate::talk::{pass, until};
use crate::{BACKENDS, open};

#[test]
fn all_to_all_of_256_ranks_takes_no_more_shared_memory_each_than_one_of_25() {
    let shared_by_each = |ranks| {
        let report = all_to_all(ranks, 64, "shm", "exec");
        assert_passed(&report, ranks, "shm");
        assert_eq!(report.output.stderr, "");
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

#[test]
fn soak_delivers_each_message_once_and_in_order_while_memory_and_descriptors_stay_flat() {
    soak_with("tcp");
}

#[test]
fn soak_does_the_same_over_mlx5_on_the_model() {
    if role().is_some() {
        return soak_with("mlx5");
    }
    let (fabric, mut child) = (Fabric::new(""), again("on the model"));
    child.envs(fabric.variables()).env("HALYARD_BACKEND_PATH", staged("lib/halyard/backends"));
    child.run_within(DEADLINE * soak_rounds() as u32).succeeded();
    assert!(fabric.count("requests") > 1000);
}

fn soak_rounds() -> u64 {
    env::var("SOAK_ROUNDS").map_or(8, |rounds| rounds.parse().unwrap())
}

/// Two endpoints share memory, and reach a third by `network`.
fn soak_with(network: &str) {
    const WARM_UP: u64 = 2;
    let open = |local, unexpected| {
        let backends = format!("{local},{network}");
        let builder = Endpoint::builder().set("BACKENDS", backends).set("TCP_INTERFACES", "lo");
        let builder = builder.set("UNEXPECTED_BYTES", unexpected).set("SHM_RINGS", 1);
        builder.set("UNEXPECTED_HEADERS", 16).open_shared().unwrap()
    };
    let endpoints = [open("self,shm", "64M"), open("self,shm", "64K"), open("self", "0")];
    let mut before = None;
    for seed in 0..soak_rounds() {
        // Three threads share the first endpoint.
        soak(&[0, 0, 0, 1, 2].map(|it| &endpoints[it]), seed);
        before = before.or((seed == WARM_UP).then(Footprint::now));
    }
    for backend in ["self", "shm", network] {
        assert!(endpoints[0].statistics().get(&format!("backends.{backend}.messages_sent")) > 1000);
    }
    let before = before.unwrap();
    // A service thread closes its end of a context's connection a moment after the context.
    until("descriptors to close", || before.growth(1).descriptors == 0);
    let growth = before.growth(1);
    println!("growth: {growth}");
    assert!(growth.heap < 4 << 20 && growth.resident < 48 << 20, "{growth}");
    for endpoint in &endpoints {
        assert!(endpoint.probe(Selector::ANY, Duration::ZERO).unwrap().is_none());
    }
}

/// Has a thread on each of `endpoints` talk with every other.
fn soak(endpoints: &[&SharedEndpoint], seed: u64) {
    let (finished, others) = (AtomicUsize::new(0), endpoints.len() - 1);
    let talk = |name: usize| {
        let endpoint = endpoints[name];
        let mut talker = Talker::new(endpoint, name as u8, seed + name as u64, 250);
        for (lower, other) in endpoints[..name].iter().zip(0..) {
            talker.greet(endpoint.add_peer(&lower.address()).unwrap(), other).unwrap();
        }
        until("the quota", || (talker.step(), talker.is_done(others)).1);
        finished.fetch_add(1, Relaxed);
        until("the others", || (endpoint.progress(), finished.load(Relaxed) > others).1);
    };
    thread::scope(|scope| (0..=others).for_each(|name| drop(scope.spawn(move || talk(name)))));
}
