//! A sender whose stray stores damage its own frames. Its receiver fails it, and nobody else.

use std::io::Write;
use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::os::fd::FromRawFd;
use std::time::Duration;
use std::{fs, ptr};

use halyard::{Endpoint, ErrorKind, Peer, Selector};
use halyard_tests::{Random, Run, again, in_time, role};

use crate::open;
use crate::talk::{failure, pass};

/// Runs `test` where no other test's memory or sockets come and go.
fn alone(test: fn()) {
    if role().is_some() { in_time(test) } else { drop(again("alone").run().succeeded()) }
}

/// The ring slot whose payload is `marker`: a control word, two of header, and the payload.
fn slot_holding(marker: u64) -> *mut u64 {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let mut slots =
        maps.lines().filter(|line| line.contains("memfd:halyard-shm")).flat_map(|line| {
            let mut ends =
                line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16).unwrap());
            let start = ends.next().unwrap();
            // The slots come before the rings' bytes.
            (start..ends.next().unwrap().min(start + (128 << 10))).step_by(64)
        });
    // SAFETY: the mailboxes are mapped, and only this thread writes them.
    let holds =
        |&slot: &usize| unsafe { *ptr::with_exposed_provenance::<u64>(slot + 24) } == marker;
    ptr::with_exposed_provenance_mut(slots.find(holds).unwrap())
}

/// A new sender that has passed `messages`, with each one's number for the other.
fn newcomer(backend: &str, receiver: &Endpoint, messages: usize) -> (Endpoint, Peer, Peer) {
    let sender = open(backend, &[]);
    let to = (0..messages).map(|_| pass(&sender, receiver, 8)).last().unwrap();
    let from = receiver.add_peer(&sender.address()).unwrap();
    (sender, to, from)
}

#[test]
fn corrupt_slot_fails_its_sender_alone() {
    alone(|| {
        let (receiver, bystander, mut random) = (open("shm", &[]), open("shm", &[]), Random(0));
        for round in 0..60 {
            // The first few messages go through the inbox that all senders share.
            let (sender, to, from) = newcomer("shm", &receiver, [1, 8][round % 2]);
            let pending = receiver.start_receive(Selector::tag(9).from(from), vec![0; 8]).unwrap();
            let marker = random.word();
            sender.send(to, 9, &marker.to_ne_bytes()).unwrap();
            let (kind, length) = match round / 2 % 3 {
                0 => (20 + random.below(236), 8),
                1 => (0, (1 << 24) - 1 - random.below(1000)),
                _ => (random.below(20), [0, 8, 16, 32, 3000][random.below(5)]),
            };
            let (slot, stamp_and_sender) = (slot_holding(marker), 0xff_ffff_00ff);
            // SAFETY: the slot is mapped, and its receiver is not reading it.
            unsafe {
                *slot = *slot & stamp_and_sender | (kind as u64) << 8 | (length as u64) << 40;
                (1..8).for_each(|word| *slot.add(word) = random.word() >> random.below(64));
            }
            pass(&bystander, &receiver, 200_000);
            // Random words may also make a frame that is harmless, or a message.
            if round / 2 % 3 < 2 {
                assert_eq!(failure(&receiver, pending).kind(), ErrorKind::Protocol, "{round}");
            }
            assert!(receiver.lost_peers().iter().all(|(peer, _)| *peer == from));
            receiver.remove_peer(from).unwrap();
        }
    });
}

#[test]
fn slot_cannot_pass_for_the_endpoint_itself_or_for_a_tcp_peer() {
    alone(|| {
        let (receiver, remote) = (open("shm,tcp", &[]), open("tcp", &[]));
        for number in [0, pass(&receiver, &remote, 8).number()] {
            let (sender, to, _) = newcomer("shm", &receiver, 1);
            let marker = Random(number.into()).word();
            sender.send(to, 9, &marker.to_ne_bytes()).unwrap();
            let slot = slot_holding(marker);
            // SAFETY: the slot is mapped, and its receiver is not reading it.
            unsafe { *slot = *slot & !0xff_ffff_0000 | u64::from(number) << 16 };
            pass(&sender, &receiver, 8);
            assert!(receiver.probe(Selector::ANY, Duration::ZERO).unwrap().is_none());
            pass(&remote, &receiver, 8);
        }
    });
}

#[test]
fn junk_in_a_tcp_stream_fails_its_sender_alone() {
    alone(|| {
        let (receiver, mut random) = (open("tcp", &[]), Random(0));
        // A dial goes on to the next of these if the first is slow to answer.
        let (bystander, ports) = (open("tcp", &[]), Vec::from_iter(receiver.address().listeners()));
        let calls = || {
            // SAFETY: the streams are never dropped, and a number that is no socket gives an error.
            let streams =
                (3..256).map(|it| (it, ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(it) })));
            streams
                .filter(|(_, it)| it.peer_addr().is_ok_and(|it| ports.contains(&it)))
                .collect::<Vec<_>>()
        };
        pass(&bystander, &receiver, 8);
        let innocent = calls()[0].0;
        for _ in 0..40 {
            let (_sender, _, from) = newcomer("tcp", &receiver, 1);
            let pending = receiver.start_receive(Selector::tag(9).from(from), vec![0; 8]).unwrap();
            let junk = Vec::from_iter((0..512).flat_map(|_| random.word().to_ne_bytes()));
            let (_, mut stream) = calls().into_iter().find(|it| it.0 != innocent).unwrap();
            stream.write_all(&junk).unwrap();
            assert_eq!(failure(&receiver, pending).kind(), ErrorKind::Protocol);
            pass(&bystander, &receiver, 200_000);
            receiver.remove_peer(from).unwrap();
        }
    });
}
