//! The part of the contract that holds for backends with [`Reach::transfers`](halyard_hal::Reach).

use halyard_hal::{Endpoint, Operation, Registration, Rights, Span, Transfer};

use super::network::{frame, peer};
use super::{Fixture, Network};

/// A hub, and the registration of `memory` at its spoke, if the backend gets at all.
fn expose<F: Fixture>(fixture: &F, memory: &[u8]) -> Option<(Network<F::Endpoint>, Registration)> {
    let mut network = Network::new(fixture, 1);
    let owner = network.spoke(0);
    // SAFETY: each test keeps its memory for longer than its network.
    let registration = unsafe { network.nodes[owner].register(Span::of(memory), Rights::READ) };
    assert_eq!(
        registration.is_ok(),
        network.reach.transfers.contains(Rights::READ),
        "{registration:?}"
    );
    Some((network, registration.ok()?))
}

fn start_get(
    network: &mut Network<impl Endpoint>,
    ticket: u64,
    into: &mut [u8],
    from: *const u8,
    key: u64,
) {
    let (local, address, operation) = (Span::of_mut(into), from as u64, Operation::Get);
    let get = Transfer { ticket, local, address, key, operands: [0; 2], operation };
    let owner = peer(network.spoke(0));
    // SAFETY: each test keeps its memory for longer than its network.
    network.until("room", |network| unsafe { network.nodes[0].start(owner, &get) });
}

/// Many gets at once, among frames, each copy their own bytes and finish once.
pub fn gets_finish_once_with_the_bytes_asked_for(fixture: &impl Fixture) {
    let (_, theirs) = frame(1, 3 << 20);
    let length = |number: usize| if number % 50 == 9 { 2 << 20 } else { number * 97 };
    let mut ours: Vec<_> = (0..200).map(|number| vec![0; length(number) + 1]).collect();
    let Some((mut network, Registration { key, .. })) = expose(fixture, &theirs) else { return };
    for (number, buffer) in ours.iter_mut().enumerate() {
        start_get(&mut network, number as u64, &mut buffer[..length(number)], &theirs[number], key);
        network.send(network.spoke(0), 0, frame(number, number % 65));
    }
    network.until("the gets", |network| network.finished.len() >= ours.len());
    network.settle();
    network.finished.sort();
    assert_eq!(network.finished, Vec::from_iter((0..200).map(|ticket| (ticket, true))));
    for (number, buffer) in ours.iter().enumerate() {
        assert!(*buffer == [&theirs[number..][..length(number)], &[0]].concat(), "get {number}");
    }
}

/// A get that reaches past its registration fails.
pub fn get_beyond_its_registration_fails(fixture: &impl Fixture) {
    let (theirs, mut ours) = (vec![1; 1 << 20], vec![0; 1 << 20]);
    let Some((mut network, Registration { key, .. })) = expose(fixture, &theirs[..100]) else {
        return;
    };
    start_get(&mut network, 7, &mut ours, &theirs[0], key);
    network.until("the get", |network| !network.finished.is_empty());
    assert_eq!(network.finished, [(7, false)]);
    assert!(ours[100..].iter().all(|&byte| byte == 0));
}

/// Memory may be reused once it is deregistered, even under a get.
pub fn deregistered_memory_is_no_longer_read(fixture: &impl Fixture) {
    let (mut theirs, mut ours) = (vec![1; 16 << 20], vec![0; 16 << 20]);
    let Some((mut network, registration)) = expose(fixture, &theirs) else { return };
    start_get(&mut network, 7, &mut ours, &theirs[0], registration.key);
    let owner = network.spoke(0);
    (0..20).for_each(|_| _ = network.poll(owner));
    network.nodes[owner].deregister(registration);
    theirs.fill(2);
    network.until("the get", |network| !network.finished.is_empty());
    assert!(!ours.contains(&2));
    assert!(!network.finished[0].1 || !ours.contains(&0), "it succeeded with bytes missing");
}
