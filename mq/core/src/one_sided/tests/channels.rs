//! Floods, slow peers and nonsense on the served path.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use halyard_hal::Descriptor;
use zerocopy::IntoBytes;

use super::super::action::Action;
use super::super::atomic::AnyAtomic;
use super::super::gpu::Gpu;
use super::super::link::{Link, Operation};
use super::super::notify::Reports;
use super::super::tally::Tally;
use super::super::wire::{Reply, Request};
use super::*;

/// A blocking socket to the target's service thread.
fn raw_channel(pair: &Pair) -> UnixStream {
    let channel = pair.origin.service.handle().open_channel(pair.names.remote.peer(), None);
    let socket = UnixStream::from(channel.unwrap().socket.as_fd().try_clone_to_owned().unwrap());
    socket.set_nonblocking(false).unwrap();
    socket
}

fn get_request(pair: &Pair, length: usize) -> Request {
    let action = Action::Get(Span::new(ptr::null(), length));
    Request::chunk(pair.names.at(0).access(&action), &action, 0, false)
}

/// A link, and the socket on which the test plays its target.
fn link() -> (Link, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let (socket, gpu) = (Descriptor::new(ours), Gpu::new(&Settings::default()));
    (Link::new(Peer::from_number(1), socket.into(), true, gpu.into()), theirs)
}

fn operation(action: Action, notify: Notify) -> Operation {
    let access = Location::bare(Peer::from_number(1), 0, 0).access(&action);
    Operation::new((access, action), None, notify)
}

#[test]
fn two_endpoints_that_flood_each_other_both_finish() {
    const LENGTH: usize = 8 * CHUNK;
    in_time(|| {
        let nodes = [Node::new(Way::Served), Node::new(Way::Served)];
        let windows = nodes.each_ref().map(|node| node.open(LENGTH + 8, Options::default()));
        let flood = |from: usize| {
            let mut context = nodes[from].domain.context();
            let peer = nodes[from].meet(&nodes[1 - from]);
            let remote = context.attach(peer, &windows[1 - from].region.key()).unwrap();
            let (source, mut sinks) = (pattern(LENGTH, from), vec![vec![0; LENGTH]; 50]);
            for sink in &mut sinks {
                // SAFETY: both buffers are left alone until the quiet.
                unsafe {
                    context.start_put(remote.at(8), Span::of(&source), Notify::NONE).unwrap();
                    context.start_get(remote.at(8), Span::of_mut(sink), Notify::NONE).unwrap();
                    for _ in 0..100 {
                        let (add, none) = (Atomic::Add(1u64), ptr::null_mut());
                        context.start_atomic(remote.at(0), add, none, Notify::NONE).unwrap();
                    }
                }
            }
            context.quiet().unwrap();
            assert!(sinks.iter().all(|sink| *sink == source));
            assert_eq!(context.fetch_atomic(remote.at(0), Atomic::<u64>::Load).unwrap(), 5000);
        };
        thread::scope(|scope| [0, 1].map(|from| _ = scope.spawn(move || flood(from))));
    });
}

#[test]
fn a_peer_that_stalls_holds_up_neither_others_nor_deregistration() {
    in_time(|| {
        let mut pair = Pair::new(Way::Served, false, CHUNK, Options::default());
        let (mut deaf, mut halting) = (raw_channel(&pair), raw_channel(&pair));
        let request = get_request(&pair, CHUNK);
        deaf.write_all([request; 500].as_bytes()).unwrap();
        deaf.read_exact(&mut [0]).unwrap();
        halting.write_all(&request.as_bytes()[..11]).unwrap();
        for round in 0..100u64 {
            assert_eq!(
                pair.context.fetch_atomic(pair.names.at(0), Atomic::Add(1)).ok(),
                Some(round)
            );
        }
        drop(pair.window);
        // Most of the gets were still waiting, with no reply stored up for them.
        deaf.shutdown(std::net::Shutdown::Write).unwrap();
        assert!(deaf.read_to_end(&mut Vec::new()).unwrap() < 100 * CHUNK);
    });
}

#[test]
fn a_request_that_makes_no_sense_closes_only_its_own_channel() {
    in_time(|| {
        let mut pair = Pair::new(Way::Served, false, 16, Options::default());
        // An unknown kind; a length beyond a chunk; a length beyond the transfer; an odd atomic.
        for (at, byte, length) in [(0, 0, 8), (7, 255, 8), (4, 9, 8), (0, 6, 3)] {
            let mut request = get_request(&pair, length);
            request.as_mut_bytes()[at] = byte;
            let mut channel = raw_channel(&pair);
            channel.write_all(request.as_bytes()).unwrap();
            assert_eq!(channel.read(&mut [0]).unwrap(), 0);
        }
        assert_eq!(pair.context.fetch_atomic(pair.names.at(0), Atomic::<u64>::Load).unwrap(), 0);
    });
}

#[test]
fn a_reply_that_makes_no_sense_is_not_believed() {
    let too_long = [Reply::new(0, 9, 0).as_bytes(), &[1; 9]].concat();
    let unknown = Reply::new(99, 0, 0).as_bytes().to_vec();
    let unasked = [Reply::new(1, 0, 0); 2].as_bytes().to_vec();
    for replies in [too_long, unknown, unasked] {
        let ((mut link, mut theirs), mut buffer) = (link(), [0; 16]);
        let get = operation(Action::Get(Span::of_mut(&mut buffer[..8])), Notify::NONE);
        // SAFETY: the buffer outlives the link's last call.
        unsafe { link.start(get) }.unwrap();
        theirs.write_all(&replies).unwrap();
        let cause = link.advance(&mut Reports::default()).unwrap_err();
        assert_eq!((cause.kind(), buffer), (std::io::ErrorKind::InvalidData, [0; 16]));
    }
}

#[test]
fn a_blocking_get_is_awaited_though_the_nic_hands_back_a_signal_behind_it() {
    let ((mut link, mut theirs), mut buffer) = (link(), [0; 8]);
    let get = operation(Action::Get(Span::of_mut(&mut buffer)), Notify::CALLER);
    // SAFETY: the buffer outlives the link's last call.
    unsafe { link.start(get) }.unwrap();
    let signal = Action::Atomic(AnyAtomic::new(Atomic::Add(1u64)), ptr::null_mut());
    link.serve_instead([operation(signal, Notify::NONE)], &Tally::default());
    assert!(link.is_awaited());
    theirs.write_all(&[Reply::new(0, 8, 0).as_bytes(), &[1; 8]].concat()).unwrap();
    link.advance(&mut Reports::default()).unwrap();
    assert_eq!((link.is_awaited(), link.pending(), buffer), (false, 1, [1; 8]));
}

#[test]
fn a_closed_endpoint_fails_operations_though_its_regions_live() {
    in_time(|| {
        let mut pair = Pair::new(Way::Lent, false, 8, Options::default());
        pair.context.put(pair.names.at(0), &[1]).unwrap();
        drop(pair.target);
        let error = pair.context.fetch_atomic(pair.names.at(0), Atomic::Add(1u64)).unwrap_err();
        assert_says(&error, ErrorKind::PeerLost, &format!("peer 1 (pid {} on", std::process::id()));
    });
}
