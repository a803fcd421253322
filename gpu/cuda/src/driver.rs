//! Loading the driver, and calling it.
//!
//! cudarc panics if the library or a symbol is missing, so every call goes through [`cu!`], which
//! looks first.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use halyard_hal::{Error, ErrorKind, Result};

use crate::sys::{self, CUresult};

/// CUDA 12.0, the first with context ids.
const OLDEST: i32 = 12000;

/// What no transfer can do without. A lack of any other symbol only closes one path.
const ESSENTIAL: [&str; 14] = [
    "cuCtxGetCurrent",
    "cuCtxGetId",
    "cuCtxPopCurrent_v2",
    "cuCtxPushCurrent_v2",
    "cuDeviceGetUuid_v2",
    "cuDevicePrimaryCtxRetain",
    "cuEventCreate",
    "cuMemHostGetDevicePointer_v2",
    "cuMemHostRegister_v2",
    "cuMemcpyAsync",
    "cuPointerGetAttributes",
    "cuStreamCreateWithPriority",
    "cuStreamQuery",
    "cuStreamSynchronize",
];

/// Calls a function of [`sys`](crate::sys), and gives a `Result<()>` that names it on failure.
///
/// The call is as `unsafe` as the function. `raw` gives a `Result` of the driver's own code.
#[macro_export]
macro_rules! cu {
    (raw $name:ident($($argument:expr),* $(,)?)) => {{
        static FOUND: ::std::sync::OnceLock<$crate::Result<()>> = ::std::sync::OnceLock::new();
        match FOUND.get_or_init(|| $crate::resolve(stringify!($name))) {
            Ok(()) => Ok($crate::sys::$name($($argument),*)),
            Err(error) => Err($crate::Error::clone(error)),
        }
    }};
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::cu!(raw $name($($argument),*)).and_then(|code| $crate::check(stringify!($name), code))
    };
}

/// The driver, loaded and initialised. That makes no context.
#[derive(Debug)]
pub struct Driver {
    version: i32,
}

impl Driver {
    /// The driver, or why CUDA is off and how to mend that.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let mut version = 0;
        // SAFETY: it writes one integer.
        unsafe { cu!(cuDriverGetVersion(&mut version)) }?;
        let driver = Self { version };
        if version < OLDEST {
            let (major, minor) = driver.version();
            return Err(unsupported(format_args!(
                "the NVIDIA driver is for CUDA {major}.{minor}; install one for 12.0 or later"
            )));
        }
        ESSENTIAL.into_iter().try_for_each(resolve)?;
        // SAFETY: it takes no pointer.
        unsafe { cu!(cuInit(0)) }
            .map_err(|why| unsupported(format_args!("{why}; see that nvidia-smi lists a GPU")))?;
        Ok(driver)
    }

    /// The newest CUDA that it supports, as major and minor.
    pub fn version(&self) -> (i32, i32) {
        (self.version / 1000, self.version % 1000 / 10)
    }
}

pub(crate) fn unsupported(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, why)
}

/// Fails unless the driver's library loads and has `symbol`.
#[cold]
pub fn resolve(symbol: &str) -> Result<()> {
    static PRESENT: OnceLock<bool> = OnceLock::new();
    // SAFETY: loading the driver runs its constructors, as any CUDA program does.
    if !*PRESENT.get_or_init(|| unsafe { sys::is_culib_present() }) {
        return Err(unsupported(
            "cannot load libcuda.so.1; install the NVIDIA driver, or add it to LD_LIBRARY_PATH",
        ));
    }
    // SAFETY: the library is present, and the symbol is not used.
    unsafe { sys::culib().get::<*const ()>(symbol.as_bytes()) }.map(drop).map_err(|_| {
        unsupported(format_args!("libcuda has no {symbol}; install a newer NVIDIA driver"))
    })
}

/// Turns the code that `function` returned into a result.
#[inline]
pub fn check(function: &str, code: CUresult) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(function, code)) }
}

#[cold]
fn failure(function: &str, code: CUresult) -> Error {
    let kind = match code {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::Limit,
        CUresult::CUDA_ERROR_INVALID_VALUE => ErrorKind::Invalid,
        CUresult::CUDA_ERROR_NOT_SUPPORTED => ErrorKind::Unsupported,
        _ => ErrorKind::System,
    };
    let mut name: *const c_char = std::ptr::null();
    // SAFETY: it writes a pointer to a static string, or null for a code that it does not know.
    let name = unsafe {
        _ = cu!(raw cuGetErrorName(code, &mut name));
        if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
    };
    Error::new(kind, format_args!("{function} gave {} ({})", name.to_string_lossy(), code as u32))
}
