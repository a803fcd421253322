//! A rank's side of PMIx, through the library that is loaded when a PMIx launcher started it.
//!
//! The layouts and numbers are those of `pmix_common.h`, unchanged since PMIx 2.

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::ManuallyDrop;
use std::{env, fs, ptr, slice};

use halyard_hal::{Error, ErrorKind, Result};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::job::Launcher;

const LIBRARY: &str = "libpmix.so.2";
const ALL_RANKS: u32 = u32::MAX - 1;
const GLOBAL_SCOPE: u8 = 3;
const BOOL: u16 = 1;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;

#[derive(Clone, Copy)]
#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Bytes {
    start: *const u8,
    length: usize,
}

#[repr(C)]
union Data {
    flag: bool,
    number: u32,
    bytes: Bytes,
    widest: [u64; 3],
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

/// Declares the table of functions, and how to fill it.
macro_rules! functions {
    ($($field:ident = $symbol:literal ($($argument:ty),*) -> $result:ty;)*) => {
        struct Functions {
            $($field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Functions {
            fn find(library: &Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of `pmix.h`.
                unsafe { Ok(Self { $($field: *library.get($symbol)?,)* }) }
            }
        }
    };
}

functions! {
    init = b"PMIx_Init" (*mut Process, *mut Info, usize) -> c_int;
    finalize = b"PMIx_Finalize" (*const Info, usize) -> c_int;
    abort = b"PMIx_Abort" (c_int, *const c_char, *mut Process, usize) -> c_int;
    put = b"PMIx_Put" (u8, *const c_char, *mut Value) -> c_int;
    commit = b"PMIx_Commit" () -> c_int;
    fence = b"PMIx_Fence" (*const Process, usize, *const Info, usize) -> c_int;
    get = b"PMIx_Get" (*const Process, *const c_char, *const Info, usize, *mut *mut Value) -> c_int;
    error_string = b"PMIx_Error_string" (c_int) -> *const c_char;
}

impl Functions {
    /// Loads the system's library, or else the launcher's own, which may lie outside the search
    /// path. It stays loaded, since it starts a thread.
    fn load() -> Result<Self> {
        // SAFETY: PMIx's initialisers have no preconditions. Its plugins need its symbols.
        let open = |path: &str| unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) };
        open(LIBRARY)
            .or_else(|error| launchers_library().map_or(Err(error), |path| open(&path)))
            .and_then(|library| Self::find(&ManuallyDrop::new(library)))
            .map_err(|cause| {
                let message = format!(
                    "the launcher speaks PMIx, but its library will not load: {cause}; add the \
                     folder of {LIBRARY} to LD_LIBRARY_PATH"
                );
                Error::new(ErrorKind::Unsupported, message)
            })
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let cause = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(Error::new(ErrorKind::Unreachable, format!("{call} failed: {cause} ({status})")))
    }
}

fn launchers_library() -> Option<String> {
    let maps = fs::read_to_string(format!("/proc/{}/maps", nix::unistd::getppid())).ok()?;
    let line = maps.lines().find(|line| line.contains(LIBRARY))?;
    Some(line[line.find('/')?..].to_owned())
}

/// Whether a PMIx launcher started this process.
pub(crate) fn is_offered() -> bool {
    env::var_os("PMIX_RANK").is_some() && env::var_os("PMIX_NAMESPACE").is_some()
}

/// A connection to the launcher.
pub(crate) struct Client {
    functions: Functions,
    me: Process,
}

impl Client {
    /// Greets the launcher, and returns the rank and the job's size too.
    pub(crate) fn connect() -> Result<(Self, usize, usize)> {
        let functions = Functions::load()?;
        let mut me = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: `me` is writable, and no options are passed.
        functions.check("PMIx_Init", unsafe { (functions.init)(&mut me, ptr::null_mut(), 0) })?;
        let client = Self { functions, me };
        // SAFETY: the kind asked for selects this member.
        let size = unsafe { client.fetch(ALL_RANKS, "pmix.job.size", UINT32)?.number };
        Ok((client, me.rank as usize, size as usize))
    }

    /// A value of `kind`. The caller frees what it points to.
    fn fetch(&self, rank: u32, key: &str, kind: u16) -> Result<Data> {
        let (owner, mut found) = (Process { rank, ..self.me }, ptr::null_mut());
        // SAFETY: the arguments outlive the call.
        let status = unsafe {
            (self.functions.get)(&owner, c_key(key).as_ptr(), ptr::null(), 0, &mut found)
        };
        self.functions.check(&format!("PMIx_Get of {key}"), status)?;
        // SAFETY: after success, `found` is a value from `malloc` that is ours.
        let value = unsafe {
            let value = found.read();
            libc::free(found.cast());
            value
        };
        if value.kind != kind {
            let message = format!("PMIx holds {key} as type {}, not {kind}", value.kind);
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        Ok(value.data)
    }
}

fn c_key(key: &str) -> CString {
    CString::new(key).expect("keys are made in this crate, of printable characters")
}

impl Launcher for Client {
    fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        // Some versions drop an empty object, so each gets a byte more.
        let padded = [value, &[0]].concat();
        let bytes = Bytes { start: padded.as_ptr(), length: padded.len() };
        let mut value = Value { kind: BYTE_OBJECT, data: Data { bytes } };
        // SAFETY: PMIx copies the key and the bytes before it returns.
        let status = unsafe { (self.functions.put)(GLOBAL_SCOPE, c_key(key).as_ptr(), &mut value) };
        self.functions.check("PMIx_Put", status)?;
        // SAFETY: the library is initialised.
        self.functions.check("PMIx_Commit", unsafe { (self.functions.commit)() })
    }

    fn fence(&self) -> Result<()> {
        const COLLECT: &[u8] = b"pmix.collect";
        let value = Value { kind: BOOL, data: Data { flag: true } };
        let mut collect = Info { key: [0; 512], flags: 0, value };
        collect.key[..COLLECT.len()].copy_from_slice(COLLECT);
        let everyone = Process { rank: ALL_RANKS, ..self.me };
        // SAFETY: each pointer is to one element that outlives the call.
        let status = unsafe { (self.functions.fence)(&everyone, 1, &collect, 1) };
        self.functions.check("PMIx_Fence", status)
    }

    fn get(&self, rank: usize, key: &str) -> Result<Vec<u8>> {
        let data = self.fetch(rank as u32, key, BYTE_OBJECT)?;
        // SAFETY: a byte object owns `length` bytes from `malloc`, and `put` makes none empty.
        unsafe {
            let value = slice::from_raw_parts(data.bytes.start, data.bytes.length - 1).to_vec();
            libc::free(data.bytes.start.cast_mut().cast());
            Ok(value)
        }
    }

    fn abort(&self, code: i32) {
        // SAFETY: no list of processes means all of the job's.
        unsafe {
            (self.functions.abort)(code, c"a rank ended the job".as_ptr(), ptr::null_mut(), 0)
        };
    }

    fn leave(&self) {
        // SAFETY: this pairs with the one `PMIx_Init`.
        unsafe { (self.functions.finalize)(ptr::null(), 0) };
    }
}
