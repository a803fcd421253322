//! A message's bytes: contiguous, or streamed through one of Open MPI's convertors.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use halyard::raw::{Buffer, MemoryKind, Packer, Payload, Span};

/// An `opal_convertor_t`.
pub type Convertor = NonNull<c_void>;

unsafe extern "C" {
    fn convertor_pack(convertor: Convertor, into: *mut u8, room: usize) -> usize;
    fn convertor_unpack(convertor: Convertor, from: *const u8, length: usize);
    fn convertor_next_run(convertor: Convertor) -> Data;
}

/// `length` bytes, which lie at `address` unless a convertor comes with them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Data {
    address: *const u8,
    length: usize,
}

impl Data {
    #[inline(always)]
    pub fn span(self) -> Span {
        Span::new(self.address, self.length)
    }

    /// # Safety
    /// The convertor is prepared, and is the buffer's alone for as long as that lives.
    #[inline(always)]
    pub unsafe fn buffer(self, convertor: Option<Convertor>) -> Buffer {
        match convertor {
            None => Buffer::Span(self.span()),
            // SAFETY: the caller's promise.
            Some(convertor) => unsafe { self.converted(convertor) },
        }
    }

    /// A convertor copies by CPU unless Open MPI was built for CUDA, so on a GPU it only says where
    /// the bytes are.
    #[cold]
    unsafe fn converted(self, convertor: Convertor) -> Buffer {
        let first = halyard_cuda::inspect(self.span().part(0, 1));
        if first.is_ok_and(|first| first.kind() == MemoryKind::Host) {
            return Buffer::Packed(Box::new(Converted { convertor, length: self.length }));
        }
        // SAFETY: the caller's promise, and the runs are the bytes that it lends.
        unsafe {
            let runs = std::iter::repeat_with(|| convertor_next_run(convertor).span());
            Buffer::vector(&Vec::from_iter(runs.take_while(|run| !run.is_empty())))
        }
    }
}

struct Converted {
    convertor: Convertor,
    length: usize,
}

// SAFETY: a convertor is tied to no thread.
unsafe impl Send for Converted {}

impl Packer for Converted {
    fn length(&self) -> usize {
        self.length
    }

    fn pack(&mut self, into: &mut [MaybeUninit<u8>]) -> usize {
        // SAFETY: `Data::buffer`'s caller vouched for the convertor.
        unsafe { convertor_pack(self.convertor, into.as_mut_ptr().cast(), into.len()) }
    }

    fn unpack(&mut self, from: Payload<'_>) {
        // SAFETY: as above.
        unsafe { convertor_unpack(self.convertor, from.address(), from.len()) }
    }
}
