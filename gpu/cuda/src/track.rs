//! A stream whose progress the CPU reads from memory.
//!
//! After some copies the stream writes their number to a pinned word. That takes the place of an
//! event, and asking costs a load where `cuEventQuery` costs over a microsecond.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use halyard_hal::Result;

use crate::sys::CUstreamBatchMemOpType::*;
use crate::sys::{self, CUmemorytype, CUresult};
use crate::{Context, HostMemory, Stream, cu};

/// A stream that has failed writes nothing, so after this long the driver is asked.
const SILENCE: Duration = Duration::from_micros(200);
/// A wait that has spun this long yields between its looks.
const SPIN: Duration = Duration::from_micros(30);
/// The most stores that beat one copy. Each takes 0.7 us.
const MOST_STORES: usize = 2;

pub(crate) struct Track {
    context: Context,
    stream: Stream,
    word: *const AtomicU64,
    device_word: u64,
    /// The last mark that was set.
    issued: u64,
    /// A mark that the driver has vouched for.
    confirmed: u64,
    /// Whether the last mark will reach the word.
    announced: bool,
    silent_since: Option<Instant>,
}

// SAFETY: the word lies in memory that the track's owner keeps.
unsafe impl Send for Track {}

impl Track {
    /// # Safety
    /// The eight bytes at `offset` are zero, and are the track's for as long as it lives.
    pub unsafe fn new(context: Context, memory: &HostMemory, offset: usize) -> Result<Self> {
        Ok(Self {
            context,
            stream: Stream::new(context)?,
            word: memory.address().wrapping_add(offset).cast(),
            device_word: memory.device_address() + offset as u64,
            issued: 0,
            confirmed: 0,
            announced: true,
            silent_since: None,
        })
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn last_mark(&self) -> u64 {
        self.issued
    }

    /// Marks the present end of the stream.
    pub fn mark(&mut self) -> u64 {
        // SAFETY: the word is the track's.
        let written = unsafe { self.stream.write_word(self.device_word, self.issued + 1) };
        self.note_mark(written.is_ok())
    }

    /// Marks it for a caller that watches the copied bytes themselves.
    pub fn mark_silently(&mut self) -> u64 {
        self.note_mark(true)
    }

    fn note_mark(&mut self, announced: bool) -> u64 {
        (self.announced, self.silent_since) = (announced, None);
        self.issued += 1;
        self.issued
    }

    /// Takes the caller's word that all marks are reached.
    pub fn confirm(&mut self) {
        self.confirmed = self.issued;
    }

    fn try_call(&self, call: impl FnOnce() -> Result<CUresult>) -> bool {
        self.context
            .enter()
            .and_then(|_entered| call())
            .is_ok_and(|it| it == CUresult::CUDA_SUCCESS)
    }

    /// Whether all before `mark` has ended. After an error nothing on the stream runs any more.
    pub fn has_reached(&mut self, mark: u64) -> Result<bool> {
        // SAFETY: the word is the track's.
        let written = unsafe { &*self.word }.load(Acquire);
        if written.max(self.confirmed) >= mark {
            return Ok(true);
        }
        let now = Instant::now();
        if self.announced && now - *self.silent_since.get_or_insert(now) < SILENCE {
            return Ok(false);
        }
        self.silent_since = Some(now);
        let idle = self.stream.is_idle()?;
        if idle {
            self.confirm();
        }
        Ok(idle)
    }

    /// Waits for `mark`, or until `early` says that it is as good as reached.
    pub fn wait(&mut self, mark: u64, mut early: impl FnMut() -> bool) -> Result<()> {
        let start = Instant::now();
        while !early() && !self.has_reached(mark)? {
            if start.elapsed() > SPIN { std::thread::yield_now() } else { std::hint::spin_loop() }
        }
        Ok(())
    }

    /// Stores a word or two and sets a mark in one submission, if the driver and the bytes allow.
    ///
    /// # Safety
    /// `from` is readable, and `to` writable until the mark.
    pub unsafe fn store(&mut self, to: u64, from: *const u8, length: usize) -> Option<u64> {
        let width =
            [8, 4].into_iter().find(|&width| (to as usize | length).is_multiple_of(width))?;
        let count = Some(length / width).filter(|&count| count <= MOST_STORES)?;
        // SAFETY: zero is a value of the union.
        let mut steps: [sys::CUstreamBatchMemOpParams; MOST_STORES + 1] =
            unsafe { std::mem::zeroed() };
        let mut set = |index: usize, width, address, value: u64| {
            let step = &mut steps[index];
            step.writeValue.operation = match width {
                8 => CU_STREAM_MEM_OP_WRITE_VALUE_64,
                _ => CU_STREAM_MEM_OP_WRITE_VALUE_32,
            };
            step.writeValue.address = address;
            step.writeValue.__bindgen_anon_1.value64 = value;
        };
        for index in 0..count {
            let mut value = [0; 8];
            // SAFETY: the caller's promise.
            unsafe { from.add(index * width).copy_to_nonoverlapping(value.as_mut_ptr(), width) };
            set(index, width, to + (index * width) as u64, u64::from_le_bytes(value));
        }
        set(count, 8, self.device_word, self.issued + 1);
        let (raw, steps) = (self.stream.raw(), steps.as_mut_ptr());
        // SAFETY: the caller's promise. The driver refuses memory from pools, and managed memory.
        self.try_call(|| unsafe { cu!(raw cuStreamBatchMemOp_v2(raw, count as u32 + 1, steps, 0)) })
            .then(|| self.note_mark(true))
    }

    /// Starts a copy from pinned memory to a GPU as two rows, and says whether it could.
    ///
    /// The driver hands a short copy of one row to the compute engine, which serves processes in
    /// turns of 140 us or more. Two rows go to a copy engine, which serves them all at once.
    ///
    /// # Safety
    /// As for [`Stream::copy`].
    pub unsafe fn copy_in_rows(&mut self, to: u64, from: *const u8, length: usize) -> bool {
        let rows = |offset: usize, width: usize| {
            let rows = sys::CUDA_MEMCPY2D {
                srcXInBytes: 0,
                srcY: 0,
                srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
                srcHost: from.wrapping_add(offset).cast(),
                srcDevice: 0,
                srcArray: std::ptr::null_mut(),
                srcPitch: width,
                dstXInBytes: 0,
                dstY: 0,
                dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
                dstHost: std::ptr::null_mut(),
                dstDevice: to + offset as u64,
                dstArray: std::ptr::null_mut(),
                dstPitch: width,
                WidthInBytes: width,
                Height: 2,
            };
            // SAFETY: the caller's promise.
            self.try_call(|| unsafe { cu!(raw cuMemcpy2DAsync_v2(&rows, self.stream.raw())) })
        };
        length >= 2 && rows(0, length / 2) && (length.is_multiple_of(2) || rows(length - 2, 1))
    }
}
