//! The buffers of `shm` that change hands with their frames.

use std::cell::Cell;

use halyard_hal::Endpoint;
use halyard_shm::Shm;
use halyard_tests::conformance::{Network, frame};
use halyard_tests::{Random, Run, again, role};
use nix::sys::wait::{WaitStatus, wait};

use crate::backends::shm;

const HUB: usize = 0;
const CELLS: u64 = 12;
/// A length that goes in a cell however far apart two processors are.
const LENGTH: usize = 2000;

/// A hub and spokes that have given each other rings, and have exchanged only short frames.
fn busy(spokes: usize) -> Network<Shm> {
    let mut network = Network::new(&|| shm(&[]), spokes);
    for (number, spoke) in (1..=spokes).cycle().take(8 * spokes).enumerate() {
        network.send(HUB, spoke, frame(number, 8));
        network.send(spoke, HUB, frame(number, 8));
    }
    network.settle();
    network
}

/// Sends long frames until they have arrived, and says how many went in cells.
fn burst(network: &mut Network<Shm>, from: usize, to: usize, count: usize) -> u64 {
    let before = cells_sent(&network.nodes[from]);
    (0..count).for_each(|number| network.send(from, to, frame(number + from, LENGTH)));
    while !network.all_arrived() {
        assert!(network.poll(to));
    }
    cells_sent(&network.nodes[from]) - before
}

fn cells_sent(node: &Shm) -> u64 {
    let mut found = None;
    node.counters(&mut |name, value| found = found.or((name == "cells_sent").then_some(value)));
    found.unwrap()
}

/// Has `spoke` ask, and the hub answer with more frames than it has cells.
fn cells_in_an_answer(network: &mut Network<Shm>, spoke: usize) -> u64 {
    assert_eq!(burst(network, spoke, HUB, 1), 0);
    burst(network, HUB, spoke, 2 * CELLS as usize)
}

#[test]
fn conversation_goes_in_cells_and_a_monologue_does_not() {
    let mut network = busy(1);
    assert_eq!(burst(&mut network, HUB, 1, 50), 0);
    for _ in 0..100 {
        assert_eq!((burst(&mut network, 1, HUB, 3), burst(&mut network, HUB, 1, 3)), (3, 3));
    }
}

#[test]
fn cells_come_back_from_a_peer_that_only_listens_detaches_or_closes() {
    let endings: [fn(&mut Network<Shm>); 3] = [
        |network| {
            (0..5000).for_each(|_| {
                burst(network, HUB, 3, 1);
                (0..8).for_each(|_| _ = network.poll_all());
            })
        },
        |network| network.detach(3, HUB),
        |network| drop(network.nodes.pop()),
    ];
    for end in endings {
        let mut network = busy(3);
        assert_eq!(cells_in_an_answer(&mut network, 3), CELLS);
        assert_eq!(cells_in_an_answer(&mut network, 2), 0);
        end(&mut network);
        assert_eq!(cells_in_an_answer(&mut network, 1), CELLS);
    }
}

#[test]
fn frames_in_cells_arrive_after_their_sender_has_gone() {
    let mut network = busy(1);
    burst(&mut network, HUB, 1, 1);
    (0..5).for_each(|number| network.send(1, HUB, frame(number, LENGTH)));
    assert_eq!(cells_sent(&network.nodes.pop().unwrap()), 5);
    network.detach(HUB, 1);
    assert!(network.all_arrived());
}

#[test]
fn cells_sent_to_a_peer_that_has_let_go_are_no_fault_and_come_back() {
    let mut network = busy(2);
    burst(&mut network, 2, HUB, 1);
    network.detach(2, HUB);
    assert_eq!(burst(&mut network, HUB, 2, 20), CELLS);
    drop(network.nodes.pop());
    assert_eq!(cells_in_an_answer(&mut network, 1), CELLS);
}

#[test]
fn forked_child_does_not_give_back_its_parents_cells() {
    if role().is_none() {
        return drop(again("alone").run().succeeded());
    }
    let mut network = busy(2);
    assert_eq!(cells_in_an_answer(&mut network, 2), CELLS);
    // SAFETY: the child only drops the endpoints, with glibc's fork-safe allocator.
    if unsafe { nix::unistd::fork() }.unwrap().is_child() {
        drop(network);
        // SAFETY: it ends the process.
        unsafe { libc::_exit(0) };
    }
    assert!(matches!(wait(), Ok(WaitStatus::Exited(_, 0))));
    assert_eq!(cells_in_an_answer(&mut network, 1), 0);
}

#[test]
fn unread_frame_keeps_its_cell_whatever_the_others_do() {
    let shapes = [[("SHM_RINGS", "1")], [("SHM_RING_BYTES", "16K")], [("SHM_RING_SLOTS", "4")]];
    let opened = Cell::new(0);
    let open = || shm(shapes.get(opened.replace(opened.get() + 1)).map_or(&[], |shape| shape));
    let (mut network, mut random) = (Network::new(&open, 3), Random(0));
    for number in 0..20_000 {
        let spoke = 1 + random.below(3);
        let length = 1 + random.below(if spoke == 1 { LENGTH } else { 3 * LENGTH });
        let node = random.below(4);
        match random.below(200) {
            0 => (0..30_000).for_each(|_| _ = network.poll(node)),
            1..60 => _ = network.try_send(HUB, spoke, frame(number, length)),
            60..120 => _ = network.try_send(spoke, HUB, frame(number, length)),
            _ => _ = network.poll(node),
        }
    }
    network.settle();
    assert!(network.nodes.iter().all(|node| cells_sent(node) > 20));
}
