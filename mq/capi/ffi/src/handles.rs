//! Handles that go stale, so that a closed or made-up one finds nothing. Looking up takes no lock.
//!
//! A handle's low bits are its slot. The rest is a serial number that no other handle of any kind
//! has had, so one of the wrong kind finds nothing either.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Mutex, OnceLock, PoisonError};

use halyard::ErrorKind;

use crate::status::{Failure, Result, failure, invalid};

const PAGE_SLOTS: usize = 1 << 10;
const PAGES: usize = 1 << 10;
const SLOTS: usize = PAGES * PAGE_SLOTS;

/// What C holds as a pointer to an incomplete struct.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(usize);

impl Handle {
    /// Whether C passed a null.
    pub fn is_null(self) -> bool {
        self.0 == 0
    }
}

/// The open objects of one kind.
pub struct Handles<T> {
    kind: &'static str,
    pages: [OnceLock<Box<[Slot<T>]>>; PAGES],
    vacancies: Mutex<Vacancies>,
}

struct Slot<T> {
    /// 0 while the slot is vacant.
    handle: AtomicUsize,
    value: AtomicPtr<T>,
}

struct Vacancies {
    freed: Vec<usize>,
    never_used: usize,
}

impl<T: Send> Handles<T> {
    /// `kind` is the objects' name in errors.
    pub const fn new(kind: &'static str) -> Self {
        let vacancies = Mutex::new(Vacancies { freed: Vec::new(), never_used: 0 });
        Self { kind, pages: [const { OnceLock::new() }; PAGES], vacancies }
    }

    /// Keeps `value` under a new handle.
    pub fn insert(&self, value: T) -> Result<Handle> {
        static SERIAL: AtomicUsize = AtomicUsize::new(1);
        let mut vacancies = self.vacancies.lock().unwrap_or_else(PoisonError::into_inner);
        let index = vacancies.freed.pop().unwrap_or(vacancies.never_used);
        let page = self.pages.get(index / PAGE_SLOTS).ok_or_else(|| {
            failure(ErrorKind::Limit, format_args!("{SLOTS} {} handles are open", self.kind))
        })?;
        vacancies.never_used = vacancies.never_used.max(index + 1);
        let vacant = |_| Slot { handle: 0.into(), value: ptr::null_mut::<T>().into() };
        let slot = &page.get_or_init(|| (0..PAGE_SLOTS).map(vacant).collect())[index % PAGE_SLOTS];
        let handle = SERIAL.fetch_add(1, Relaxed) * SLOTS + index;
        slot.value.store(Box::into_raw(Box::new(value)), Relaxed);
        slot.handle.store(handle, Release);
        Ok(Handle(handle))
    }

    /// The object behind `handle`.
    ///
    /// # Safety
    /// The handle is not removed while the reference is in use. Unless `T` is `Sync`, one thread at
    /// a time uses it.
    #[inline(always)]
    pub unsafe fn get(&self, handle: Handle) -> Result<&T> {
        let slot = self.slot(handle).filter(|slot| slot.handle.load(Acquire) == handle.0);
        // SAFETY: an occupied slot points to its value, and the caller keeps it there.
        slot.map(|slot| unsafe { &*slot.value.load(Relaxed) }).ok_or_else(|| self.stale(handle))
    }

    /// Takes the object back, and makes its handle stale.
    pub fn remove(&self, handle: Handle) -> Result<Box<T>> {
        let vacate =
            |slot: &&Slot<T>| slot.handle.compare_exchange(handle.0, 0, AcqRel, Relaxed).is_ok();
        let slot = self.slot(handle).filter(vacate).ok_or_else(|| self.stale(handle))?;
        // SAFETY: `insert` boxed it, and only one caller vacates the slot.
        let value = unsafe { Box::from_raw(slot.value.swap(ptr::null_mut(), Relaxed)) };
        self.vacancies.lock().unwrap_or_else(PoisonError::into_inner).freed.push(handle.0 % SLOTS);
        Ok(value)
    }

    #[inline(always)]
    fn slot(&self, Handle(handle): Handle) -> Option<&Slot<T>> {
        let page = self.pages[handle % SLOTS / PAGE_SLOTS].get().filter(|_| handle != 0)?;
        page.get(handle % PAGE_SLOTS)
    }

    #[cold]
    fn stale(&self, Handle(handle): Handle) -> Failure {
        match handle {
            0 => invalid(format_args!("the {} is null", self.kind)),
            _ => invalid(format_args!("{handle:#x} is not an open {}", self.kind)),
        }
    }
}
