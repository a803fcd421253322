//! The GPU that a host lends to a plugin's queues.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::Result;
use crate::plugin::Fault;
use crate::plugin::guest::settle;
use crate::plugin::host::fallible;

/// What queues need of a GPU. Addresses are those that its kernels use. No call but `release`
/// waits for a running kernel.
pub trait Gpu: Sync {
    /// Whether a kernel that sees one write of a NIC also sees its earlier ones.
    fn orders_writes(&self) -> bool;

    /// Memory on the GPU, not initialised.
    fn allocate(&self, length: usize) -> Result<u64>;

    /// Lets kernels reach host memory, or the `registers` of a device.
    ///
    /// # Safety
    /// Those pages stay mapped until `owner` is dropped.
    unsafe fn map(&self, address: u64, length: usize, registers: bool, owner: Owner)
    -> Result<u64>;

    /// Undoes `allocate` or `map`. That may finish later, once running kernels have.
    fn release(&self, address: u64);

    /// Copies between any two kinds of memory, and waits for that.
    ///
    /// # Safety
    /// Both ranges are valid.
    unsafe fn copy(&self, to: u64, from: u64, length: usize) -> Result<()>;

    /// Has the GPU store one word, and waits for that.
    ///
    /// # Safety
    /// The address is valid and aligned.
    unsafe fn store(&self, address: u64, value: u64) -> Result<()>;
}

/// Keeps a plugin's memory mapped. Any thread drops it, once the GPU has let go of that memory.
#[repr(C)]
pub struct Owner {
    value: *mut c_void,
    drop: unsafe extern "C" fn(*mut c_void),
}

// SAFETY: the value is `Send`, and is only ever dropped.
unsafe impl Send for Owner {}
// SAFETY: a reference gives no access to it.
unsafe impl Sync for Owner {}

impl Owner {
    /// Dropping the result drops `value`.
    pub fn new<T: Send + 'static>(value: T) -> Self {
        unsafe extern "C" fn drop_box<T>(value: *mut c_void) {
            // SAFETY: it is the box below.
            let value = unsafe { Box::<T>::from_raw(value.cast()) };
            _ = catch_unwind(AssertUnwindSafe(|| drop(value)));
        }
        Self { value: Box::into_raw(Box::new(value)).cast(), drop: drop_box::<T> }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the two belong together, and a plugin is never unloaded.
        unsafe { (self.drop)(self.value) }
    }
}

/// A [`Gpu`], in C. It lasts for as long as the queues that it was given to.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct GpuTable {
    context: *const c_void,
    orders_writes: bool,
    call: unsafe extern "C" fn(*const c_void, Call, &mut u64, &mut Fault) -> bool,
}

#[repr(C, u8)]
enum Call {
    Allocate(usize),
    Map(u64, usize, bool, Owner),
    Release(u64),
    Copy(u64, u64, usize),
    Store(u64, u64),
}

impl GpuTable {
    pub(super) fn of<G: Gpu>(gpu: &G) -> Self {
        unsafe extern "C" fn call<G: Gpu>(
            gpu: *const c_void,
            call: Call,
            result: &mut u64,
            fault: &mut Fault,
        ) -> bool {
            // SAFETY: it is the GPU of `of`, and the plugin has made each method's promise.
            let run = || unsafe {
                let gpu = &*gpu.cast::<G>();
                match call {
                    Call::Allocate(length) => gpu.allocate(length),
                    Call::Map(address, length, registers, owner) => {
                        gpu.map(address, length, registers, owner)
                    }
                    Call::Release(address) => {
                        gpu.release(address);
                        Ok(0)
                    }
                    Call::Copy(to, from, length) => gpu.copy(to, from, length).map(|()| 0),
                    Call::Store(address, value) => gpu.store(address, value).map(|()| 0),
                }
            };
            settle(catch_unwind(AssertUnwindSafe(run)).ok(), result, fault)
        }
        let context = std::ptr::from_ref(gpu).cast();
        Self { context, orders_writes: gpu.orders_writes(), call: call::<G> }
    }
}

/// The host's GPU, as a plugin sees it. Nothing may use it once its queues are dropped.
#[derive(Clone, Copy)]
pub struct LentGpu(pub(super) GpuTable);

// SAFETY: the host's `Gpu` is `Sync`.
unsafe impl Send for LentGpu {}
// SAFETY: as above.
unsafe impl Sync for LentGpu {}

impl LentGpu {
    fn call(&self, call: Call) -> Result<u64> {
        let mut result = 0;
        // SAFETY: the host keeps its GPU for as long as the queues.
        fallible(|fault| unsafe { (self.0.call)(self.0.context, call, &mut result, fault) })?;
        Ok(result)
    }
}

impl Gpu for LentGpu {
    fn orders_writes(&self) -> bool {
        self.0.orders_writes
    }

    fn allocate(&self, length: usize) -> Result<u64> {
        self.call(Call::Allocate(length))
    }

    unsafe fn map(
        &self,
        address: u64,
        length: usize,
        registers: bool,
        owner: Owner,
    ) -> Result<u64> {
        self.call(Call::Map(address, length, registers, owner))
    }

    fn release(&self, address: u64) {
        _ = self.call(Call::Release(address));
    }

    unsafe fn copy(&self, to: u64, from: u64, length: usize) -> Result<()> {
        self.call(Call::Copy(to, from, length)).map(drop)
    }

    unsafe fn store(&self, address: u64, value: u64) -> Result<()> {
        self.call(Call::Store(address, value)).map(drop)
    }
}
