//! One error type for every layer: a kind for programs, and a sentence for people.

use std::fmt::{self, Display};
use std::io;
use std::sync::Arc;

/// The result of a Halyard call.
pub type Result<T> = std::result::Result<T, Error>;

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting has a bad value.
    Setting,
    /// An argument is malformed, out of range or stale.
    Invalid,
    /// A stated limit was reached.
    Limit,
    /// No allowed backend reaches the peer, or it refused the connection.
    Unreachable,
    /// The peer died, closed or was removed.
    PeerLost,
    /// The peer sent bytes that make no sense.
    Protocol,
    /// A remote key does not grant this access.
    Access,
    /// The deadline passed.
    TimedOut,
    /// This machine or backend cannot do it.
    Unsupported,
    /// The operating system refused.
    System,
}

/// What failed, the value seen, and what to do about it.
///
/// One word wide and cheap to clone, since one lost peer fails many requests.
#[derive(Clone, Debug)]
pub struct Error(Arc<(ErrorKind, String)>);

impl Error {
    /// An error of `kind` that reads as `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Arc::new((kind, message.to_string())))
    }

    /// The system refused while Halyard tried to do `action`, as in "cannot `action`".
    #[cold]
    pub fn system(action: impl Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let advice = match cause.raw_os_error() {
            Some(libc::EMFILE) => "; raise the limit on open files (ulimit -n)",
            Some(libc::EAGAIN) => "; check the limit on processes and threads (ulimit -u)",
            _ => "",
        };
        Self::new(ErrorKind::System, format_args!("cannot {action}: {cause}{advice}"))
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl std::error::Error for Error {}
