//! One sender's way into a mailbox: the shared inbox at first, a ring of its own once it is busy.
//!
//! Each change of way is marked in the inbox, which keeps the sender's frames in order.

use std::hint;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use halyard_hal::{Header, Peer};

use crate::mailbox::{CLOSE_RING, INBOX, Mailbox, NOBODY, OPEN_RING, Ring, mark};
use crate::ring::{Cursor, Producer};

/// Frames through the inbox after which a sender looks for a ring.
pub const BUSY_AFTER: u32 = 4;
/// Tries for the inbox's lock. Its holder may have no core, so a sender then reports "full".
const LOCK_TRIES: u32 = 2;

pub struct Outbound {
    own: Option<OwnRing>,
    mailbox: Mailbox,
    sender: Peer,
    frames_through_inbox: u32,
}

struct OwnRing {
    producer: Producer,
    index: usize,
    at_last_look: Option<Cursor>,
}

impl Outbound {
    /// `sender` is the number by which the mailbox's owner knows us.
    pub fn new(mailbox: Mailbox, sender: Peer) -> Self {
        Self { own: None, mailbox, sender, frames_through_inbox: 0 }
    }

    #[inline]
    pub fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    #[inline]
    pub fn own_ring(&self) -> Option<&Producer> {
        self.own.as_ref().map(|own| &own.producer)
    }

    #[inline]
    pub fn own_ring_mut(&mut self) -> Option<&mut Producer> {
        self.own.as_mut().map(|own| &mut own.producer)
    }

    /// As [`Producer::push`].
    #[inline(always)]
    pub fn push(
        &mut self,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool {
        match &mut self.own {
            Some(own) => own.producer.push(header, capacity, fill),
            None => self.push_to_inbox(header, capacity, fill),
        }
    }

    #[inline(never)]
    fn push_to_inbox(
        &mut self,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool {
        let Some(mut inbox) = LockedInbox::take(&self.mailbox, self.sender) else { return false };
        let pushed = inbox.producer.push(header, capacity, fill);
        self.frames_through_inbox += u32::from(pushed);
        // Only behind a frame, so that the wake-up for that frame covers the marker too.
        if pushed && self.frames_through_inbox >= BUSY_AFTER && inbox.producer.has_slot() {
            self.frames_through_inbox = 0;
            self.borrow_ring(&mut inbox);
        }
        pushed
    }

    fn borrow_ring(&mut self, inbox: &mut LockedInbox) {
        // Only holders of the inbox's lock take rings, so a load and a store are enough.
        // Acquire: the receiver reported its position before it freed the ring.
        let free = |(_, ring): &(usize, Ring)| ring.writer().owner.load(Acquire) == NOBODY;
        let Some((index, ring)) = self.mailbox.lendable().find(free) else {
            return inbox.ring.writer().ring_wanted.store(1, Relaxed);
        };
        ring.writer().owner.store(mark(self.sender), Relaxed);
        inbox.push_marker(OPEN_RING, index);
        let producer = Producer::new(ring, self.sender, None);
        self.own = Some(OwnRing { producer, index, at_last_look: None });
    }

    /// Gives our ring back if another sender wants one and we have not used it since the last
    /// call, and says whether it did.
    pub fn return_idle_ring(&mut self) -> bool {
        let Some(own) = &mut self.own else { return false };
        let position = Some(own.producer.position());
        let idle = std::mem::replace(&mut own.at_last_look, position) == position;
        if !idle || self.mailbox.ring(INBOX).writer().ring_wanted.load(Relaxed) == 0 {
            return false;
        }
        let Some(mut inbox) = LockedInbox::take(&self.mailbox, self.sender) else { return false };
        let returned = inbox.push_marker(CLOSE_RING, own.index);
        if returned {
            inbox.ring.writer().ring_wanted.store(0, Relaxed);
            self.own = None;
        }
        returned
    }
}

/// The right to write the inbox. The lock names its holder, so that the receiver can break it if
/// the holder dies.
struct LockedInbox {
    ring: Ring,
    producer: Producer,
}

impl LockedInbox {
    fn take(mailbox: &Mailbox, sender: Peer) -> Option<Self> {
        let ring = mailbox.ring(INBOX);
        let writer = ring.writer();
        let locked = (0..LOCK_TRIES).any(|_| {
            let won = writer.owner.compare_exchange(NOBODY, mark(sender), Acquire, Relaxed).is_ok();
            if !won {
                hint::spin_loop();
            }
            won
        });
        locked.then(|| {
            let at = Cursor::unpack(writer.produced.load(Relaxed));
            Self { ring, producer: Producer::new(ring, sender, Some(at)) }
        })
    }

    fn push_marker(&mut self, kind: u8, ring: usize) -> bool {
        self.producer.push(Header { words: [ring as u64, 0], kind }, 0, |_| 0)
    }
}

impl Drop for LockedInbox {
    fn drop(&mut self) {
        let writer = self.ring.writer();
        writer.produced.store(self.producer.position().pack(), Relaxed);
        writer.owner.store(NOBODY, Release);
    }
}
