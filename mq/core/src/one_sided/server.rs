//! The target's end of a channel: carries out requests on the service thread.
//!
//! It never waits, does a bounded amount of work in each turn, and holds a region only while it
//! copies one chunk. A peer that does not read its replies holds up nobody but itself.

use std::io;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::Arc;

use halyard_config::warn_once;
use halyard_cuda::Share;
use halyard_hal::{Descriptor, Peer, Span, cpu};
use nix::sys::socket::{Shutdown, shutdown};
use zerocopy::{FromZeros, IntoBytes};

use super::action::Action;
use super::key::{Access, Refusal, Verdict};
use super::stream::Stream;
use super::table::{Entry, Table};
use super::wire::{CHUNK, Exposure, Greeting, Mapping, Reply, Request, Shares, Task, Welcome};
use crate::service::{Channel, Next, Served};

/// The bytes that one turn may fetch, before other channels have theirs.
const TURN_BYTES: usize = 16 * CHUNK;

pub(super) struct Server {
    table: Arc<Table>,
    stream: Stream,
    /// Whether descriptors may go to the peer.
    local: bool,
    seat: Option<usize>,
    /// The fate of the last request, which a chained one shares.
    refused: Option<Refusal>,
    /// Whether whole requests may be left in the stream.
    behind: bool,
    /// The NIC's number for the peer, once the channel is that one's.
    bridged: Option<Peer>,
}

impl Server {
    pub fn new(table: Arc<Table>, channel: Channel) -> Self {
        let (stream, local) = (Stream::new(channel.socket, channel.local), channel.local);
        Self { table, stream, local, seat: None, refused: None, behind: false, bridged: None }
    }

    fn turn(&mut self) -> io::Result<Next> {
        if let Some(peer) = self.bridged {
            return Ok(if self.table.nic.attend(peer) { Next::Read } else { Next::Close });
        } else if self.behind {
            self.stream.flush()?;
        } else {
            self.stream.receive()?;
            // Only replies carry descriptors.
            self.stream.passed = None;
        }
        let mut fetched = 0;
        loop {
            self.behind = self.stream.is_congested() || fetched >= TURN_BYTES;
            let Some(request) = self.stream.peek::<Request>().filter(|_| !self.behind) else {
                break;
            };
            let task = request.task().ok_or(io::ErrorKind::InvalidData)?;
            let carried = match task {
                Task::Put(_, length) => length,
                Task::Bridge => size_of::<Greeting>(),
                _ => 0,
            };
            let Some(payload) = self.stream.take::<Request>(carried) else { break };
            fetched += if let Task::Get(_, length) = task { length } else { 0 };
            let outcome = match self.refused.filter(|_| request.is_chained()) {
                Some(refusal) => Err(refusal),
                None => self.serve(task, payload, request.is_chained()),
            };
            self.refused = outcome.as_ref().err().copied();
            outcome.unwrap_or_else(|refusal| self.reply(refusal as u32, 0, Span::of(&[])))?;
        }
        self.stream.flush()?;
        Ok(match (self.behind, self.stream.is_flushed()) {
            (true, _) => Next::Write,
            // Puts must go on landing while their sender is too busy to read what became of them.
            (false, false) => Next::ReadOrWrite,
            (false, true) => Next::Read,
        })
    }

    /// Carries out `task` and replies, unless it is refused.
    fn serve(&mut self, task: Task, payload: Span, chained: bool) -> Verdict<io::Result<()>> {
        let nothing = Span::of(&[]);
        Ok(match task {
            Task::Descriptor(token) => {
                let file = self.local.then(|| halyard_cuda::descriptor_of(token)).flatten();
                self.answer(&[], file.as_deref())
            }
            Task::Share(id) => self.share(&*self.table.find(id)?),
            Task::Hello => self.welcome(),
            Task::Map(id) => self.describe(&*self.table.find(id)?),
            Task::Expose(id) => self.expose(&*self.table.find(id)?),
            Task::Bridge => self.bridge(payload),
            Task::Put(access, length) => {
                let entry = self.table.find(access.key)?;
                // A put that runs into a hole must be refused before its first chunk lands.
                let whole = entry.span.address().is_null() && !chained;
                let length = if whole { access.length as usize } else { length };
                let target = entry.reach(entry.key, access, length)?;
                // SAFETY: the entry is held and admits it, and the payload is in the inbox.
                unsafe { self.table.apply(&entry, Action::Put(payload), target) }?;
                self.reply(0, 0, nothing)
            }
            Task::Get(access, length) => {
                let (entry, mut source) = self.reach(access, length)?;
                let mut copy = vec![0; if entry.gpu_serial == 0 { 0 } else { length }];
                if !copy.is_empty() {
                    // SAFETY: the entry is held and admits it.
                    unsafe {
                        self.table.apply(&entry, Action::Get(Span::of_mut(&mut copy)), source)
                    }?;
                    source = copy.as_mut_ptr();
                }
                self.reply(0, 0, Span::new(source, length))
            }
            Task::Atomic(access, atomic) => {
                let (entry, word) = self.reach(access, atomic.width())?;
                let (mut wide, mut narrow) = (0u64, 0u32);
                let result =
                    if atomic.wide { (&raw mut wide).cast() } else { (&raw mut narrow).cast() };
                // SAFETY: the entry is held and admits it, and the result has the word's width.
                unsafe { self.table.apply(&entry, Action::Atomic(atomic, result), word) }?;
                let earlier = wide | u64::from(narrow);
                self.reply(0, earlier, nothing)
            }
        })
    }

    fn reach(&self, access: Access, length: usize) -> Verdict<(Arc<Entry>, *mut u8)> {
        let entry = self.table.find(access.key)?;
        entry.reach(entry.key, access, length).map(|pointer| (entry, pointer))
    }

    fn reply(&mut self, refusal: u32, value: u64, payload: Span) -> io::Result<()> {
        let reply = Reply::new(refusal, payload.len(), value);
        // SAFETY: each caller holds what it passes.
        unsafe { self.stream.push(reply.as_bytes(), payload) }
    }

    fn answer(&mut self, answer: &[u8], file: Option<&Descriptor>) -> io::Result<()> {
        match file.filter(|_| self.local) {
            Some(file) => self.stream.pass(Reply::new(0, answer.len(), 0).as_bytes(), answer, file),
            None => self.reply(0, 0, Span::of(answer)),
        }
    }

    fn welcome(&mut self) -> io::Result<()> {
        let table = self.table.clone();
        if self.local && self.seat.is_none() {
            self.seat = table.seat(&self.stream.socket);
        }
        let showcase = self.seat.and_then(|_| table.showcase());
        let welcome = Welcome {
            canary: (showcase.map_or(ptr::null_mut(), |it| it.canary.start()) as u64).into(),
            seat: self.seat.map_or(u64::MAX, |seat| seat as u64).into(),
        };
        self.answer(welcome.as_bytes(), showcase.map(|showcase| &showcase.file))
    }

    fn share(&mut self, entry: &Entry) -> io::Result<()> {
        let explain = |why| {
            warn_once!("local peers reach a region on a GPU more slowly than by CUDA IPC: {why}")
        };
        let describe = || Shares::new(entry.gpu_serial, &Share::all_of(entry.span)?);
        let shares =
            (self.local && entry.gpu_serial != 0).then(|| describe().map_err(explain).ok());
        self.answer(shares.flatten().unwrap_or_else(Shares::new_zeroed).as_bytes(), None)
    }

    fn expose(&mut self, entry: &Entry) -> io::Result<()> {
        let exposure = self.table.expose(entry).map_or_else(Exposure::new_zeroed, |it| Exposure {
            key: entry.key.pack(),
            address: (entry.span.address().addr() as u64).into(),
            nic_key: it.key.into(),
        });
        self.answer(exposure.as_bytes(), None)
    }

    fn bridge(&mut self, payload: Span) -> io::Result<()> {
        if self.bridged.is_some() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut greeting = Greeting::new_zeroed();
        // SAFETY: the payload is in the inbox, and as long as a greeting.
        unsafe { Action::Get(Span::of_mut(greeting.as_mut_bytes())).apply(payload.address()) };
        match self.table.nic.attach(&greeting, self.stream.socket.clone()) {
            Ok((peer, ours)) => (self.bridged, greeting) = (Some(peer), ours),
            Err(error) => {
                warn_once!("a peer's one-sided operations do without RDMA: {error}");
                greeting.zero();
            }
        }
        // SAFETY: an empty span is readable.
        unsafe { self.stream.push(greeting.as_bytes(), Span::of(&[])) }
    }

    fn describe(&mut self, entry: &Entry) -> io::Result<()> {
        let skip = entry.span.address().addr() % cpu::page_size();
        let mapping = Mapping { key: entry.key.pack(), skip: (skip as u64).into() };
        let segment = entry.memory.segment().filter(|_| entry.key.mappable);
        self.answer(mapping.as_bytes(), segment.map(|segment| &segment.file))
    }
}

impl Served for Server {
    fn ready(&mut self) -> Next {
        self.turn().unwrap_or_else(|cause| {
            if cause.kind() == io::ErrorKind::InvalidData {
                warn_once!("dropped a peer's one-sided channel, whose request made no sense");
            }
            Next::Close
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.bridged.inspect(|&peer| self.table.nic.detach(peer));
        if let Some(seat) = self.seat {
            self.table.unseat(seat);
            // A seat that is still held keeps the socket open, but nobody will answer on it.
            let _ = shutdown(self.stream.socket.as_raw_fd(), Shutdown::Write);
        }
    }
}
