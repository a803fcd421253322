//! More peers failing or stalling at once than the shared queues and buffers have room for.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use halyard_hal::plugin::Plugin;
use halyard_hal::{Contact, Descriptor, Endpoint, Error, Flow, Header, Payload, Peer, Sink};
use nix::sys::resource::{Resource, setrlimit};

use crate::rails::{IMPATIENT, Meter, need_guest, plugin};
use crate::talk::until;

/// Their queues of 64 requests hold more than 16,383.
const CROWD: u32 = 270;

#[derive(Default)]
struct Tally {
    frames: usize,
    failed: Vec<Peer>,
}

impl Sink for Tally {
    fn frame(&mut self, _: Peer, _: Header, _: Payload<'_>) -> Flow {
        self.frames += 1;
        Flow::Continue
    }

    fn finished(&mut self, peer: Peer, _: u64, _: Result<(), Error>) {
        panic!("a transfer with {peer} has ended, but none was started");
    }

    fn failed(&mut self, peer: Peer, _: Error) {
        self.failed.push(peer);
    }
}

fn send(from: &mut Plugin, to: Peer) -> bool {
    from.send(to, Header { words: [0; 2], kind: 0 }, [].as_slice().into())
}

/// Each then knows the other as `peer`.
fn connect(mut ends: [&mut Plugin; 2], peer: Peer) {
    let sockets = <[UnixStream; 2]>::from(UnixStream::pair().unwrap());
    for (end, socket) in sockets.into_iter().enumerate() {
        socket.set_nonblocking(true).unwrap();
        let socket = Some(Arc::new(Descriptor::new(socket)));
        let contact = Contact::new(ends[1 - end].card(), peer, socket);
        ends[end].attach(peer, contact).unwrap();
    }
    until("a connection", || {
        ends.iter_mut().for_each(|end| _ = end.poll(&mut Tally::default()));
        send(ends[0], peer)
    });
}

#[test]
fn peers_that_fail_between_two_polls_take_no_other_along() {
    need_guest!();
    setrlimit(Resource::RLIMIT_NOFILE, 4096, 4096).unwrap();
    let [mut hub, mut crowd, mut bystander] = [(); 3].map(|()| plugin(&IMPATIENT));
    let (doomed, sound) = ((0..CROWD).map(Peer::from_number), Peer::from_number(CROWD));
    doomed.clone().for_each(|peer| connect([&mut hub, &mut crowd], peer));
    connect([&mut hub, &mut bystander], sound);

    let gave_up = Meter::new("rxe0", "retry_exceeded_err");
    drop(crowd);
    assert!(doomed.clone().all(|peer| send(&mut hub, peer)));
    until("the device to give up", || gave_up.read() >= CROWD.into());
    // A failed queue flushes each request at once.
    doomed.clone().for_each(|peer| _ = (2..64).all(|_| send(&mut hub, peer)));

    let (mut at_hub, mut at_bystander) = (Tally::default(), Tally::default());
    // An overflow would lose the completions of these, and so leave their queue full for good.
    for count in 2..=64 {
        until("room", || send(&mut hub, sound));
        until("a frame", || (bystander.poll(&mut at_bystander), at_bystander.frames == count).1);
    }
    until("the failures", || (hub.poll(&mut at_hub), at_hub.failed.len() >= CROWD as usize).1);
    assert!(at_hub.failed.len() == CROWD as usize && !at_hub.failed.contains(&sound));
    doomed.for_each(|peer| hub.detach(peer, &mut at_hub));
    until("frames for the bystander", || {
        _ = (send(&mut hub, sound), hub.poll(&mut at_hub), bystander.poll(&mut at_bystander));
        at_bystander.frames > 100
    });
}

#[test]
fn peers_that_take_no_frames_leave_send_buffers_for_others() {
    need_guest!();
    // Their queues of 64 requests hold more than the 2048 buffers.
    const STALLED: u32 = 34;
    let [mut hub, mut crowd, mut bystander] =
        [(); 3].map(|()| plugin(&[("RDMA_RETRY_TIMEOUT", "1h")]));
    let (stalled, sound) = ((0..STALLED).map(Peer::from_number), Peer::from_number(STALLED));
    stalled.clone().for_each(|peer| connect([&mut hub, &mut crowd], peer));
    connect([&mut hub, &mut bystander], sound);
    drop(crowd);

    let send_long = |hub: &mut Plugin, to| {
        hub.send(to, Header { words: [0; 2], kind: 0 }, [0; 300].as_slice().into())
    };
    stalled.for_each(|peer| while send_long(&mut hub, peer) {});
    let (mut at_hub, mut at_bystander) = (Tally::default(), Tally::default());
    until("frames for the bystander", || {
        _ = (send_long(&mut hub, sound), hub.poll(&mut at_hub), bystander.poll(&mut at_bystander));
        at_bystander.frames > 100
    });
    assert!(at_hub.failed.is_empty());
}
