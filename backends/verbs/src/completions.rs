//! Completion queues, and the channel through which they end a sleep.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::{ptr, slice};

use halyard_hal::{Error, ErrorKind, Result};
use halyard_rdma::sys::{ibv_comp_channel, ibv_cq, ibv_poll_cq, ibv_req_notify_cq, ibv_wc};
use halyard_rdma::{Nic, Owned};
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::calls::Calls;

/// The most completions that one poll takes.
pub const BATCH: usize = 16;
/// Room for them.
pub type Batch = MaybeUninit<[ibv_wc; BATCH]>;

pub struct Channel {
    channel: Owned<ibv_comp_channel>,
    calls: &'static Calls,
}

impl Channel {
    pub fn new(calls: &'static Calls, nic: &Nic) -> Result<Self> {
        // SAFETY: the context is open, and a station drops its device last.
        let channel = unsafe {
            let made = (calls.ibv_create_comp_channel)(nic.context());
            Owned::new(made, calls.ibv_destroy_comp_channel, "make a completion channel")?
        };
        let this = Self { channel, calls };
        fcntl(this.descriptor(), FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
            .map_err(|cause| Error::system("set up a completion channel", cause))?;
        Ok(this)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.channel.as_ptr()).fd) }
    }

    /// Takes the events that have come, and says how many.
    pub fn clear(&self) -> u64 {
        let (mut queue, mut context, mut events) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: an event names a live queue, since destroying one withdraws its events.
        unsafe {
            while (self.calls.ibv_get_cq_event)(self.channel.as_ptr(), &mut queue, &mut context)
                == 0
            {
                (self.calls.ibv_ack_cq_events)(queue, 1);
                events += 1;
            }
        }
        events
    }
}

pub struct Completions(Owned<ibv_cq>);

impl Completions {
    /// A queue of `entries`, which starts armed: its endpoint may be asleep on another thread.
    pub fn new(nic: &Nic, channel: &Channel, entries: usize) -> Result<Self> {
        let (calls, channel) = (channel.calls, channel.channel.as_ptr());
        let action = format!("make a queue for {entries} completions");
        // SAFETY: a station drops its queues before its channel.
        let this = Self(unsafe {
            let made =
                (calls.ibv_create_cq)(nic.context(), entries as _, ptr::null_mut(), channel, 0);
            Owned::new(made, calls.ibv_destroy_cq, &action)?
        });
        this.arm();
        Ok(this)
    }

    pub fn as_ptr(&self) -> *mut ibv_cq {
        self.0.as_ptr()
    }

    #[inline]
    pub fn poll<'a>(&self, batch: &'a mut Batch) -> Result<&'a [ibv_wc]> {
        let first = batch.as_mut_ptr().cast();
        // SAFETY: the batch has that much room.
        match usize::try_from(unsafe { ibv_poll_cq(self.as_ptr(), BATCH as _, first) }) {
            // SAFETY: the library has filled as many entries as it says.
            Ok(count) => Ok(unsafe { slice::from_raw_parts(first, count) }),
            Err(_) => {
                Err(Error::new(ErrorKind::System, "the device's completion queue has failed"))
            }
        }
    }

    /// Asks for an event at the next completion, and says whether that was granted.
    pub fn arm(&self) -> bool {
        // SAFETY: the queue is live.
        unsafe { ibv_req_notify_cq(self.as_ptr(), 0) == 0 }
    }
}
