//! The receiver's side of its mailbox: it reads the inbox and the rings that are lent out.
//!
//! A ring is read only between the inbox markers that open and close it.

use std::sync::atomic::Ordering::{Relaxed, Release};

use halyard_hal::{Error, ErrorKind, Flow, Header, Payload, Peer, Sink};

use crate::mailbox::{CLOSE_RING, INBOX, Mailbox, NOBODY, OPEN_RING, mark};
use crate::ring::{Arrival, Cell, Consumer, FEW_LINES};

/// Frames taken from one ring before the next has its turn.
const BATCH: u32 = 64;

/// The rest of the backend, which is told what comes from whom.
pub trait Senders {
    /// A batch starts with a one-line frame, which is about to be delivered.
    fn heard(&mut self, sender: Peer);

    /// A payload is longer than [`FEW_LINES`].
    fn heard_at_length(&mut self, sender: Peer);

    /// The sender's own ring has gained room.
    fn room_made(&mut self, sender: Peer);

    /// Takes over a cell with `length` bytes in it, unless the sender cannot have filled it so.
    fn take_cell(&mut self, sender: Peer, cell: Cell, length: usize) -> Option<*mut u8>;
}

pub struct Inbound {
    lent: Vec<LentRing>,
    inbox: Consumer,
    mailbox: Mailbox,
    /// By number, whether a peer is known to use another backend.
    foreign: Vec<bool>,
}

struct LentRing {
    consumer: Consumer,
    sender: Peer,
    index: usize,
}

impl Inbound {
    pub fn new(mailbox: Mailbox) -> Self {
        let lent = Vec::with_capacity(mailbox.shape().rings as usize);
        Self { lent, inbox: Consumer::new(mailbox.ring(INBOX)), mailbox, foreign: Vec::new() }
    }

    /// Believes no inbox slot that names `peer` as its sender.
    pub fn exclude(&mut self, peer: Peer) {
        self.foreign.resize(self.foreign.len().max(peer.index() + 1), false);
        self.foreign[peer.index()] = true;
    }

    /// Delivers a batch from each ring, and says whether there was any.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink, senders: &mut impl Senders) -> bool {
        let mut any = false;
        // A pause ends one ring's batch, not the round: a busy ring must not starve the others.
        for ring in &mut self.lent {
            ring.consumer.fetch_likely_payload();
            let Some(mut arrival) = ring.consumer.peek() else { continue };
            any = true;
            if arrival.control.is_inline() {
                senders.heard(ring.sender);
            }
            for _ in 0..BATCH {
                let flow = if arrival.control.is_inline() {
                    ring.deliver(arrival, sink, senders)
                } else {
                    ring.deliver_long(arrival, sink, senders)
                };
                if flow == Flow::Pause {
                    break;
                }
                let Some(next) = ring.consumer.peek() else { break };
                arrival = next;
            }
            if ring.consumer.report_if_due() {
                senders.room_made(ring.sender);
            }
        }
        if self.inbox.peek().is_some() {
            self.read_inbox(sink, senders, BATCH, Flow::Pause);
            any = true;
        }
        any
    }

    /// Delivers everything that `sender` had published before this call.
    pub fn drain(&mut self, sender: Peer, sink: &mut impl Sink, senders: &mut impl Senders) {
        let slots = self.mailbox.shape().slots;
        self.read_inbox(sink, senders, slots, Flow::Continue);
        for ring in self.lent.iter_mut().filter(|ring| ring.sender == sender) {
            ring.drain(sink, senders, slots);
        }
    }

    /// Takes back what `sender` holds. It must be drained, and must never write again.
    pub fn reclaim(&mut self, sender: Peer) {
        while let Some(at) = self.lent.iter().position(|ring| ring.sender == sender) {
            self.lent.swap_remove(at).consumer.report();
        }
        // Not only those in `lent`: it may have died between taking a ring and saying so.
        for (_, ring) in self.mailbox.lendable() {
            _ = ring.writer().owner.compare_exchange(mark(sender), NOBODY, Release, Relaxed);
        }
        let inbox = self.mailbox.ring(INBOX);
        if inbox.writer().owner.load(Relaxed) == mark(sender) {
            // It died holding the lock, perhaps with a frame published that `produced` omits.
            inbox.writer().produced.store(self.inbox.position().pack(), Relaxed);
            inbox.writer().owner.store(NOBODY, Release);
        }
    }

    /// Reads up to `limit` frames. `on_pause` is what to do when the sink asks for one.
    #[inline(never)]
    fn read_inbox(
        &mut self,
        sink: &mut impl Sink,
        senders: &mut impl Senders,
        limit: u32,
        on_pause: Flow,
    ) {
        for _ in 0..limit {
            let Some(arrival) = self.inbox.peek() else { return };
            let sender = arrival.control.sender();
            let (mut marker, mut flow) = (None, Flow::Continue);
            let is_foreign = self.foreign.get(sender.index()) == Some(&true);
            self.inbox.pop(arrival, |_, _| None, |header, payload| match header.kind {
                _ if is_foreign => halyard_config::warn_once!(
                    "dropped a corrupt shared-memory slot, which names a sender that cannot be its own"
                ),
                OPEN_RING | CLOSE_RING => marker = Some(header),
                _ => flow = deliver(sink, sender, header, payload),
            });
            self.inbox.report_if_due();
            if marker.is_some_and(|marker| self.switch(sender, marker, sink, senders).is_none()) {
                corrupt(sink, sender);
            }
            if (flow, on_pause) == (Flow::Pause, Flow::Pause) {
                return;
            }
        }
    }

    /// Acts on a marker, unless it names a ring that is not the sender's.
    fn switch(
        &mut self,
        sender: Peer,
        marker: Header,
        sink: &mut impl Sink,
        senders: &mut impl Senders,
    ) -> Option<()> {
        let (index, ring) = self.mailbox.lendable().find(|&(i, _)| i as u64 == marker.words[0])?;
        (ring.writer().owner.load(Relaxed) == mark(sender)).then_some(())?;
        match (marker.kind, self.lent.iter().position(|ring| ring.index == index)) {
            (OPEN_RING, None) => {
                self.lent.push(LentRing { consumer: Consumer::new(ring), sender, index });
            }
            (CLOSE_RING, Some(at)) => {
                let mut closed = self.lent.swap_remove(at);
                closed.drain(sink, senders, ring.shape.slots);
                closed.consumer.report();
                ring.writer().owner.store(NOBODY, Release);
            }
            _ => return None,
        }
        Some(())
    }
}

impl LentRing {
    #[inline(always)]
    fn deliver(
        &mut self,
        arrival: Arrival,
        sink: &mut impl Sink,
        senders: &mut impl Senders,
    ) -> Flow {
        let sender = self.sender;
        self.consumer.pop(
            arrival,
            #[inline(always)]
            |cell, length| senders.take_cell(sender, cell, length),
            #[inline(always)]
            |header, payload| deliver(sink, sender, header, payload),
        )
    }

    /// A few long frames fill the ring, so their room is reported before the batch ends.
    #[inline(never)]
    fn deliver_long(
        &mut self,
        arrival: Arrival,
        sink: &mut impl Sink,
        senders: &mut impl Senders,
    ) -> Flow {
        if arrival.control.length() > FEW_LINES {
            senders.heard_at_length(self.sender);
        }
        let flow = self.deliver(arrival, sink, senders);
        if self.consumer.report_if_due() {
            senders.room_made(self.sender);
        }
        flow
    }

    #[inline(never)]
    fn drain(&mut self, sink: &mut impl Sink, senders: &mut impl Senders, slots: u32) {
        for _ in 0..slots {
            let Some(arrival) = self.consumer.peek() else { return };
            self.deliver(arrival, sink, senders);
        }
    }
}

#[inline(always)]
fn deliver(sink: &mut impl Sink, from: Peer, header: Header, payload: Option<Payload<'_>>) -> Flow {
    match payload {
        Some(payload) if header.kind < Header::KINDS => sink.frame(from, header, payload),
        _ => corrupt(sink, from),
    }
}

#[cold]
fn corrupt(sink: &mut impl Sink, sender: Peer) -> Flow {
    sink.failed(sender, Error::new(ErrorKind::Protocol, "it wrote a corrupt shared-memory slot"));
    Flow::Continue
}
