//! The process's one engine: opening it, its peers, and closing it.

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::slice;
use std::sync::{Mutex, PoisonError};

use halyard::raw::{Engine, Pacer, Shared};
use halyard::{Address, Endpoint, Error, Result};

unsafe extern "C" {
    safe fn component_abort() -> !;
}

/// `ENGINE_ADDRESS_ROOM`.
const ADDRESS_ROOM: usize = 64;

struct Place(UnsafeCell<MaybeUninit<Shared>>);

// SAFETY: it is written only by opening and closing, which no other call runs beside.
unsafe impl Sync for Place {}

static ENGINE: Place = Place(UnsafeCell::new(MaybeUninit::uninit()));

/// Runs `call`. After a panic no request can be trusted to end, so the job is aborted.
#[inline(always)]
fn guard<R>(call: impl FnOnce() -> R) -> R {
    // Not `catch_unwind`, whose closure the compiler may keep out of line.
    struct Unwinding;
    impl Drop for Unwinding {
        fn drop(&mut self) {
            component_abort()
        }
    }
    let unwinding = Unwinding;
    let result = call();
    std::mem::forget(unwinding);
    result
}

/// # Safety
/// The engine is open.
#[inline(always)]
pub unsafe fn with_engine<R>(call: impl FnOnce(&Shared) -> R) -> R {
    // SAFETY: the caller's promise.
    guard(
        #[inline(always)]
        || call(unsafe { (*ENGINE.0.get()).assume_init_ref() }),
    )
}

/// Runs `call` if the engine has no lock.
///
/// # Safety
/// The engine is open, and `call` runs no code of Open MPI's.
#[inline(always)]
pub unsafe fn with_unlocked_engine<R>(call: impl FnOnce(&mut Engine) -> Option<R>) -> Option<R> {
    // SAFETY: the caller's promise. Whatever Open MPI does under the lock sends and receives nothing.
    unsafe {
        with_engine(
            #[inline(always)]
            |shared| call(shared.unlocked()?),
        )
    }
}

/// Logs the cause that an MPI error code cannot carry. One lost peer fails many operations, and is
/// told of once.
#[cold]
pub fn report(error: &Error) {
    static TOLD: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let (mut told, text) = (TOLD.lock().unwrap_or_else(PoisonError::into_inner), error.to_string());
    if !told.contains(&text) {
        halyard_config::error!("{text}");
        told.push(text);
    }
}

fn reported<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(report).ok()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_open(threads: bool, address: &mut [u8; ADDRESS_ROOM]) -> usize {
    guard(|| {
        let Some(mut engine) = reported(Endpoint::builder().open_engine()) else { return 0 };
        engine.describe_tags_with(crate::label::describe);
        address[..Address::LENGTH].copy_from_slice(&engine.address().to_bytes());
        // SAFETY: below `MPI_THREAD_MULTIPLE`, MPI's callers take turns; and none has begun.
        unsafe {
            let shared =
                if threads { Shared::concurrent(engine) } else { Shared::serialized(engine) };
            (*ENGINE.0.get()).write(shared);
        }
        Address::LENGTH
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_close() {
    // SAFETY: it is open, and this is the last call.
    guard(|| unsafe { (*ENGINE.0.get()).assume_init_drop() });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_add_peer(address: *const u8, length: usize, peer: &mut u32) -> bool {
    // SAFETY: the header's contract.
    unsafe {
        with_engine(|shared| {
            let address = Address::from_bytes(slice::from_raw_parts(address, length));
            let added = reported(address.and_then(|address| shared.lock().add_peer(&address)));
            added.map(|added| *peer = added.number()).is_some()
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_count_losses() -> usize {
    // SAFETY: the header's contract.
    unsafe { with_engine(|shared| shared.lock().lost_peers().count()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_report_if_lost(peer: u32) -> bool {
    let look = |shared: &Shared| {
        let engine = shared.lock();
        let mut lost = engine.lost_peers();
        lost.find(|(lost, _)| lost.number() == peer).map(|(_, cause)| report(cause)).is_some()
    };
    // SAFETY: the header's contract.
    unsafe { with_engine(look) }
}

#[unsafe(no_mangle)]
extern "C" fn engine_is_crowded() -> bool {
    Pacer::is_crowded()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_log_error(message: *const c_char) {
    // SAFETY: the header's contract.
    halyard_config::error!("{}", unsafe { CStr::from_ptr(message) }.to_string_lossy());
}
