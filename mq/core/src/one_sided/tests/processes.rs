//! What takes several processes: contention, a target that sleeps or dies, and refusals.
//!
//! A child is this program running the same test again, with its orders as its role.

use halyard_tests::{Run, Running, again, refuse, role};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};

use super::*;
use crate::Address;

/// Where a region is, as text.
pub(super) fn card(node: &Node, key: Key) -> String {
    let bytes = [&node.service.address().to_bytes()[..], &key.pack()].concat();
    bytes.iter().map(|byte| format!(" {byte}")).collect()
}

pub(super) fn attach(node: &Node, context: &mut Context, card: &str) -> Remote {
    let bytes: Vec<u8> = card.split_whitespace().map(|byte| byte.parse().unwrap()).collect();
    let (address, key) = bytes.split_at(Address::LENGTH);
    let peer = node.service.add_peer(&Address::from_bytes(address).unwrap()).unwrap();
    context.attach(peer, &Key::unpack(key).unwrap()).unwrap()
}

pub(super) fn spawn(way: Way, card: &str) -> Running {
    again(format!("{}:{card}", way as usize)).start()
}

/// Runs `parent`, or `child` in a process that it spawned.
pub(super) fn roles(parent: impl FnOnce() + Send + 'static, child: fn(&Node, &str)) {
    let Some(orders) = role() else { return in_time(parent) };
    in_time(move || {
        let (way, card) = orders.split_once(':').unwrap();
        child(&Node::new(Way::ALL[way.parse::<usize>().unwrap()]), card);
    });
}

/// Opens a window, and makes no further call until it is killed.
fn sleeping_target(node: &Node, _: &str) {
    let window = node.open(1 << 20, Options::default());
    println!("card:{}", card(node, window.region.key()));
    thread::sleep(DEADLINE);
}

fn reach_target(node: &Node, context: &mut Context) -> (Running, Remote) {
    let mut child = spawn(node.way, "");
    let line = child.wait_for_line("card:");
    (child, attach(node, context, line.split_once("card:").unwrap().1))
}

fn stop(child: &Running) {
    kill(child.pid(), Signal::SIGSTOP).unwrap();
    waitpid(child.pid(), Some(WaitPidFlag::WUNTRACED)).unwrap();
}

#[test]
fn operations_finish_while_the_target_makes_no_calls() {
    let origin = || {
        for way in Way::ALL {
            let node = Node::new(way);
            let mut context = node.domain.context();
            let (_child, remote) = reach_target(&node, &mut context);
            context.put(remote.at(0), &40u64.to_ne_bytes()).unwrap();
            context.fence();
            assert_eq!(context.fetch_atomic(remote.at(0), Atomic::Add(2u64)).unwrap(), 40);
            let mut word = [0; 8];
            context.get(remote.at(0), &mut word).unwrap();
            assert_eq!(u64::from_ne_bytes(word), 42);
            node.assert_took(&[way.of_copies(), way.of_atomics()]);
        }
    };
    roles(origin, sleeping_target);
}

#[test]
fn a_killed_peer_fails_what_is_pending_and_others_carry_on() {
    let origin = || {
        for way in Way::ALL {
            let node = Node::new(way);
            let mut context = node.domain.context();
            let (child, doomed) = reach_target(&node, &mut context);
            let (_survivor, living) = reach_target(&node, &mut context);
            let lost = |error| assert_says(&error, ErrorKind::PeerLost, &doomed.peer().to_string());
            context.check_peer(doomed.peer()).unwrap();
            stop(&child);

            let (source, mut sink, mut earlier) = (vec![1; 1 << 20], vec![0; 1 << 20], 0u64);
            let at = doomed.at(0);
            // SAFETY: the buffers are left alone until the quiet.
            unsafe {
                context.start_get(at, Span::of_mut(&mut sink), Notify::failure(0)).unwrap();
                context.start_put(at, Span::of(&source), Notify::failure(1)).unwrap();
                context.start_atomic(at, Atomic::Add(1), &raw mut earlier, Notify::NONE).unwrap();
            }
            assert_eq!(context.fetch_atomic(living.at(0), Atomic::Add(1u64)).unwrap(), 0);
            kill(child.pid(), Signal::SIGKILL).unwrap();

            let quiet = context.quiet();
            assert_eq!(quiet.is_err(), way.of_atomics() == Path::Served);
            quiet.unwrap_or_else(lost);
            let failures = std::iter::from_fn(|| context.next_completion());
            let failures = failures.map(|completion| lost(completion.result.unwrap_err())).count();
            assert_eq!(failures, if way.of_copies() == Path::Served { 2 } else { 0 });
            lost(context.wait_until(Some(doomed.peer()), DEADLINE, || false).unwrap_err());
            if way != Way::Mapped {
                lost(context.get(at, &mut [0]).unwrap_err());
            }
            assert_eq!(context.fetch_atomic(living.at(0), Atomic::Add(1u64)).unwrap(), 1);
        }
    };
    roles(origin, sleeping_target);
}

#[test]
fn a_wait_for_a_stopped_peer_ends_at_its_deadline_even_at_first_contact() {
    let origin = || {
        let node = Node::new(Way::Lent);
        let mut context = node.domain.context();
        let (child, remote) = reach_target(&node, &mut context);
        stop(&child);
        let waited = context.wait_until(Some(remote.peer()), Duration::from_millis(200), || false);
        assert_says(&waited.unwrap_err(), ErrorKind::TimedOut, "peer 1");
        kill(child.pid(), Signal::SIGCONT).unwrap();
        context.check_peer(remote.peer()).unwrap();
    };
    roles(origin, sleeping_target);
}

#[test]
fn an_origin_killed_in_the_middle_of_a_copy_does_not_block_deregistration() {
    const LENGTH: usize = 16 << 20;
    let target = || {
        let node = Node::new(Way::Lent);
        let window = node.open(LENGTH, Options::default());
        let child = spawn(Way::Lent, &card(&node, window.region.key()));
        let begun = || contents(window.region.span().part(0, 1)) == [1];
        node.domain.context().wait_until(None, DEADLINE, begun).unwrap();
        kill(child.pid(), Signal::SIGKILL).unwrap();
        let id = window.region.key().id();
        drop(window);
        assert!(node.domain.0.table.find(id).is_err());
    };
    roles(target, |node, card| {
        let (mut context, source) = (node.domain.context(), vec![1; LENGTH]);
        let remote = attach(node, &mut context, card);
        while context.put(remote.at(0), &source).is_ok() {}
    });
}

#[test]
fn contended_atomics_add_up_across_paths_and_processes() {
    const ROUNDS: u64 = 2000;
    const WAYS: [Way; 4] = [Way::Mapped, Way::Mapped, Way::Unmapped, Way::Unmapped];
    let target = || {
        let node = Node::new(Way::Mapped);
        let region = node.domain.allocate(32, Options::default()).unwrap();
        let children = WAYS.map(|way| spawn(way, &card(&node, region.key())));
        let load = |offset| region.atomic(offset, Atomic::<u64>::Load).unwrap();
        let (total, mut own) = (ROUNDS * WAYS.len() as u64, 0);
        let contend = || {
            region.atomic(0, Atomic::Add(1u64)).unwrap();
            own += 1;
            load(8) == total
        };
        node.domain.context().wait_until(None, DEADLINE, contend).unwrap();
        children.into_iter().for_each(|child| _ = child.finish_within(DEADLINE).succeeded());
        assert_eq!((load(0), load(8)), (total + own, total));
        assert_eq!(region.atomic(16, Atomic::<u32>::Load).unwrap(), 3 * total as u32);
    };
    roles(target, |node, card| {
        let mut context = node.domain.context();
        let remote = attach(node, &mut context, card);
        let mut expected = 0u64;
        for _ in 0..ROUNDS {
            context.fetch_atomic(remote.at(0), Atomic::Add(1u64)).unwrap();
            context.atomic(remote.at(16), Atomic::Add(3u32)).unwrap();
            loop {
                let increment = Atomic::CompareSwap { expected, new: expected + 1 };
                let seen = context.fetch_atomic(remote.at(8), increment).unwrap();
                if std::mem::replace(&mut expected, seen) == seen {
                    break;
                }
            }
        }
        node.assert_took(&[node.way.of_atomics()]);
    });
}

#[test]
fn refused_cross_memory_attach_falls_back_with_one_notice() {
    const LENGTH: usize = 4 << 20;
    let parent = || {
        let output = spawn(Way::Lent, "").finish_within(DEADLINE).succeeded();
        assert_eq!(output.stderr.matches("cross-memory attach was refused").count(), 1);
    };
    roles(parent, |_, _| {
        let exchange = |pair: &mut Pair, seed| {
            let mut fetched = vec![0; LENGTH];
            pair.context.put(pair.names.at(0), &pattern(LENGTH, seed)).unwrap();
            pair.context.fence();
            pair.context.get(pair.names.at(0), &mut fetched).unwrap();
            assert!(fetched == pattern(LENGTH, seed) && fetched == pair.window.contents());
        };
        let mut early = Pair::new(Way::Lent, false, LENGTH, Options::default());
        exchange(&mut early, 1);
        refuse(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]);
        exchange(&mut early, 2);
        early.origin.assert_took(&[Path::CrossMemory, Path::Served]);
        let mut late = Pair::new(Way::Lent, false, LENGTH, Options::default());
        exchange(&mut late, 3);
        late.origin.assert_took(&[Path::Served]);
    });
}
