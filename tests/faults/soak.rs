//! Rounds of the ledger's traffic among threads and endpoints, which must leave nothing behind.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, thread};

use halyard::{Endpoint, Selector, SharedEndpoint};
use halyard_tests::Footprint;

use crate::ledger::Talker;
use crate::talk::until;

pub fn rounds() -> u64 {
    env::var("SOAK_ROUNDS").map_or(8, |rounds| rounds.parse().unwrap())
}

/// Two endpoints share memory, and reach a third by `network`. In each round, `quota` messages go
/// each way between any two threads.
pub fn soak(network: &str, settings: &[(&str, &str)], quota: u64) {
    const WARM_UP: u64 = 2;
    let open = |local, unexpected| {
        let builder = settings.iter().fold(Endpoint::builder(), |it, &(name, to)| it.set(name, to));
        let builder = builder.set("BACKENDS", format!("{local},{network}"));
        let builder = builder.set("TCP_INTERFACES", "lo").set("UNEXPECTED_BYTES", unexpected);
        builder.set("SHM_RINGS", 1).set("UNEXPECTED_HEADERS", 16).open_shared().unwrap()
    };
    let endpoints = [open("self,shm", "64M"), open("self,shm", "64K"), open("self", "0")];
    let mut before = None;
    for seed in 0..rounds() {
        // Three threads share the first endpoint.
        round(&[0, 0, 0, 1, 2].map(|it| &endpoints[it]), seed, quota);
        before = before.or((seed == WARM_UP).then(Footprint::now));
    }
    for backend in ["self", "shm", network] {
        assert!(
            endpoints[0].statistics().get(&format!("backends.{backend}.messages_sent")) > 4 * quota
        );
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
fn round(endpoints: &[&SharedEndpoint], seed: u64, quota: u64) {
    let (finished, others) = (AtomicUsize::new(0), endpoints.len() - 1);
    let talk = |name: usize| {
        let endpoint = endpoints[name];
        let mut talker = Talker::new(endpoint, name as u8, seed + name as u64, quota);
        for (lower, other) in endpoints[..name].iter().zip(0..) {
            talker.greet(endpoint.add_peer(&lower.address()).unwrap(), other).unwrap();
        }
        until("the quota", || (talker.step(), talker.is_done(others)).1);
        finished.fetch_add(1, Relaxed);
        until("the others", || (endpoint.progress(), finished.load(Relaxed) > others).1);
    };
    thread::scope(|scope| (0..=others).for_each(|name| drop(scope.spawn(move || talk(name)))));
}
