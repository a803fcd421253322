//! Return codes, and the handlers that a program's errors pass through.
//!
//! Invariant: no lock is held when a failure is raised, since its handler may call the library.

use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, process, ptr};

use halyard::{Error, ErrorKind};

use crate::endpoint::Endpoint;

/// `psm2_error_t`. A handler may return any number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Code(c_int);

macro_rules! codes {
    ($($number:literal $($name:ident)? $text:literal,)+) => {
        impl Code {
            $($(pub const $name: Self = Self($number);)?)+

            fn text(self) -> &'static CStr {
                match self.0 {
                    $($number => $text,)+
                    _ => c"not a PSM2 error code",
                }
            }
        }
    };
}

codes! {
    0 OK c"success",
    1 NO_PROGRESS c"polling found nothing to do",
    3 PARAMETER c"an argument is not valid",
    4 c"out of memory",
    5 NOT_STARTED c"psm2_init has not been called",
    6 BAD_VERSION c"the program wants a version of PSM2 that this library lacks",
    7 c"the processor affinity cannot be set",
    8 INTERNAL c"an internal error",
    9 c"shared memory cannot be set up",
    10 READ_ONLY c"the option cannot be changed",
    11 TIMEOUT c"the timeout passed",
    12 c"too many endpoints are open",
    13 FINALIZED c"psm2_finalize has been called",
    20 CLOSED c"the endpoint is not open",
    21 c"there is no device",
    22 c"there is no such unit",
    23 DEVICE_FAILURE c"the endpoint cannot be opened",
    24 CLOSE_TIMEOUT c"messages were still unsent when the endpoint closed",
    25 c"no port is free",
    26 c"there is no network",
    27 c"the job's UUID is not valid",
    28 NO_RESOURCES c"the endpoint has reached a limit",
    40 UNKNOWN_PEER c"the peer is not connected",
    41 UNREACHABLE c"the peer cannot be reached",
    43 c"the peer is on another kind of machine",
    44 c"the peer has another MTU",
    45 WRONG_JOB c"the peer has another job's UUID",
    46 c"the peer has another version of the library",
    47 GARBLED c"the peer sent bytes that make no sense",
    48 c"the peer is connected already",
    49 PEER_LOST c"the peer has closed or died, or the network to it has failed",
    50 c"the peer has another partition key",
    51 c"no path to the peer was found",
    60 INCOMPLETE c"the request is not complete",
    61 TRUNCATED c"the message was longer than the buffer",
    70 c"the reply to an active message is not valid",
    71 BAD_QUERY c"there is no such query",
}

/// An error on its way to a handler. Its address is the handler's token.
pub struct Failure {
    pub code: Code,
    text: CString,
}

pub type Result<T = Code> = std::result::Result<T, Box<Failure>>;

#[cold]
pub fn failure(code: Code, text: impl Display) -> Box<Failure> {
    Box::new(Failure { code, text: CString::new(text.to_string()).unwrap_or_default() })
}

/// The failure for a bad argument.
#[cold]
pub fn bad(text: impl Display) -> Box<Failure> {
    failure(Code::PARAMETER, text)
}

impl From<&Error> for Code {
    fn from(error: &Error) -> Self {
        match error.kind() {
            ErrorKind::Setting | ErrorKind::Invalid => Self::PARAMETER,
            ErrorKind::Limit => Self::NO_RESOURCES,
            ErrorKind::Unreachable => Self::UNREACHABLE,
            ErrorKind::Access => Self::WRONG_JOB,
            ErrorKind::PeerLost => Self::PEER_LOST,
            ErrorKind::Protocol => Self::GARBLED,
            ErrorKind::TimedOut => Self::TIMEOUT,
            _ => Self::DEVICE_FAILURE,
        }
    }
}

impl From<Error> for Box<Failure> {
    #[cold]
    fn from(error: Error) -> Self {
        failure(Code::from(&error), error)
    }
}

type Function = unsafe extern "C" fn(*const Endpoint, Code, *const c_char, &Failure) -> Code;

/// A `psm2_ep_errhandler_t`: a function, or one of two special values.
pub struct Handler(AtomicUsize);

/// `PSM2_ERRHANDLER_PSM_HANDLER`.
const FATAL: usize = usize::MAX;
/// `PSM2_ERRHANDLER_NO_HANDLER`.
const RETURN: usize = usize::MAX - 1;

static GLOBAL: Handler = Handler(AtomicUsize::new(RETURN));

impl Handler {
    /// A new endpoint's handler.
    pub fn inherited() -> Self {
        Self(GLOBAL.0.load(Relaxed).into())
    }
}

impl Failure {
    /// Hands it to the endpoint's handler or the global one, and gives what the call is to return.
    #[cold]
    pub fn raise(self: Box<Self>, endpoint: Option<&Endpoint>) -> Code {
        let handler = endpoint.map_or(&GLOBAL, |endpoint| &endpoint.handler).0.load(Relaxed);
        if handler == FATAL {
            self.exit();
        }
        // Programs provoke these two to learn whether something is there.
        if ![Code::UNKNOWN_PEER, Code::CLOSED].contains(&self.code) {
            self.log();
        }
        if handler == RETURN || handler == 0 {
            return self.code;
        }
        let endpoint = endpoint.map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the program registered it as a function of this type.
        unsafe {
            mem::transmute::<usize, Function>(handler)(
                endpoint,
                self.code,
                self.text.as_ptr(),
                &self,
            )
        }
    }

    pub fn log(&self) {
        halyard_config::error!("PSM2: {}", self.text.to_string_lossy());
    }

    /// What the interface asks of the library's own handler.
    fn exit(&self) -> ! {
        self.log();
        process::exit(255)
    }
}

/// Runs the body of an exported function. Its failure or panic goes to the handler.
#[inline(always)]
pub fn call(endpoint: Option<&Endpoint>, body: impl FnOnce() -> Result) -> Code {
    let panicked = |_| Err(failure(Code::INTERNAL, "a bug in Halyard; its detail is above"));
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked);
    result.unwrap_or_else(|failure| failure.raise(endpoint))
}

#[unsafe(no_mangle)]
extern "C" fn psm2_error_register_handler(endpoint: Option<&Endpoint>, handler: usize) -> Code {
    endpoint.map_or(&GLOBAL, |endpoint| &endpoint.handler).0.store(handler, Relaxed);
    Code::OK
}

#[unsafe(no_mangle)]
extern "C" fn psm2_error_defer(token: Option<&Failure>) -> Code {
    token.map_or(Code::PARAMETER, |failure| failure.exit())
}

#[unsafe(no_mangle)]
extern "C" fn psm2_error_get_string(code: Code) -> *const c_char {
    code.text().as_ptr()
}
