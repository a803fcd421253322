//! Completion queues. They grow as needed, and keep failures in line with successes.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int};
use std::mem::{self, offset_of};
use std::os::fd::AsRawFd;
use std::ptr::{self, null_mut};

use halyard::{Error, Peer};

use crate::abi::*;
use crate::boundary::*;
use crate::domain::{self, Core, Domain};
use crate::state::State;

/// The most bytes of `err_data`, which is the cause of a failure as a C string.
pub const MAX_EXPLANATION: usize = 256;
/// In an entry's flags, where libfabric has no flag: its failure is in `Entries::failures`.
const FAILED: u64 = 1;

/// A completion. Each of libfabric's formats is a prefix of it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Entry {
    pub context: Context,
    pub flags: u64,
    pub length: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
    pub source: Peer,
}

impl Entry {
    /// The entry of an operation that received no message.
    #[inline(always)]
    pub fn new(context: Context, flags: u64) -> Self {
        let source = Peer::from_number(Peer::LIMIT);
        Self { context, flags, length: 0, buffer: 0, data: 0, tag: 0, source }
    }
}

pub struct Failure {
    pub error: Errno,
    /// Bytes of a message that did not fit.
    pub overflow: usize,
    pub cause: Option<Error>,
}

impl Failure {
    pub fn new(error: i16) -> Self {
        Self { error: Errno(error), overflow: 0, cause: None }
    }
}

impl From<Error> for Failure {
    fn from(cause: Error) -> Self {
        Self { error: Errno::from(&cause), overflow: 0, cause: Some(cause) }
    }
}

#[derive(Default)]
pub struct Entries {
    entries: VecDeque<Entry>,
    failures: VecDeque<Failure>,
    signalled: bool,
    /// What the last failure's `err_data` may point to.
    explanation: Vec<u8>,
}

impl Entries {
    #[inline(always)]
    pub fn push(&mut self, entry: Entry) {
        self.entries.push_back(entry);
    }

    pub fn push_failure(&mut self, entry: Entry, failure: Failure) {
        self.push(Entry { flags: entry.flags | FAILED, ..entry });
        self.failures.push_back(failure);
    }
}

#[repr(C)]
pub struct Queue {
    head: fid_cq,
    pub core: Core,
    pub number: usize,
    /// Whether the program's `fi_cq_err_entry` ends in `src_addr`.
    failures_have_source: bool,
}

/// The calls of a queue whose entries have `BYTES`.
const fn calls<const BYTES: usize>() -> fi_ops_cq {
    fi_ops_cq {
        read: read::<BYTES> as _,
        readfrom: read_from::<BYTES> as _,
        readerr: read_failure as _,
        sread: wait::<BYTES> as _,
        sreadfrom: wait_from::<BYTES> as _,
        signal: signal as _,
        strerror: explain as _,
        ..fi_ops_cq::refusing::<FI_ENOSYS>()
    }
}

pub extern "C" fn open(
    domain: &Domain,
    attributes: &mut fi_cq_attr,
    out: Out<Box<Queue>>,
    context: Context,
) -> c_int {
    const BASE: fi_ops = fi_ops { control: control as _, ..closable::<Queue>() };
    status(|| {
        allow(attributes.flags, FI_AFFINITY)?;
        let waits = [FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_YIELD];
        require(waits.contains(&attributes.wait_obj), FI_ENOSYS)?;
        if attributes.format == FI_CQ_FORMAT_UNSPEC {
            attributes.format = FI_CQ_FORMAT_CONTEXT;
        }
        let ops = match attributes.format {
            FI_CQ_FORMAT_CONTEXT => &const { calls::<{ offset_of!(Entry, flags) }>() },
            FI_CQ_FORMAT_MSG => &const { calls::<{ offset_of!(Entry, buffer) }>() },
            FI_CQ_FORMAT_DATA => &const { calls::<{ offset_of!(Entry, tag) }>() },
            FI_CQ_FORMAT_TAGGED => &const { calls::<{ size_of::<fi_cq_tagged_entry>() }>() },
            _ => return Err(Errno(FI_EINVAL)),
        };
        let mut state = domain.core.lock();
        state.queues.push(Entries::default());
        let queue = Queue {
            head: fid_cq { fid: fid { fclass: FI_CLASS_CQ, context, ops: &BASE }, ops },
            core: domain.core.clone(),
            number: state.queues.len() - 1,
            failures_have_source: domain.api >= version(1, 20),
        };
        hand_over(queue, out)
    })
}

impl Queue {
    /// Whether the program may sleep on the queue's descriptor.
    pub fn arm(&self) -> bool {
        let mut state = self.core.lock();
        let idle = state.engine.arm();
        state.collect();
        idle && state.queues[self.number].entries.is_empty() && !state.one_sided.is_busy()
    }

    /// Takes the successes at the head of the queue.
    ///
    /// # Safety
    /// `into` and, unless it is null, `sources` have room for `room` values.
    #[inline(always)]
    unsafe fn take<const BYTES: usize>(
        &self,
        state: &mut State,
        into: *mut [u8; BYTES],
        room: usize,
        sources: *mut u64,
    ) -> Result<usize> {
        state.collect();
        let (entries, mut taken) = (&mut state.queues[self.number].entries, 0);
        while let Some(entry) = entries.front() {
            if entry.flags & FAILED != 0 {
                return require(taken > 0, FI_EAVAIL).map(|()| taken);
            } else if taken == room {
                return Ok(taken);
            }
            // SAFETY: the caller's promise, and an entry starts with `BYTES` without padding.
            unsafe {
                into.add(taken).write(ptr::from_ref(entry).cast::<[u8; BYTES]>().read());
                if !sources.is_null() {
                    sources.add(taken).write(state.addresses.source(entry.source));
                }
            }
            entries.pop_front();
            taken += 1;
        }
        require(taken > 0, FI_EAGAIN).map(|()| taken)
    }

    /// # Safety
    /// As for [`Queue::take`].
    #[inline(always)]
    unsafe fn poll<const BYTES: usize>(
        &self,
        into: *mut [u8; BYTES],
        room: usize,
        sources: *mut u64,
    ) -> isize {
        count(|| {
            let mut taken = Ok(0);
            // A failure counts as an idle poll: a blocking probe is a loop of them, and must yield.
            self.core.poll(|state| {
                // SAFETY: the caller's promise.
                taken = unsafe { self.take(state, into, room, sources) };
                taken.ok()
            });
            taken
        })
    }
}

unsafe extern "C" fn read<const BYTES: usize>(
    queue: &Queue,
    into: *mut [u8; BYTES],
    room: usize,
) -> isize {
    // SAFETY: the array has that room.
    unsafe { queue.poll(into, room, null_mut()) }
}

unsafe extern "C" fn read_from<const BYTES: usize>(
    queue: &Queue,
    into: *mut [u8; BYTES],
    room: usize,
    sources: *mut u64,
) -> isize {
    // SAFETY: the arrays have that room.
    unsafe { queue.poll(into, room, sources) }
}

unsafe extern "C" fn wait<const BYTES: usize>(
    queue: &Queue,
    into: *mut [u8; BYTES],
    room: usize,
    condition: Unused,
    milliseconds: c_int,
) -> isize {
    // SAFETY: the array has that room.
    unsafe { wait_from(queue, into, room, null_mut(), condition, milliseconds) }
}

unsafe extern "C" fn wait_from<const BYTES: usize>(
    queue: &Queue,
    into: *mut [u8; BYTES],
    room: usize,
    sources: *mut u64,
    _condition: Unused,
    milliseconds: c_int,
) -> isize {
    count(|| {
        // SAFETY: the arrays have that room.
        let look = |state: &mut State| match unsafe { queue.take(state, into, room, sources) } {
            Err(Errno(FI_EAGAIN)) if !mem::take(&mut state.queues[queue.number].signalled) => None,
            taken => Some(taken),
        };
        domain::wait(&queue.core, milliseconds, look).unwrap_or(Err(Errno(FI_EAGAIN)))
    })
}

extern "C" fn signal(queue: &Queue) -> c_int {
    status(|| {
        queue.core.lock().queues[queue.number].signalled = true;
        Ok(())
    })
}

unsafe extern "C" fn read_failure(queue: &Queue, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    count(|| {
        let state = &mut *queue.core.lock();
        let Entries { entries, failures, explanation, .. } = &mut state.queues[queue.number];
        let entry = entries.pop_front_if(|it| it.flags & FAILED != 0).ok_or(Errno(FI_EAGAIN))?;
        let Failure { error, overflow, cause } = failures.pop_front().ok_or(Errno(FI_EOTHER))?;
        // SAFETY: `out` is an entry of the program's version, with room for as much data as it says.
        unsafe {
            let (mut err_data, mut room) = ((*out).err_data, (*out).err_data_size);
            if room == 0 {
                explanation.resize(MAX_EXPLANATION, 0);
                (err_data, room) = (explanation.as_mut_ptr(), MAX_EXPLANATION);
            }
            let err_data_size = cause.map_or(0, |cause| {
                let mut length = room;
                copy_text(cause.to_string().as_bytes(), err_data, &mut length);
                length.min(room)
            });
            out.write(fi_cq_err_entry {
                op_context: entry.context,
                flags: entry.flags & !FAILED,
                len: entry.length,
                buf: entry.buffer,
                data: entry.data,
                tag: entry.tag,
                olen: overflow,
                err: error.0.into(),
                // Tells `explain` that the data is text.
                prov_errno: if err_data_size == 0 { 0 } else { error.0.into() },
                err_data,
                err_data_size,
            });
            if queue.failures_have_source {
                out.add(1).cast::<u64>().write(state.addresses.source(entry.source));
            }
        }
        Ok(1)
    })
}

unsafe extern "C" fn explain(
    _: Unused,
    error: c_int,
    data: *const c_char,
    into: *mut u8,
    mut room: usize,
) -> *const c_char {
    let text = if error == 0 || data.is_null() { c"no further detail".as_ptr() } else { data };
    if into.is_null() || room == 0 {
        return text;
    }
    // SAFETY: the data is what `read_failure` gave, and the buffer has that room.
    shield((), || unsafe { copy_text(CStr::from_ptr(text).to_bytes(), into, &mut room) });
    into.cast()
}

unsafe extern "C" fn control(queue: &Queue, command: c_int, argument: *mut c_int) -> c_int {
    status(|| {
        require(command == FI_GETWAIT, FI_ENOSYS)?;
        // SAFETY: this command's argument is room for a descriptor.
        unsafe { argument.write(queue.core.descriptor().as_raw_fd()) };
        Ok(())
    })
}
