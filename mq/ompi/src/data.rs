//! A message's bytes: contiguous, or streamed through one of Open MPI's convertors.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use halyard::raw::{Buffer, Packer, Payload, Span};

/// An `opal_convertor_t`.
pub type Convertor = NonNull<c_void>;

unsafe extern "C" {
    fn convertor_pack(convertor: Convertor, into: *mut u8, room: usize) -> usize;
    fn convertor_unpack(convertor: Convertor, from: *const u8, length: usize);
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
            Some(convertor) => Buffer::Packed(Converted::boxed(convertor, self.length)),
        }
    }
}

struct Converted {
    convertor: Convertor,
    length: usize,
}

impl Converted {
    #[cold]
    fn boxed(convertor: Convertor, length: usize) -> Box<dyn Packer> {
        Box::new(Self { convertor, length })
    }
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
