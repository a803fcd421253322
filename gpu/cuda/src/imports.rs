//! The peers' allocations that this process has open, and when they are closed.
//!
//! An import keeps freed memory from going back, so the cache is capped and swept. But a close
//! waits for running kernels, and while it waits the driver blocks every thread's copies, which one
//! of those kernels may need. So what is to go is only retired, and is let go when its context is
//! seen to be idle.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use halyard_hal::{Error, ErrorKind, Peer, Result};

use crate::copier::Copier;
use crate::{Buffers, Context, Import, Ticket, reaper};

/// How long an import may wait for retired ones to close.
const PATIENCE: Duration = Duration::from_millis(100);

/// What came of asking for an import.
pub enum Opened {
    /// It is open, and stays so while this is held.
    Ready(Arc<Import>),
    /// Ask again with its descriptor.
    WantsDescriptor,
    /// Ask again soon, when others may have closed.
    Later,
}

struct Entry {
    import: Arc<Import>,
    ticket: Ticket,
    used: u64,
}

enum Retired {
    Import(Arc<Import>),
    Buffers(Arc<Buffers>),
}

pub(crate) struct Imports {
    /// By owner, allocation id and our context's id.
    entries: HashMap<(Peer, u64, u64), Entry>,
    retired: Vec<(Context, Retired)>,
    /// What is open, retired or not.
    bytes: usize,
    capacity: usize,
    clock: u64,
    swept_at: u64,
    stuck_since: Option<Instant>,
    pub opens: u64,
    pub closes: u64,
}

impl Imports {
    pub fn new(capacity: usize) -> Self {
        Self {
            entries: HashMap::new(),
            retired: Vec::new(),
            bytes: 0,
            capacity,
            clock: 0,
            swept_at: 0,
            stuck_since: None,
            opens: 0,
            closes: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.retired.is_empty()
    }

    pub fn open(
        &mut self,
        copiers: &[Copier],
        copier: &Copier,
        owner: Peer,
        ticket: &Ticket,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> Result<Opened> {
        let key = (owner, ticket.id, copier.context_id);
        self.clock += 1;
        if let Some(entry) = self.entries.get_mut(&key) {
            entry.used = self.clock;
            return Ok(Opened::Ready(entry.import.clone()));
        }
        if ticket.needs_descriptor() && descriptor.is_none() {
            return Ok(Opened::WantsDescriptor);
        }
        self.make_room(owner, ticket);
        self.release(copiers);
        // One allocation may be larger than the cap, or it could never be sent this way.
        let opened = match self.bytes > 0
            && self.bytes.saturating_add(ticket.length as usize) > self.capacity
        {
            true => Err(Error::new(
                ErrorKind::Limit,
                "HALYARD_CUDA_IPC_CACHE_BYTES is reached, and the GPU is too busy to close what is open",
            )),
            false => Import::open(copier.context, ticket, descriptor),
        };
        match opened {
            Ok(import) => {
                let import = Arc::new(import);
                (self.bytes, self.opens) = (self.bytes + import.length(), self.opens + 1);
                self.stuck_since = None;
                self.entries.insert(
                    key,
                    Entry { import: import.clone(), ticket: *ticket, used: self.clock },
                );
                Ok(Opened::Ready(import))
            }
            Err(_)
                if (!self.retired.is_empty() || reaper::is_busy())
                    && self.stuck_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE =>
            {
                Ok(Opened::Later)
            }
            Err(error) => Err(error),
        }
    }

    /// Retires what the new allocation shows to be freed, then the least recently used.
    fn make_room(&mut self, owner: Peer, new: &Ticket) {
        let end = |ticket: &Ticket| ticket.base.saturating_add(ticket.length);
        self.retire(|peer, Entry { ticket, .. }| {
            peer == owner && ticket.id != new.id && ticket.base < end(new) && new.base < end(ticket)
        });
        let mut room = self.capacity.saturating_sub(new.length as usize);
        if self.bytes > room {
            let mut newest_first = Vec::from_iter(self.entries.values());
            newest_first.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.used));
            let too_many = |entry: &&Entry| {
                room.checked_sub(entry.import.length()).map(|left| room = left).is_none()
            };
            let last = newest_first.into_iter().find(too_many).map_or(0, |entry| entry.used);
            self.retire(|_, entry| entry.used <= last);
        }
    }

    fn retire(&mut self, chosen: impl Fn(Peer, &Entry) -> bool) {
        let gone = self.entries.extract_if(|&(peer, ..), entry| chosen(peer, entry));
        self.retired.extend(gone.map(|(_, it)| (it.import.context(), Retired::Import(it.import))));
    }

    pub fn retire_all_of(&mut self, owner: Peer) {
        self.retire(|peer, _| peer == owner);
    }

    pub fn retire_buffers(&mut self, buffers: Arc<Buffers>) {
        self.retired
            .extend(buffers.pinned_in().map(|context| (context, Retired::Buffers(buffers))));
    }

    /// Closes what has not been used since the last sweep.
    pub fn sweep(&mut self, copiers: &[Copier]) {
        let before = std::mem::replace(&mut self.swept_at, self.clock);
        self.retire(|_, entry| entry.used <= before);
        self.release(copiers);
    }

    fn release(&mut self, copiers: &[Copier]) {
        let count = self.retired.len();
        for copier in copiers {
            let mut idle = None;
            let unused = |(context, retired): &mut (Context, Retired)| {
                let holders = match retired {
                    Retired::Import(import) => Arc::strong_count(import),
                    Retired::Buffers(buffers) => Arc::strong_count(buffers),
                };
                *context == copier.context
                    && holders == 1
                    && *idle.get_or_insert_with(|| copier.event.finds_context_idle())
            };
            for (_, retired) in self.retired.extract_if(.., unused) {
                if let Retired::Import(import) = retired {
                    (self.bytes, self.closes) = (self.bytes - import.length(), self.closes + 1);
                }
            }
        }
        if self.retired.len() < count {
            // Our caller may start a kernel as soon as we return.
            reaper::settle(PATIENCE);
        }
    }
}
