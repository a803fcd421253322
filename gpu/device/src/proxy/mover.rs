//! The proxy's accesses to its own rank's windows. They take effect in the order of their calls.
//!
//! GPU memory is reached only by copy engines and stream writes, which need no free SM. Those finish
//! later: a ticket says when. Frames are the other end of every copy.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use halyard::raw::{Pace, Pacer};
use halyard::{Error, ErrorKind, Result};

use super::wire::Form;
use crate::gpu::{Conveyor, Gpu};
use crate::layout::{Cell, Plan, WINDOWS};
use crate::memory::{Extent, Pinned};

/// A copy engine that takes this long is stuck.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Mover {
    stream: Option<Conveyor>,
    /// The latest ticket that the stream has passed, and on another line a word to load into.
    words: Pinned,
    issued: u64,
    /// Whether the stream has work that no ticket covers.
    untracked: bool,
    /// A word of GPU memory whose store is put off, so that a run of updates costs one.
    held: Option<(Extent, u64)>,
    windows: [Extent; WINDOWS],
    /// The `queued` word of each cell. Nobody else writes those.
    queued: Vec<u64>,
    pub plan: Plan,
}

impl Mover {
    pub fn new(gpu: Option<&Arc<Gpu>>, plan: Plan) -> Result<Self> {
        Ok(Self {
            stream: gpu.map(|gpu| Conveyor::new(gpu)).transpose()?,
            words: Pinned::new(gpu, 128)?,
            issued: 0,
            untracked: false,
            held: None,
            windows: [Extent::default(); WINDOWS],
            queued: vec![0; plan.cells()],
            plan,
        })
    }

    /// # Safety
    /// The extent stays valid until it is replaced or the mover is dropped.
    pub unsafe fn set_window(&mut self, window: usize, extent: Extent) -> Result<()> {
        self.windows[window] = extent;
        self.drain()
    }

    /// The other methods take only extents that this has given.
    #[inline]
    pub fn find(&self, window: u8, offset: usize, length: usize) -> Option<Extent> {
        self.windows.get(window as usize).filter(|it| it.length > 0)?.part(offset, length)
    }

    /// The stream, if `place` needs it. Otherwise the processor may go ahead.
    #[inline]
    fn approach(&mut self, place: Extent) -> Result<Option<&mut Conveyor>> {
        if self.stream.is_none() {
            return Ok(None);
        }
        if place.in_gpu {
            self.release_held()?;
            self.untracked = true;
        } else if self.untracked || self.held.is_some() || self.passed() < self.issued {
            self.drain()?;
        }
        Ok(self.stream.as_mut().filter(|_| place.in_gpu))
    }

    /// # Safety
    /// `from` is pinned, aligned to 8, and holds the bytes until the next ticket has passed.
    pub unsafe fn write(&mut self, to: Extent, from: *const u8) -> Result<()> {
        let whole = to.length <= 8 && to.length.is_power_of_two();
        let whole = whole && to.address.is_multiple_of(to.length as u64);
        // SAFETY: the caller's promise, and that of `set_window`.
        unsafe {
            match self.approach(to)? {
                Some(stream) if whole && to.length >= 4 => {
                    stream.store(to.address, to.length, load(from, to.length))?
                }
                Some(stream) => stream.copy(to.address, from as u64, to.length)?,
                None if whole => store(to, load(from, to.length)),
                None => to.pointer().copy_from_nonoverlapping(from, to.length),
            }
        }
        Ok(())
    }

    /// The same for aligned words, which the processor stores one at a time.
    ///
    /// # Safety
    /// As for [`Mover::write`].
    #[inline]
    pub unsafe fn write_words(&mut self, to: Extent, from: *const u8) -> Result<()> {
        // SAFETY: the caller's promise, and that of `set_window`.
        unsafe {
            if to.in_gpu {
                return self.write(to, from);
            }
            self.approach(to)?;
            for at in (0..to.length).step_by(8) {
                store(Extent::in_host(to.pointer().add(at), 8), load(from.add(at), 8));
            }
        }
        Ok(())
    }

    /// # Safety
    /// `into` is pinned, and has room for the bytes until the next ticket has passed.
    pub unsafe fn read(&mut self, into: *mut u8, from: Extent) -> Result<()> {
        // SAFETY: the caller's promise, and that of `set_window`.
        unsafe {
            match self.approach(from)? {
                Some(stream) => stream.copy(into as u64, from.address, from.length)?,
                None => into.copy_from_nonoverlapping(from.pointer(), from.length),
            }
        }
        Ok(())
    }

    fn load(&mut self, word: Extent) -> Result<u64> {
        if let Some((_, value)) = self.held.filter(|(held, _)| *held == word) {
            return Ok(value);
        }
        let into = if word.in_gpu { self.words.pointer().wrapping_add(64) } else { word.pointer() };
        if word.in_gpu {
            // SAFETY: the mover owns that word.
            unsafe { self.read(into, word) }?;
        }
        // SAFETY: either place is an aligned word of host memory.
        self.drain().map(|()| unsafe { load(into, word.length) })
    }

    /// `word` is aligned, and has 4 or 8 bytes.
    pub fn store(&mut self, word: Extent, value: u64) -> Result<()> {
        if self.held.is_some_and(|(held, _)| held == word) || self.approach(word)?.is_some() {
            self.held = Some((word, value));
        } else {
            // SAFETY: the promise of `set_window`.
            unsafe { store(word, value) };
        }
        Ok(())
    }

    fn release_held(&mut self) -> Result<()> {
        match (self.held.take(), &mut self.stream) {
            // SAFETY: the promise of `set_window`.
            (Some((word, value)), Some(stream)) => unsafe {
                stream.store(word.address, word.length, value)
            },
            _ => Ok(()),
        }
    }

    /// Returns the earlier value of `word`, which is aligned and has the form's width.
    ///
    /// On GPU memory it is a load and a store, which is atomic because all ranks' atomics come here.
    pub fn atomic(&mut self, word: Extent, form: Form, value: u64, expected: u64) -> Result<u64> {
        // SAFETY: both places below are aligned words of host memory.
        let apply = |at: *mut u8| unsafe {
            match form.width() {
                8 => form.operation(value, expected).apply(at.cast()),
                _ => form.operation(value as u32, expected as u32).apply(at.cast()).into(),
            }
        };
        if !word.in_gpu {
            return self.approach(word).map(|_| apply(word.pointer()));
        }
        let mut copy = self.load(word)?;
        let earlier = apply((&raw mut copy).cast());
        if copy != earlier {
            self.store(word, copy)?;
        }
        Ok(earlier)
    }

    /// Adds `value` to the sum in the cell `index`, or sets the sum. `false` if there is no such cell.
    pub fn update_cell(&mut self, index: usize, adds: bool, value: u64) -> Result<bool> {
        let word = |field| self.find(0, index.checked_mul(size_of::<Cell>())? + field, 8);
        let direct = word(std::mem::offset_of!(Cell, direct));
        let queued = word(std::mem::offset_of!(Cell, queued));
        let (Some(direct), Some(queued), Some(&earlier)) = (direct, queued, self.queued.get(index))
        else {
            return Ok(false);
        };
        let base = if adds { earlier } else { self.load(direct)?.wrapping_neg() };
        self.queued[index] = base.wrapping_add(value);
        self.store(queued, self.queued[index]).map(|()| true)
    }

    /// What [`Mover::passed`] reaches when every earlier call has taken effect.
    pub fn ticket(&mut self) -> Result<u64> {
        self.release_held()?;
        if let Some(stream) = self.stream.as_mut().filter(|_| self.untracked) {
            (self.issued, self.untracked) = (self.issued + 1, false);
            // SAFETY: the mover owns that word, and drops the stream first.
            unsafe { stream.store(self.words.pointer() as u64, 8, self.issued) }?;
            stream.submit()?;
        }
        Ok(self.issued)
    }

    #[inline]
    pub fn passed(&self) -> u64 {
        // SAFETY: the mover owns that word.
        unsafe { load(self.words.pointer(), 8) }
    }

    /// Waits until every earlier call has taken effect.
    pub fn drain(&mut self) -> Result<()> {
        let (ticket, mut pacer, mut start) = (self.ticket()?, Pacer::new(PATIENCE), None);
        while self.passed() < ticket {
            if pacer.idle() == Pace::Poll {
                continue;
            }
            self.check()?;
            if start.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                let message = format_args!("the GPU did not finish a copy in {PATIENCE:?}");
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
        }
        Ok(())
    }

    /// Fails if a ticket will never pass, as after a kernel has crashed.
    pub fn check(&self) -> Result<()> {
        self.stream.as_ref().filter(|_| self.passed() < self.issued).map_or(Ok(()), Conveyor::check)
    }
}

/// # Safety
/// `from` is readable host memory, aligned for a `width` of 1, 2, 4 or 8.
#[inline]
unsafe fn load(from: *const u8, width: usize) -> u64 {
    let from = from.cast_mut();
    // SAFETY: the caller's promise.
    unsafe {
        match width {
            8 => AtomicU64::from_ptr(from.cast()).load(Acquire),
            4 => AtomicU32::from_ptr(from.cast()).load(Acquire).into(),
            2 => AtomicU16::from_ptr(from.cast()).load(Acquire).into(),
            _ => AtomicU8::from_ptr(from).load(Acquire).into(),
        }
    }
}

/// # Safety
/// `to` is an aligned 1, 2, 4 or 8 bytes of writable host memory.
#[inline]
unsafe fn store(to: Extent, value: u64) {
    // SAFETY: the caller's promise.
    unsafe {
        match to.length {
            8 => AtomicU64::from_ptr(to.pointer().cast()).store(value, Release),
            4 => AtomicU32::from_ptr(to.pointer().cast()).store(value as u32, Release),
            2 => AtomicU16::from_ptr(to.pointer().cast()).store(value as u16, Release),
            _ => AtomicU8::from_ptr(to.pointer()).store(value as u8, Release),
        }
    }
}
