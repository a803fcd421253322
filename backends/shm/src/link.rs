//! All that ties us to one local peer: its mailbox, the socket that wakes it, and its process.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use halyard_hal::{Contact, Descriptor, Error, ErrorKind, Header, Payload, Result, Span};
use nix::sys::socket::{MsgFlags, recv, send};

use crate::cells::BorrowedCells;
use crate::outbound::Outbound;
use crate::ring::Cell;
use crate::segment::Segment;
use crate::stores::Stores;

/// More would queue ahead of the load that sees the next frame.
const LINES_PER_POLL: usize = 4;

pub struct Link {
    outbound: Outbound,
    stores: Stores,
    pub cells: BorrowedCells,
    /// Whether it has sent a payload fit for a cell since it was last tidied. Then it has mapped our
    /// mailbox, and is likely to fill a cell of ours in turn.
    pub answers: bool,
    pub socket: Socket,
    pub process: Option<u32>,
    /// After `outbound` and `cells`, which point into it.
    segment: Segment,
}

impl Link {
    pub fn new(contact: Contact) -> Result<Self> {
        let no_socket = || Error::new(ErrorKind::Unreachable, "shm reaches only other endpoints");
        let socket = Socket(contact.socket.ok_or_else(no_socket)?);
        let segment = Segment::open(&contact.card)?;
        // SAFETY: the link keeps the segment for as long as the view.
        let mailbox = unsafe { segment.mailbox() };
        Ok(Self {
            outbound: Outbound::new(mailbox, contact.known_as),
            stores: Stores::default(),
            cells: BorrowedCells::new(mailbox),
            answers: false,
            socket,
            process: contact.process,
            segment,
        })
    }

    pub fn max_payload(&self) -> usize {
        self.outbound.mailbox().shape().max_payload()
    }

    pub fn takes_barriers(&self) -> bool {
        self.segment.takes_barriers
    }

    #[inline(always)]
    pub fn send_with(
        &mut self,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool {
        let sent = self.outbound.push(header, capacity, fill);
        self.wake();
        sent
    }

    /// Writes a frame into a cell, if one suits it. `own_cell` lends the peer one that holds the payload.
    #[inline(always)]
    pub fn push_in_cell(
        &mut self,
        header: Header,
        payload: Payload<'_>,
        own_cell: impl FnOnce() -> Option<(Cell, *mut u8)>,
    ) -> bool {
        let (Some(producer), length) = (self.outbound.own_ring_mut(), payload.len()) else {
            return false;
        };
        if !self.stores.suits_a_cell(length) || !producer.has_slot() {
            return false;
        }
        let own_cell = || if self.answers { own_cell() } else { None };
        let Some((cell, bytes)) = self.cells.reuse(length).or_else(own_cell) else { return false };
        // SAFETY: the cell is ours until the frame is published, and holds that length.
        unsafe { self.stores.copy_to_cell(payload, bytes) };
        producer.push_cell(header, cell, length);
        true
    }

    /// Writes a frame whose payload does not fit in a slot.
    #[inline(always)]
    pub fn push_in_ring(&mut self, header: Header, payload: Payload<'_>) -> bool {
        if self.stores.is_in_a_burst()
            && let Some(producer) = self.outbound.own_ring()
        {
            producer.take_lines_for_more(payload.len());
        }
        // SAFETY: `room` is as long as the payload, which is too long for a slot and so is aligned.
        self.outbound.push(header, payload.len(), |room| unsafe {
            self.stores.copy(payload, room.as_mut_ptr().cast());
            payload.len()
        })
    }

    #[inline(always)]
    pub fn measure_distance_if_due(&mut self) {
        if self.stores.trial_is_due()
            && let Some(producer) = self.outbound.own_ring_mut()
        {
            self.stores.hold_trial(|| producer.read_report());
        }
    }

    /// Asks for a few of the lines that the next payload will need, and says whether more remain.
    #[inline(never)]
    pub fn take_lines_ahead(&mut self) -> bool {
        let Some(producer) = self.outbound.own_ring() else { return false };
        (0..LINES_PER_POLL).all(|_| {
            self.stores.next_to_take().inspect(|&ahead| producer.take_line(ahead)).is_some()
        })
    }

    /// Starts taking the slot of our next frame from the peer, which polls it, while the caller is
    /// still busy with the frame that it may answer.
    #[inline(always)]
    pub fn expect_to_answer(&self) {
        if let Some(producer) = self.outbound.own_ring() {
            producer.take_slot();
        }
    }

    /// Wakes the peer if it sleeps.
    #[inline(always)]
    pub fn wake(&self) {
        if self.outbound.mailbox().bell().answer() {
            self.socket.ring();
        }
    }

    /// Gives back what we hold of the peer's and have not used since the last call.
    pub fn tidy(&mut self) {
        self.answers = false;
        self.cells.give_back_if_idle();
        if self.outbound.return_idle_ring() {
            self.wake();
        }
    }

    /// Reads the peer's memory by cross-memory attach.
    ///
    /// # Safety
    /// `local` is writable.
    pub unsafe fn read(&self, local: Span, address: u64) -> io::Result<()> {
        let process = self.process.ok_or(io::ErrorKind::Unsupported)? as libc::pid_t;
        let mut done = 0;
        // The kernel stops short at 2 GiB.
        while done < local.len() {
            let rest = local.part(done, usize::MAX);
            let vector = |base: *mut u8| libc::iovec { iov_base: base.cast(), iov_len: rest.len() };
            let remote = vector((address as usize).wrapping_add(done) as *mut u8);
            // SAFETY: the kernel writes only `rest`, and checks the remote range.
            match unsafe {
                libc::process_vm_readv(process, &vector(rest.address()), 1, &remote, 1, 0)
            } {
                ..=0 => return Err(io::Error::last_os_error()),
                copied => done += copied as usize,
            }
        }
        // A peer that has hung up may have reused its buffer, or left its process id to another.
        if self.socket.hung_up() { Err(io::ErrorKind::ConnectionReset.into()) } else { Ok(()) }
    }
}

/// The socket of first contact. A byte on it is a wake-up.
pub struct Socket(pub Arc<Descriptor>);

impl Socket {
    #[cold]
    fn ring(&self) {
        // A full socket holds a wake-up already, and a broken one is reported as a lost peer.
        _ = send(self.0.as_raw_fd(), &[0], MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
    }

    pub fn clear(&self) {
        _ = recv(self.0.as_raw_fd(), &mut [0; 256], MsgFlags::MSG_DONTWAIT);
    }

    /// Whether the peer has died or let go of us, and so will write our memory no more.
    pub fn hung_up(&self) -> bool {
        self.0.hung_up()
    }
}
