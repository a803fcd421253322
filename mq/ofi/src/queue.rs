//! Completion queues. The entries stay with their endpoints until they are read.

use std::ffi::{CStr, c_char, c_int};
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use halyard::Error;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::abi::*;
use crate::boundary::*;
use crate::domain::Domain;
use crate::entries::{Array, Failure, Taken};
use crate::members::{Member, Members};

/// The most bytes of `err_data`, which is the cause of a failure as a C string.
pub const MAX_EXPLANATION: usize = 256;

#[repr(C)]
pub struct Queue {
    head: fid_cq,
    pub members: Members,
    /// `None` unless the program may ask for one.
    descriptor: Option<Waitable>,
    signalled: AtomicBool,
    /// What the last failure's `err_data` may point to.
    explanation: Mutex<[u8; MAX_EXPLANATION]>,
    /// Whether the program's `fi_cq_err_entry` ends in `src_addr`.
    failures_have_source: bool,
}

struct Waitable {
    /// Watches the bell and the members' descriptors.
    epoll: Epoll,
    /// Rung for what the program's other threads bring about.
    bell: Arc<EventFd>,
}

impl Waitable {
    fn new() -> nix::Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&bell, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        Ok(Self { epoll, bell: Arc::new(bell) })
    }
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
    type Full = fi_cq_tagged_entry;
    const BASE: fi_ops = fi_ops { control: control as _, ..closable::<Queue>() };
    status(|| {
        allow(attributes.flags, FI_AFFINITY)?;
        let descriptor = match attributes.wait_obj {
            FI_WAIT_NONE | FI_WAIT_YIELD => None,
            FI_WAIT_UNSPEC | FI_WAIT_FD => Some(Waitable::new().map_err(no_descriptor)?),
            _ => return Err(Errno(FI_ENOSYS)),
        };
        if attributes.format == FI_CQ_FORMAT_UNSPEC {
            attributes.format = FI_CQ_FORMAT_CONTEXT;
        }
        let ops = match attributes.format {
            FI_CQ_FORMAT_CONTEXT => &const { calls::<{ offset_of!(Full, flags) }>() },
            FI_CQ_FORMAT_MSG => &const { calls::<{ offset_of!(Full, buf) }>() },
            FI_CQ_FORMAT_DATA => &const { calls::<{ offset_of!(Full, tag) }>() },
            FI_CQ_FORMAT_TAGGED => &const { calls::<{ size_of::<Full>() }>() },
            _ => return Err(Errno(FI_EINVAL)),
        };
        let queue = Queue {
            head: fid_cq { fid: fid { fclass: FI_CLASS_CQ, context, ops: &BASE }, ops },
            members: Members::default(),
            descriptor,
            signalled: AtomicBool::new(false),
            explanation: Mutex::new([0; MAX_EXPLANATION]),
            failures_have_source: domain.api >= version(1, 20),
        };
        hand_over(queue, out)
    })
}

fn no_descriptor(cause: nix::Error) -> Error {
    Error::system("make a completion queue's descriptor", cause)
}

impl Queue {
    pub fn join(&self, member: Member) -> Result {
        if let Some(Waitable { epoll, .. }) = &self.descriptor {
            let readable = EpollEvent::new(EpollFlags::EPOLLIN, 0);
            epoll.add(member.core.descriptor(), readable).map_err(no_descriptor)?;
        }
        self.members.join(member);
        Ok(())
    }

    /// Whether the program may sleep on the queue's descriptor.
    pub fn arm(&self) -> bool {
        let bell = self.descriptor.as_ref().map(|descriptor| &descriptor.bell);
        // It may have rung for a signal, which leaves no other trace to find.
        if bell.is_some_and(|bell| bell.read().is_ok()) {
            return false;
        }
        let busy = |Member { core, queue }: &Member| {
            let mut state = core.lock();
            let idle = state.engine.arm();
            state.collect();
            if !idle || !state.queues[*queue].is_empty() || state.one_sided.is_busy() {
                return Some(());
            }
            bell.inspect(|bell| state.hang_bell(bell));
            None
        };
        self.members.find(busy).is_none()
    }

    #[inline(always)]
    fn poll<const BYTES: usize>(&self, array: &Array<BYTES>) -> Taken {
        match self.members.sole() {
            Some(member) => poll_one(member, array),
            None => self.poll_each(array),
        }
    }

    #[inline(never)]
    fn poll_each<const BYTES: usize>(&self, array: &Array<BYTES>) -> Taken {
        self.members.find(|member| poll_one(member, array).news()).unwrap_or(Taken::NOTHING)
    }
}

#[inline(always)]
fn poll_one<const BYTES: usize>(member: &Member, array: &Array<BYTES>) -> Taken {
    let mut taken = Taken::NOTHING;
    // A failure counts as an idle poll: a blocking probe is a loop of them, and must yield.
    member.core.poll(
        #[inline(always)]
        |state| {
            taken = array.fill(state, member.queue);
            taken.succeeded().then_some(())
        },
    );
    taken
}

unsafe extern "C" fn read<const BYTES: usize>(queue: &Queue, into: *mut u8, room: usize) -> Taken {
    // SAFETY: the array has that room.
    shield(Taken::BROKEN, || queue.poll(&unsafe { Array::<BYTES>::new(into, room, null_mut()) }))
}

unsafe extern "C" fn read_from<const BYTES: usize>(
    queue: &Queue,
    into: *mut u8,
    room: usize,
    sources: *mut u64,
) -> Taken {
    // SAFETY: the arrays have that room.
    shield(Taken::BROKEN, || queue.poll_each(&unsafe { Array::<BYTES>::new(into, room, sources) }))
}

unsafe extern "C" fn wait<const BYTES: usize>(
    queue: &Queue,
    into: *mut u8,
    room: usize,
    condition: Unused,
    milliseconds: c_int,
) -> Taken {
    // SAFETY: the array has that room.
    unsafe { wait_from::<BYTES>(queue, into, room, null_mut(), condition, milliseconds) }
}

unsafe extern "C" fn wait_from<const BYTES: usize>(
    queue: &Queue,
    into: *mut u8,
    room: usize,
    sources: *mut u64,
    _condition: Unused,
    milliseconds: c_int,
) -> Taken {
    shield(Taken::BROKEN, || {
        // SAFETY: the arrays have that room.
        let array = unsafe { Array::<BYTES>::new(into, room, sources) };
        let (signalled, nothing) = (&queue.signalled, Taken::NOTHING);
        let attempt = || {
            queue
                .poll_each(&array)
                .news()
                .or_else(|| signalled.swap(false, Relaxed).then_some(nothing))
        };
        let taken = queue.members.wait(milliseconds, attempt, |state, index| {
            !state.queues[index].is_empty() || signalled.load(Relaxed)
        });
        taken.unwrap_or(nothing)
    })
}

extern "C" fn signal(queue: &Queue) -> c_int {
    status(|| {
        queue.signalled.store(true, Relaxed);
        queue.members.rouse();
        _ = queue.descriptor.as_ref().map(|descriptor| descriptor.bell.write(1));
        Ok(())
    })
}

unsafe extern "C" fn read_failure(queue: &Queue, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    count(|| {
        let found = queue.members.find(|member| {
            let mut state = member.core.lock();
            let (entry, failure) = state.queues[member.queue].pop_failure()?;
            Some((entry, failure, state.addresses.source(entry.source)))
        });
        let (entry, Failure { error, overflow, cause }, source) = found.ok_or(Errno(FI_EAGAIN))?;
        // SAFETY: `out` is an entry of the program's version, with room for as much data as it says.
        unsafe {
            let (mut err_data, room) = ((*out).err_data, (*out).err_data_size);
            let err_data_size = cause.map_or(0, |cause| {
                let mut own = locked(&queue.explanation);
                let (into, room) =
                    if room == 0 { (own.as_mut_ptr(), own.len()) } else { (err_data, room) };
                err_data = into;
                copy_text(cause.to_string().as_bytes(), into, room).min(room)
            });
            out.write(fi_cq_err_entry {
                op_context: entry.context,
                flags: entry.public_flags(),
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
                out.add(1).cast::<u64>().write(source);
            }
        }
        Ok(1)
    })
}

pub unsafe extern "C" fn explain(
    _: Unused,
    error: c_int,
    data: *const c_char,
    into: *mut u8,
    room: usize,
) -> *const c_char {
    let text = if error == 0 || data.is_null() { c"no further detail".as_ptr() } else { data };
    if into.is_null() || room == 0 {
        return text;
    }
    // SAFETY: the data is what `read_failure` gave, and the buffer has that room.
    shield(0, || unsafe { copy_text(CStr::from_ptr(text).to_bytes(), into, room) });
    into.cast()
}

unsafe extern "C" fn control(queue: &Queue, command: c_int, argument: *mut c_int) -> c_int {
    status(|| {
        let descriptor = queue.descriptor.as_ref().ok_or(Errno(FI_ENODATA));
        let answer = match command {
            FI_GETWAIT => descriptor?.epoll.0.as_raw_fd(),
            FI_GETWAITOBJ => descriptor.map_or(FI_WAIT_NONE, |_| FI_WAIT_FD),
            _ => return Err(Errno(FI_ENOSYS)),
        };
        // SAFETY: the argument of these commands is room for an `int`.
        unsafe { argument.write(answer) };
        Ok(())
    })
}
