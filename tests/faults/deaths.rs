//! Peers that are killed at random moments.

use std::ops::Range;
use std::time::Duration;
use std::{fs, thread};

use halyard::{Endpoint, ErrorKind, SharedEndpoint};
use halyard_tests::{
    DEADLINE, Footprint, Mpi, Random, Run, Scratch, Via, again, in_time, require, role,
};
use nix::sys::signal::{Signal, kill};

use crate::ledger::{Conversation, Talker};
use crate::talk::until;

const ROUNDS: u64 = 200;
/// The rounds that one pair of survivors lives through, within one deadline.
const BATCH: u64 = 50;

/// Names take turns, since what the last victim started may still be landing in its place.
fn victim(seed: u64) -> u8 {
    2 + (seed % 6) as u8
}

fn open(backend: &str) -> SharedEndpoint {
    let builder = Endpoint::builder().set("BACKENDS", backend).set("TCP_INTERFACES", "lo");
    builder.open_shared().unwrap()
}

fn talk_until_killed(backend: &str, role: &str) {
    let (seed, survivors) = role.split_once(' ').unwrap();
    let (endpoint, seed) = (open(backend), seed.parse().unwrap());
    let mut talker = Talker::new(&endpoint, victim(seed), seed, u64::MAX);
    for (address, name) in survivors.split(' ').zip(0..) {
        talker.greet(endpoint.add_peer(&address.parse().unwrap()).unwrap(), name).unwrap();
    }
    loop {
        talker.step();
    }
}

fn survive(backend: &'static str) {
    if let Some(role) = role() {
        return talk_until_killed(backend, &role);
    }
    for first in (0..ROUNDS).step_by(BATCH as usize) {
        survive_rounds(backend, first..first + BATCH);
    }
}

fn survive_rounds(backend: &'static str, seeds: Range<u64>) {
    in_time(move || {
        let endpoints = [open(backend), open(backend)];
        let mut talkers =
            [0, 1].map(|it| Talker::new(&endpoints[it], it as u8, it as u64, u64::MAX));
        let first = endpoints[1].add_peer(&endpoints[0].address()).unwrap();
        thread::scope(|scope| {
            let [zero, one] = &mut talkers;
            scope.spawn(|| until("a greeting", || (zero.meet(), zero.conversations.len() == 1).1));
            one.greet(first, 0).unwrap();
        });
        let (mut before, mut interrupted) = (None, 0);
        for seed in seeds {
            println!("round {seed}");
            interrupted += round(&endpoints, &mut talkers, seed);
            before = before.or((seed % BATCH == 10).then(Footprint::now));
        }
        assert!(interrupted > BATCH as usize, "only {interrupted} operations were cut short");
        assert_eq!(endpoints[1].backend_of(first).unwrap(), backend);
        let before = before.unwrap();
        // The service threads close their ends of the last victim's connections in their own time.
        until("descriptors to close", || before.growth(1).descriptors <= 8);
        let growth = before.growth(1);
        assert!(growth.heap < 16 << 20, "{growth}");
        // Closing would wait for the sends that are still unmatched.
        for (talker, endpoint) in talkers.iter().zip(&endpoints) {
            talker.conversations.values().for_each(|it| endpoint.remove_peer(it.peer).unwrap());
        }
    });
}

/// Starts a victim, kills it, and says how many operations that ended.
fn round(endpoints: &[SharedEndpoint; 2], talkers: &mut [Talker; 2], seed: u64) -> usize {
    let step_until = |talkers: &mut [Talker; 2], awaited, done: &dyn Fn(&Talker) -> bool| {
        until(awaited, || {
            talkers.iter_mut().for_each(Talker::step);
            talkers.iter().all(done)
        });
    };
    let (mut random, name) = (Random(seed << 32), victim(seed));
    let [zero, one] = endpoints.each_ref().map(Endpoint::address);
    let mut victim = again(format!("{seed} {zero} {one}")).start();
    // One in eight dies while it starts or connects.
    if seed % 8 != 7 {
        let talks = random.below(12) as u64;
        until("the victim to talk", || {
            assert!(!victim.has_ended(), "the victim has ended by itself");
            talkers.iter_mut().for_each(Talker::step);
            let heard =
                |it: &Talker| it.conversations.get(&name).is_some_and(|it| it.received >= talks);
            talkers.iter().all(heard)
        });
    }
    let (process, delay) = (victim.pid(), Duration::from_micros(random.below(6000) as u64));
    let killer = thread::spawn(move || {
        thread::sleep(delay);
        kill(process, Signal::SIGKILL).unwrap();
    });
    step_until(talkers, "the kill", &|_| killer.is_finished());
    let output = victim.finish_within(DEADLINE);
    assert!(output.status.code().is_none() && !output.stderr.contains("panicked"), "{output}");

    let failed = |it: &Conversation| it.is_idle() && !it.errors.is_empty();
    let heard = |talker: &Talker| talker.conversations.first_key_value().map(|it| it.1.received);
    let most = talkers.iter().map(heard).max();
    step_until(talkers, "the survivors to talk on", &|it| Some(heard(it)) > most);
    step_until(talkers, "operations to fail", &|it| it.conversations.get(&name).is_none_or(failed));
    let mut errors = Vec::new();
    for (talker, endpoint) in talkers.iter_mut().zip(endpoints) {
        if let Some(conversation) = talker.conversations.remove(&name) {
            errors.extend(conversation.errors);
            endpoint.remove_peer(conversation.peer).unwrap();
        }
        endpoint.lost_peers().into_iter().for_each(|(it, _)| endpoint.remove_peer(it).unwrap());
        assert!(talker.conversations.values().all(|it| it.errors.is_empty()));
    }
    for error in &errors {
        let is_loss = matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Unreachable);
        assert!(is_loss && error.to_string().contains(&format!("pid {process} ")), "{error}");
    }
    errors.len()
}

#[test]
fn survivors_of_200_kills_over_shm_get_errors_and_no_wrong_byte_and_keep_talking() {
    survive("shm");
}

#[test]
fn survivors_of_200_kills_over_tcp_get_errors_and_no_wrong_byte_and_keep_talking() {
    survive("tcp");
}

#[test]
fn mpi_job_ends_in_an_error_though_its_launcher_misses_the_death() {
    require!(Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich, Mpi::Intel);
    for (mpi, backend) in [
        (Mpi::OpenMpi4, "shm"),
        (Mpi::OpenMpi4, "tcp"),
        (Mpi::OpenMpi5, "shm"),
        (Mpi::Mpich, "shm"),
        (Mpi::Mpich, "tcp"),
        (Mpi::Intel, "shm"),
    ] {
        let job = mpi.job(Via::Best, 3).env("HALYARD_BACKENDS", format!("self,{backend}"));
        let job = job.env("HALYARD_TCP_INTERFACES", "lo").within(Duration::from_secs(60));
        let scratch = Scratch::new();
        let file = scratch.join("errors");
        fs::write(&file, "").unwrap();
        let output = job.run(crate::hangs::program(mpi), &["death", file.to_str().unwrap()]).output;
        let errors = fs::read_to_string(file).unwrap();
        assert!(!output.status.success() && errors.contains("(rank 2, pid "), "{errors}{output}");
    }
}
