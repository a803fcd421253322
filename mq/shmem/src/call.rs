//! The program's call in progress, which every message names.

use std::ffi::c_int;
use std::fmt::Display;

use halyard_hal::Result;

use crate::world::{self, World};

/// The status of a call that worked.
pub const SUCCESS: c_int = 0;
/// The status of a call that the standard lets fail.
pub const FAILURE: c_int = -1;

/// The name of an OpenSHMEM function. It is one word wide, to leave registers for arguments.
#[derive(Clone, Copy)]
pub struct Call(pub &'static &'static str);

impl Call {
    /// Ends the job: the standard gives most calls no way to return an error.
    #[cold]
    pub fn fail(self, problem: impl Display) -> ! {
        world::abort(1, &format!("{}: {problem}", self.0))
    }

    /// The value of `result`, or the end of the job.
    #[inline]
    pub fn check<T>(self, result: std::result::Result<T, impl Display>) -> T {
        result.unwrap_or_else(|error| self.fail(error))
    }

    /// As [`check`](Self::check), for an operation on `pe`.
    #[inline]
    pub fn check_at<T>(self, pe: usize, result: Result<T>) -> T {
        result.unwrap_or_else(|error| self.fail(format_args!("PE {pe}: {error}")))
    }

    /// The running library.
    #[inline]
    pub fn world(self) -> &'static World {
        self.check(World::running())
    }

    /// An argument that C or Fortran passes as signed.
    pub fn count(self, name: &str, value: c_int) -> usize {
        usize::try_from(value).unwrap_or_else(|_| self.fail(format_args!("{name} is {value}")))
    }

    /// Refuses a null argument.
    #[inline]
    pub fn require<T>(self, name: &str, pointer: *const T) {
        if pointer.is_null() {
            self.fail(format_args!("{name} is NULL"));
        }
    }

    /// Returns `value` through the argument `name`.
    pub unsafe fn store<T>(self, name: &str, pointer: *mut T, value: T) {
        self.require(name, pointer);
        // SAFETY: the program's promise.
        unsafe { pointer.write(value) }
    }
}
