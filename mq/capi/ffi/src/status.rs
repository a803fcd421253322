//! Status codes, the detail behind a thread's latest one, and the wall that stops panics.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use halyard::{Error, ErrorKind};

/// `halyard_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[allow(missing_docs, reason = "halyard.h describes each")]
pub enum Status {
    Ok,
    Busy,
    TimedOut,
    Truncated,
    Cancelled,
    Invalid,
    Setting,
    Limit,
    Unreachable,
    PeerLost,
    Protocol,
    Access,
    Unsupported,
    System,
    Internal,
}

/// By [`Status`].
const STRINGS: [&CStr; Status::Internal as usize + 1] = [
    c"success",
    c"busy; make progress and try again",
    c"the timeout passed",
    c"the message was longer than the buffer",
    c"the operation was cancelled",
    c"invalid argument",
    c"bad setting",
    c"a limit was reached",
    c"the peer cannot be reached",
    c"the peer was lost",
    c"the peer broke the protocol",
    c"access refused",
    c"not supported",
    c"the operating system refused",
    c"a bug in Halyard; standard error has the detail",
];

/// Why a call did not succeed. One that polling loops meet has no detail, and costs no allocation.
#[derive(Clone)]
pub struct Failure {
    /// What the call returns.
    pub status: Status,
    detail: Option<Error>,
}

/// The result of an exported function's body.
pub type Result<T> = std::result::Result<T, Failure>;

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self { status, detail: None }
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Setting => Status::Setting,
            ErrorKind::Invalid => Status::Invalid,
            ErrorKind::Limit => Status::Limit,
            ErrorKind::Unreachable => Status::Unreachable,
            ErrorKind::PeerLost => Status::PeerLost,
            ErrorKind::Protocol => Status::Protocol,
            ErrorKind::Access => Status::Access,
            ErrorKind::TimedOut => Status::TimedOut,
            ErrorKind::Unsupported => Status::Unsupported,
            ErrorKind::System => Status::System,
            _ => Status::Internal,
        };
        Self { status, detail: Some(error) }
    }
}

/// A failure of `kind` that reads as `message`.
#[cold]
pub fn failure(kind: ErrorKind, message: impl Display) -> Failure {
    Error::new(kind, message).into()
}

/// The failure for a bad argument.
#[cold]
pub fn invalid(message: impl Display) -> Failure {
    failure(ErrorKind::Invalid, message)
}

thread_local! {
    static LATEST: RefCell<Failure> = RefCell::new(Status::Ok.into());
    static TEXT: RefCell<CString> = RefCell::default();
}

impl Failure {
    /// Makes this the thread's last error.
    #[cold]
    pub fn record(self) -> Status {
        let status = self.status;
        // An exit handler may call after the thread's storage has gone.
        _ = LATEST.try_with(|latest| latest.replace(self));
        status
    }
}

/// Runs the body of an exported function.
#[inline(always)]
pub fn call(body: impl FnOnce() -> Result<()>) -> Status {
    match catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(Status::Internal.into())) {
        Ok(()) => Status::Ok,
        Err(failure) => failure.record(),
    }
}

/// A few words for a status, or for a number that is none.
pub fn describe(status: u32) -> *const c_char {
    STRINGS.get(status as usize).unwrap_or(&c"unknown status").as_ptr()
}

/// The detail of this thread's latest failure. It lives until the thread calls this again.
pub fn last_error() -> *const c_char {
    let Ok(Failure { status, detail }) = LATEST.try_with(|latest| latest.borrow().clone()) else {
        return c"the thread is exiting, and has kept no error".as_ptr();
    };
    let keep = |text: CString| {
        TEXT.try_with(|kept| {
            kept.replace(text);
            kept.borrow().as_ptr()
        })
    };
    let text = detail.and_then(|error| CString::new(error.to_string()).ok());
    text.and_then(|text| keep(text).ok()).unwrap_or(describe(status as u32))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn panic_becomes_a_status() {
        assert_eq!(call(|| panic!("on purpose")), Status::Internal);
    }
}
