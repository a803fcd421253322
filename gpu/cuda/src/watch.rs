//! Whether the program has loaded CUDA, at the price of two loads.
//!
//! A program may load the driver at any time and send from a GPU at once, so the answer must be
//! exact. The dynamic linker appends each new library to a list. We hold the last one open and
//! watch its link to the next: while that is null, nothing has been loaded.

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use halyard_hal::{MemoryKind, Span};

/// The start of the linker's `struct link_map`.
#[repr(C)]
struct Library {
    load_address: usize,
    name: *const c_char,
    dynamic_section: *const c_void,
    next: AtomicPtr<Library>,
}

/// Stands for the link before the first look, and for good once CUDA is there.
static NEVER_NULL: AtomicPtr<Library> = AtomicPtr::new(std::ptr::dangling_mut());
static LINK: AtomicPtr<AtomicPtr<Library>> = AtomicPtr::new((&raw const NEVER_NULL).cast_mut());
static LOADED: AtomicBool = AtomicBool::new(false);

/// False only if the program has not loaded CUDA. [`program_has_cuda`] settles the matter.
#[inline(always)]
pub fn program_may_have_cuda() -> bool {
    // SAFETY: the link is a static, or part of a library that is never closed.
    !unsafe { &*LINK.load(Acquire) }.load(Relaxed).is_null()
}

/// False only if the span is surely in host memory. [`inspect`](crate::inspect) settles the matter.
#[inline(always)]
pub fn may_be_on_gpu(span: Span) -> bool {
    match span.kind() {
        MemoryKind::Host => false,
        MemoryKind::Unstated => program_may_have_cuda(),
        _ => true,
    }
}

/// Whether the driver's library is in this process. Asking does not load it.
#[inline]
pub fn program_has_cuda() -> bool {
    program_may_have_cuda() && (LOADED.load(Relaxed) || look())
}

#[cold]
fn look() -> bool {
    // The link is taken first, so that a library that comes during the search is seen next time.
    let link = hold_last_library();
    let loaded = !hold(c"libcuda.so.1".as_ptr()).is_null();
    if loaded {
        LOADED.store(true, Relaxed);
    }
    let never_null = (&raw const NEVER_NULL).cast_mut();
    LINK.store(link.filter(|_| !loaded).unwrap_or(never_null), Release);
    loaded
}

/// Keeps a library loaded, if it is.
fn hold(name: *const c_char) -> *mut c_void {
    // SAFETY: with `RTLD_NOLOAD` no code of the library's runs.
    unsafe { libc::dlopen(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
}

fn hold_last_library() -> Option<*mut AtomicPtr<Library>> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, last: *mut c_void) -> i32 {
        // SAFETY: the linker lends a name, and `last` is the string below.
        unsafe { std::ffi::CStr::from_ptr((*info).dlpi_name).clone_into(&mut *last.cast()) };
        0
    }
    let mut last = std::ffi::CString::default();
    let mut library: *mut Library = null_mut();
    // SAFETY: each call writes only the value that it is given, and the library is held.
    unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut last).cast());
        let handle = hold(last.as_ptr());
        let place = (&raw mut library).cast();
        (!handle.is_null() && libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, place) == 0)
            .then(|| &raw mut (*library).next)
    }
}
