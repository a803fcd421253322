//! Libraries loaded at run time, and the objects and errors that libibverbs hands out.
//!
//! Calling a function that `rdma-sys` declares would make its library a load-time dependency. So
//! exported functions come from a table, and only types and inline wrappers come from the crate.

use std::ffi::{c_int, c_uint, c_void};
use std::fmt::Display;
use std::ptr::NonNull;
use std::{io, process};

use halyard_config::format_size;
use halyard_hal::{Error, ErrorKind, Result};
use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use rdma_sys::*;

use crate::gid::GidEntry;

/// A shared library that is never unloaded.
pub struct Library(std::mem::ManuallyDrop<unix::Library>);

impl Library {
    /// Loads the library `name`. Its absence is [`ErrorKind::Unsupported`].
    pub fn open(name: &str) -> Result<Self> {
        // SAFETY: the system's RDMA libraries are trusted as the program is.
        match unsafe { unix::Library::open(Some(name), RTLD_NOW | RTLD_LOCAL) } {
            Ok(library) => Ok(Self(std::mem::ManuallyDrop::new(library))),
            Err(cause) => Err(unsupported(format_args!("{cause}; install rdma-core"))),
        }
    }

    /// The function `name`.
    ///
    /// # Safety
    /// `F` is its type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller's promise.
        let found = unsafe { self.0.get::<F>(name.as_bytes()) };
        found.map(|it| *it).map_err(|cause| unsupported(format_args!("{cause}; update rdma-core")))
    }
}

/// The error for what this machine lacks.
pub fn unsupported(why: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, why)
}

/// Declares a table of a library's functions, whose `get` loads it once.
///
/// Those under `declared` are checked against `rdma-sys`. Those under `optional` may be missing.
#[macro_export]
macro_rules! function_table {
    (
        $(#[$attribute:meta])* $visibility:vis struct $table:ident from $file:literal;
        $(declared { $($known:ident($($known_in:ty),*) $(-> $known_out:ty)?;)* })?
        $(undeclared { $($other:ident($($other_in:ty),*) $(-> $other_out:ty)?;)* })?
        $(optional { $($new:ident($($new_in:ty),*) $(-> $new_out:ty)?;)* })?
    ) => {
        $(#[$attribute])*
        $visibility struct $table {
            $($(pub $known: unsafe extern "C" fn($($known_in),*) $(-> $known_out)?,)*)?
            $($(pub $other: unsafe extern "C" fn($($other_in),*) $(-> $other_out)?,)*)?
            $($(pub $new: Option<unsafe extern "C" fn($($new_in),*) $(-> $new_out)?>,)*)?
        }

        $($(const _: unsafe extern "C" fn($($known_in),*) $(-> $known_out)? = $crate::sys::$known;)*)?

        impl $table {
            /// The table, or why the library cannot be used.
            pub fn get() -> ::halyard_hal::Result<&'static Self> {
                static TABLE: ::std::sync::OnceLock<::halyard_hal::Result<$table>> =
                    ::std::sync::OnceLock::new();
                let load = || {
                    let library = $crate::Library::open($file)?;
                    // SAFETY: each field has the type that the library's header gives its function.
                    unsafe {
                        Ok(Self {
                            $($($known: library.function(stringify!($known))?,)*)?
                            $($($other: library.function(stringify!($other))?,)*)?
                            $($($new: library.function(stringify!($new)).ok(),)*)?
                        })
                    }
                };
                TABLE.get_or_init(load).as_ref().map_err(Clone::clone)
            }
        }
    };
}

function_table! {
    /// What this crate calls in libibverbs.
    pub(crate) struct Verbs from "libibverbs.so.1";
    declared {
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
    }
    undeclared {
        ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        _ibv_query_gid_table(*mut ibv_context, *mut GidEntry, usize, u32, usize) -> isize;
    }
    optional {
        ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        ibv_fork_init() -> c_int;
        ibv_is_fork_initialized() -> c_int;
    }
}

/// An object of an RDMA library, destroyed on drop. Whatever it was made from must outlive it.
pub struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    /// A forked child shares the kernel's object, and must not end it.
    process: u32,
}

// SAFETY: libibverbs lets any thread use its objects, and locks them itself.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a call has just returned. If that is null, says why it could not do `action`.
    ///
    /// # Safety
    /// `object` is null or new, and `destroy` is the function that ends it.
    pub unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        action: impl Display,
    ) -> Result<Self> {
        let refusal = || refused(action, io::Error::last_os_error());
        Ok(Self {
            object: NonNull::new(object).ok_or_else(refusal)?,
            destroy,
            process: process::id(),
        })
    }

    /// The object.
    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.process == process::id() {
            // SAFETY: the promise made to `new`.
            unsafe { (self.destroy)(self.as_ptr()) };
        }
    }
}

/// The result of a call that returns 0, or else an error number, or -1 with `errno` set.
pub fn check(status: c_int, action: impl Display) -> Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(refused(action, io::Error::last_os_error())),
        _ => Err(refused(action, io::Error::from_raw_os_error(status.abs()))),
    }
}

/// The error for a refused `action`. Where the limit on locked memory may be the cause, it is an
/// [`ErrorKind::Limit`] that names it.
pub fn refused(action: impl Display, cause: io::Error) -> Error {
    let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(RLIM_INFINITY, |(soft, _)| soft);
    match cause.raw_os_error() {
        Some(libc::ENOMEM | libc::EPERM) if limit != RLIM_INFINITY => {
            let (limit, pinned) = (format_size(limit as usize), format_size(pinned_bytes()));
            let why = format_args!(
                "cannot {action}: the memlock limit is {limit}, of which {pinned} is in use; \
                 raise it (ulimit -l unlimited)"
            );
            Error::new(ErrorKind::Limit, why)
        }
        _ => Error::system(action, cause),
    }
}

fn pinned_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = status.lines().find_map(|line| line.strip_prefix("VmPin:")?.strip_suffix("kB"));
    field.and_then(|kilobytes| kilobytes.trim().parse().ok()).unwrap_or(0) * 1024
}
