//! A hub and its spokes in one thread, with a ledger of the frames that are under way.

use std::collections::{HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use halyard_hal::{Contact, Descriptor, Endpoint, Error, Flow, Header, Payload, Peer, Reach, Sink};
use nix::poll::{PollFd, PollFlags, poll};

use super::Frame;
use crate::DEADLINE;

/// Makes the endpoints of one backend.
pub trait Fixture {
    /// The backend.
    type Endpoint: Endpoint;

    /// A new endpoint.
    fn open(&self) -> Self::Endpoint;

    /// The two nonblocking ends of a first contact, or `None` if it reaches only itself.
    fn sockets(&self) -> Option<[OwnedFd; 2]> {
        let ends = <[UnixStream; 2]>::from(UnixStream::pair().unwrap());
        Some(ends.map(|end| end.set_nonblocking(true).map(|()| end.into()).unwrap()))
    }
}

impl<E: Endpoint, F: Fn() -> E> Fixture for F {
    type Endpoint = E;

    fn open(&self) -> E {
        self()
    }
}

/// Every node knows node `n` as peer `n`.
pub fn peer(node: usize) -> Peer {
    Peer::from_number(node as u32)
}

/// A frame whose every bit depends on `number`.
pub fn frame(number: usize, length: usize) -> Frame {
    let word = (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let header = Header {
        words: [word, !word.rotate_left(7)],
        kind: (number % usize::from(Header::KINDS)) as u8,
    };
    (header, (0..length).map(|at| ((at % 251) ^ number) as u8).collect())
}

/// Node 0, linked to each of the others.
pub struct Network<E> {
    /// The endpoints.
    pub nodes: Vec<E>,
    /// What the last link said of itself.
    pub reach: Reach,
    /// The ticket of each transfer that has ended, and whether it succeeded.
    pub finished: Vec<(u64, bool)>,
    under_way: Ledger,
}

type Ledger = HashMap<(usize, usize), VecDeque<Frame>>;

/// Checks each frame that reaches one node against the ledger.
struct Checker<'a>(usize, &'a mut Ledger, &'a mut Vec<(u64, bool)>);

impl Sink for Checker<'_> {
    fn frame(&mut self, peer: Peer, header: Header, payload: Payload<'_>) -> Flow {
        let mut bytes = Vec::new();
        payload.append_to(&mut bytes);
        let expected = self.1.entry((peer.index(), self.0)).or_default().pop_front();
        assert!(
            expected == Some((header, bytes)),
            "{header:?} from {peer} is not what was sent next"
        );
        if header.kind.is_multiple_of(3) { Flow::Pause } else { Flow::Continue }
    }

    fn finished(&mut self, _peer: Peer, ticket: u64, result: Result<(), Error>) {
        self.2.push((ticket, result.is_ok()));
    }

    fn failed(&mut self, peer: Peer, error: Error) {
        panic!("{peer} failed: {error}");
    }
}

impl<E: Endpoint> Network<E> {
    /// A hub with `spokes` peers, or one endpoint if the backend reaches only itself.
    pub fn new(fixture: &impl Fixture<Endpoint = E>, spokes: usize) -> Self {
        let mut this = Self {
            nodes: vec![fixture.open()],
            reach: Reach::default(),
            finished: Vec::new(),
            under_way: Ledger::new(),
        };
        for spoke in 1..=spokes {
            let Some([ours, theirs]) = fixture.sockets() else {
                this.attach(0, 0, None);
                break;
            };
            this.nodes.push(fixture.open());
            this.attach(0, spoke, Some(ours));
            this.attach(spoke, 0, Some(theirs));
        }
        this
    }

    fn attach(&mut self, node: usize, other: usize, socket: Option<OwnedFd>) {
        let socket = socket.map(|socket| Arc::new(Descriptor::new(socket)));
        let mut contact = Contact::new(self.nodes[other].card(), peer(node), socket);
        contact.process = Some(std::process::id());
        self.reach = self.nodes[node].attach(peer(other), contact).unwrap();
    }

    /// The node of the hub's `n`th peer.
    pub fn spoke(&self, n: usize) -> usize {
        (n + 1).min(self.nodes.len() - 1)
    }

    /// Enters a frame in the ledger.
    pub fn expect(&mut self, from: usize, to: usize, frame: Frame) {
        self.under_way.entry((from, to)).or_default().push_back(frame);
    }

    /// Offers a frame once.
    pub fn try_send(&mut self, from: usize, to: usize, frame: Frame) -> bool {
        let sent = self.nodes[from].send(peer(to), frame.0, frame.1[..].into());
        if sent {
            self.expect(from, to, frame);
        }
        sent
    }

    /// Offers a frame until it is taken.
    pub fn send(&mut self, from: usize, to: usize, frame: Frame) {
        self.until("room", |this| this.try_send(from, to, frame.clone()));
    }

    /// Polls one node.
    pub fn poll(&mut self, node: usize) -> bool {
        self.nodes[node].poll(&mut Checker(node, &mut self.under_way, &mut self.finished))
    }

    /// Polls every node.
    pub fn poll_all(&mut self) -> bool {
        (0..self.nodes.len()).fold(false, |any, node| self.poll(node) | any)
    }

    /// Has `node` let go of `other`.
    pub fn detach(&mut self, node: usize, other: usize) {
        self.nodes[node]
            .detach(peer(other), &mut Checker(node, &mut self.under_way, &mut self.finished));
    }

    /// Polls until `done`.
    pub fn until(&mut self, awaited: &str, mut done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            assert!(start.elapsed() < DEADLINE, "timed out waiting for {awaited}");
            self.poll_all();
        }
    }

    /// Whether the ledger is empty.
    pub fn all_arrived(&self) -> bool {
        self.under_way.values().all(VecDeque::is_empty)
    }

    /// Polls until every frame has arrived, and then some more, in case one comes twice.
    pub fn settle(&mut self) {
        self.until("frames", |this| this.all_arrived());
        (0..100).for_each(|_| _ = self.poll_all());
    }

    /// Waits for the descriptor of `node`, polling only `sender`.
    pub fn wait_until_readable(&mut self, node: usize, sender: usize) {
        let start = Instant::now();
        loop {
            self.poll(sender);
            let descriptor = self.nodes[node].wait_descriptor().expect("a descriptor to sleep on");
            if poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], 1u8) == Ok(1) {
                return;
            }
            assert!(start.elapsed() < DEADLINE, "a frame did not wake its receiver");
        }
    }
}
