//! The copy interface: all that the engine knows of moving bytes to, from and between GPUs.
//!
//! A span that is called a GPU's here has passed [`inspect`](crate::inspect).

use std::os::fd::BorrowedFd;
use std::process;
use std::sync::Arc;

use halyard_config::{Settings, warn_once};
use halyard_hal::{Error, MemoryKind, Payload, Peer, Result, Span};

use crate::copier::{Copier, Way};
use crate::gdrcopy::Cache;
use crate::imports::Imports;
use crate::{Allocation, Buffers, Context, Opened, Ticket, Uuid, probe_gdrcopy};

/// The point at which some copies have ended.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    copier: usize,
    /// One point on each of two tracks, or the same twice.
    points: [(Way, u64); 2],
}

impl Mark {
    fn new(copier: usize, way: Way, number: u64) -> Self {
        Self { copier, points: [(way, number); 2] }
    }
}

/// What a [`Mover`] has done. `docs/gpu.md` says what each means.
#[derive(Default)]
struct Counters {
    bounce_bytes: u64,
    gdrcopy_bytes: u64,
    ipc_bytes: u64,
    gdrcopy_refused: u64,
    unpinned_bytes: u64,
}

/// Copies for one thread at a time. It calls CUDA only when it is first asked to copy.
///
/// Dropping it waits for its copies.
pub struct Mover {
    copiers: Vec<Copier>,
    /// The copier that last took bytes for a GPU. All others have none on their way.
    landing: usize,
    /// Where bytes could not even be handed to a copier, and why.
    spoiled: Vec<(u64, Error)>,
    /// For [`Way::Down`] and [`Way::Up`].
    second_turn: [bool; 2],
    gdrcopy: Cache,
    gdrcopy_limits: [usize; 2],
    imports: Imports,
    counters: Counters,
    detect: bool,
    process: u32,
}

impl Mover {
    /// One that follows `settings`.
    pub fn new(settings: &Settings) -> Self {
        Self {
            copiers: Vec::new(),
            landing: 0,
            spoiled: Vec::new(),
            second_turn: [false; 2],
            gdrcopy: Cache::new(settings.cuda_gdrcopy_cache_bytes),
            gdrcopy_limits: [settings.cuda_gdrcopy_read_limit, settings.cuda_gdrcopy_write_limit],
            imports: Imports::new(settings.cuda_ipc_cache_bytes),
            counters: Counters::default(),
            detect: settings.cuda_detect,
            process: process::id(),
        }
    }

    /// [`inspect`](crate::inspect), as far as the settings allow.
    pub fn inspect(&self, span: Span) -> Result<Span> {
        crate::inspect_if(self.detect, span)
    }

    /// Makes what copies in `context` need, so that the first of them need not.
    pub fn prepare(&mut self, context: Context, buffers: &Buffers) -> Result<()> {
        self.copier_in(context).map(|_| _ = buffers.pin(context))
    }

    fn copier_in(&mut self, context: Context) -> Result<usize> {
        let id = context.id()?;
        if let Some(index) = self.copiers.iter().position(|it| it.context_id == id) {
            return Ok(index);
        }
        self.copiers.push(Copier::borrow(context, id)?);
        Ok(self.copiers.len() - 1)
    }

    fn copier_of(&mut self, span: Span) -> Result<usize> {
        self.copier_in(Allocation::context_at(span.address() as u64)?)
    }

    /// Copies by GDRCopy if that suits, and says whether it did.
    unsafe fn by_gdrcopy(&mut self, device: Span, host: *mut u8, to_device: bool) -> bool {
        let (address, length) = (device.address() as u64, device.len());
        if length > self.gdrcopy_limits[usize::from(to_device)] || probe_gdrcopy().is_err() {
            return false;
        }
        // SAFETY: the caller's promise.
        let copy = |it| unsafe { self.gdrcopy.copy(&it, address, host, length, to_device) };
        let done = Allocation::of(address).and_then(copy).unwrap_or_else(|why| {
            warn_once!("GDRCopy failed, so short GPU messages take bounce buffers: {why}");
            self.counters.gdrcopy_refused += 1;
            false
        });
        self.counters.gdrcopy_bytes += if done { length as u64 } else { 0 };
        done
    }

    /// Copies from a GPU to the host, and waits for that.
    ///
    /// # Safety
    /// `from` is readable, and `into` has room for it.
    pub unsafe fn read(&mut self, from: Span, into: *mut u8) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if from.is_empty() || self.by_gdrcopy(from, into, false) {
                return Ok(());
            }
            let copier = self.copier_of(from)?;
            self.counters.bounce_bytes += from.len() as u64;
            self.copiers[copier].read(from, into)
        }
    }

    /// Copies as much as fits between spans of any settled kinds, and waits for that.
    ///
    /// # Safety
    /// `to` is writable, `from` is readable, and they lie apart.
    pub unsafe fn copy(&mut self, to: Span, from: Span) -> Result<()> {
        let (to, from) = (to.part(0, from.len()), from.part(0, to.len()));
        let whole = [(to.address() as u64, from.address() as u64, to.len())];
        // SAFETY: the caller's promise, and the wait ends the loan.
        let (mark, started) = unsafe {
            let payload = Payload::new(from.address(), from.len());
            match [to, from].map(|span| span.kind() == MemoryKind::Cuda && !span.is_empty()) {
                [true, true] => self.copy_across(to, &whole),
                [false, true] => (None, self.read(from, to.address())),
                [true, false] => {
                    self.land(to, payload);
                    self.seal(to)
                }
                [false, false] => {
                    payload.copy_to_span(to);
                    (None, Ok(()))
                }
            }
        };
        mark.map_or(Ok(()), |mark| self.wait(mark)).and(started)
    }

    /// Takes as much of `payload` as fits, for a GPU. [`Mover::seal`] tells of its arrival.
    ///
    /// # Safety
    /// `to` is writable until then.
    pub unsafe fn land(&mut self, to: Span, payload: Payload<'_>) {
        let (to, payload) = (to.part(0, payload.len()), payload.take(to.len()));
        // SAFETY: the caller's promise.
        unsafe {
            if !to.is_empty()
                && !self.by_gdrcopy(to, payload.address().cast_mut(), true)
                && let Some(copier) = self.lander(to)
            {
                copier.land(to.address() as u64, payload);
            }
        }
    }

    /// Starts a copy to a GPU from `from`, a part of `buffers`, which is in use until the mark.
    /// [`Mover::seal`] tells of a failure.
    ///
    /// # Safety
    /// `to` is as long as `from`, and is writable until the mark.
    pub unsafe fn upload(&mut self, to: Span, buffers: &Buffers, from: Span) -> Option<Mark> {
        let way = self.alternate(Way::Up, Way::UpToo);
        let copier = self.lander(to)?;
        let pinned = buffers.pin(copier.context);
        // SAFETY: the caller's promise.
        let number = unsafe { copier.upload(way, to.address() as u64, from.address(), to.len()) };
        self.counters.unpinned_bytes += if pinned { 0 } else { to.len() as u64 };
        Some(Mark::new(self.landing, way, number))
    }

    fn lander(&mut self, to: Span) -> Option<&mut Copier> {
        let spoil = |spoiled: &mut Vec<_>, error| spoiled.push((to.address() as u64, error));
        let copier = self.copier_of(to).map_err(|error| spoil(&mut self.spoiled, error)).ok()?;
        if copier != self.landing {
            // A failure belongs to earlier bytes, whose marks report it.
            _ = self.flush().map(|mark| self.wait(mark));
            self.landing = copier;
        }
        self.counters.bounce_bytes += to.len() as u64;
        Some(&mut self.copiers[copier])
    }

    fn flush(&mut self) -> Option<Mark> {
        let copier = self.copiers.get_mut(self.landing)?;
        let points =
            [(Way::Up, copier.flush()), (Way::UpToo, copier.track(Way::UpToo).last_mark())];
        self.spoiled.append(&mut copier.spoiled);
        Some(Mark { copier: self.landing, points })
    }

    /// Each of the two ways in turn.
    fn alternate(&mut self, first: Way, second: Way) -> Way {
        let turn = &mut self.second_turn[first as usize];
        *turn = !*turn;
        if *turn { second } else { first }
    }

    /// The mark at which all that was taken for `span` is in it, and whether all of it could start.
    pub fn seal(&mut self, span: Span) -> (Option<Mark>, Result<()>) {
        let mark = self.flush();
        let inside =
            |(at, _): &mut (u64, _)| at.wrapping_sub(span.address() as u64) < span.len() as u64;
        (mark, self.spoiled.extract_if(.., inside).last().map_or(Ok(()), |(_, error)| Err(error)))
    }

    /// Starts a copy from a GPU to `to`, a part of `buffers`.
    ///
    /// # Safety
    /// `from` is as long as `to`, and both are valid until the mark.
    pub unsafe fn download(&mut self, from: Span, buffers: &Buffers, to: Span) -> Result<Mark> {
        let (index, way) = (self.copier_of(from)?, self.alternate(Way::Down, Way::DownToo));
        let (copier, length) = (&mut self.copiers[index], from.len());
        self.counters.unpinned_bytes += if buffers.pin(copier.context) { 0 } else { length as u64 };
        let track = copier.track(way);
        // SAFETY: the caller's promise.
        unsafe { track.stream().copy(to.address() as u64, from.address() as u64, length) }?;
        self.counters.bounce_bytes += length as u64;
        Ok(Mark::new(index, way, track.mark()))
    }

    /// Starts copies between GPU memory, each of `(to, from, length)`, on the GPU of `local`. If
    /// only some could start, it gives both their mark and the error.
    ///
    /// # Safety
    /// All the ranges are valid until the mark.
    pub unsafe fn copy_across(
        &mut self,
        local: Span,
        copies: &[(u64, u64, usize)],
    ) -> (Option<Mark>, Result<()>) {
        let copier = match self.copier_of(local) {
            Ok(copier) => copier,
            Err(error) => return (None, Err(error)),
        };
        let (track, mut started) = (self.copiers[copier].track(Way::Across), 0);
        let result = copies.iter().try_for_each(|&(to, from, length)| {
            // SAFETY: the caller's promise.
            unsafe { track.stream().copy(to, from, length) }.map(|()| started += length as u64)
        });
        self.counters.ipc_bytes += started;
        ((started > 0).then(|| Mark::new(copier, Way::Across, track.mark())), result)
    }

    /// Whether a copy between `local` and memory on `gpu` in another process would wait its turn
    /// among the processes that share that GPU.
    pub fn takes_turns(&mut self, local: Span, gpu: Uuid) -> Result<bool> {
        let copier = self.copier_of(local)?;
        Ok(self.copiers[copier].gpu.uuid == gpu && !self.copiers[copier].under_mps)
    }

    /// Opens an allocation of `owner` for copies to and from `local`, or finds it open.
    pub fn import(
        &mut self,
        local: Span,
        owner: Peer,
        ticket: &Ticket,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> Result<Opened> {
        let copier = self.copier_of(local)?;
        self.imports.open(&self.copiers, &self.copiers[copier], owner, ticket, descriptor)
    }

    /// Has the next sweep close all that is open of `owner`, and its bounce buffers.
    pub fn forget(&mut self, owner: Peer, buffers: Option<Arc<Buffers>>) {
        self.imports.retire_all_of(owner);
        buffers.into_iter().for_each(|buffers| self.imports.retire_buffers(buffers));
    }

    /// Closes what has not been used since the last sweep, as far as the GPU is idle.
    ///
    /// Sweep only while the program has Halyard at work, since the look at the GPU would spoil a
    /// graph that the program is capturing.
    pub fn sweep(&mut self) {
        self.imports.sweep(&self.copiers);
    }

    /// Whether there is anything for a sweep to close, now or later.
    pub fn holds_imports(&self) -> bool {
        !self.imports.is_empty()
    }

    /// Whether the copies before `mark` have ended. After an error they touch nothing any more.
    pub fn has_reached(&mut self, Mark { copier, points }: Mark) -> Result<bool> {
        let mut reached = |(way, number)| self.copiers[copier].track(way).has_reached(number);
        Ok(reached(points[0])? && reached(points[1])?)
    }

    /// Waits for `mark`.
    pub fn wait(&mut self, Mark { copier, points }: Mark) -> Result<()> {
        let wait = |(way, number)| self.copiers[copier].track(way).wait(number, || false);
        points.into_iter().try_for_each(wait)
    }

    /// Reports each of its counters by name.
    pub fn counters(&self) -> [(&'static str, u64); 7] {
        let counters = &self.counters;
        [
            ("bounce_bytes", counters.bounce_bytes),
            ("gdrcopy_bytes", counters.gdrcopy_bytes),
            ("ipc_bytes", counters.ipc_bytes),
            ("gdrcopy_refused", counters.gdrcopy_refused),
            ("unpinned_bytes", counters.unpinned_bytes),
            ("ipc_opens", self.imports.opens),
            ("ipc_closes", self.imports.closes),
        ]
    }
}

impl Drop for Mover {
    fn drop(&mut self) {
        let (copiers, pins) = (
            std::mem::take(&mut self.copiers),
            std::mem::replace(&mut self.gdrcopy, Cache::new(0)),
        );
        if self.process == process::id() {
            copiers.into_iter().for_each(Copier::give_back);
        } else {
            // In a forked child, all of it is the parent's.
            std::mem::forget((copiers, pins));
        }
    }
}
