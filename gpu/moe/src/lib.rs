//! Expert-parallel dispatch and combine for mixture-of-experts inference, on the device API.
//!
//! A [`Buffer`] sends each token to the ranks of its experts, and sums what they return. Its calls
//! take the GPU's pointers and a stream and never wait for the GPU, so a CUDA graph can hold them.
//!
//! ```
//! use halyard_moe::{Buffer, Combine, Dispatch, Shape};
//!
//! #[derive(Clone, Copy, Debug, PartialEq)]
//! #[repr(align(16))]
//! struct Token([u16; 128]);
//!
//! let shape = Shape::new(1, 128, 2);
//! // With `.gpu(0)` in place of `.cpu()`, all memory is the GPU's.
//! let communicator = halyard_moe::builder().cpu().join()?;
//! let bytes = shape.buffer_bytes(communicator.ranks())?;
//! let mut buffer = Buffer::new(communicator, bytes)?;
//!
//! const BF16_ONE: u16 = 0x3f80;
//! let (token, ids, weights) = (Token([BF16_ONE; 128]), [1i64, 0], [1.5f32, 0.5]);
//! let (mut rows, mut counts, mut sum) = ([Token([0; 128]); 2], [0; 2], Token([0; 128]));
//! let mut routing = vec![0u64; shape.routing_bytes()? / 8];
//!
//! let mut dispatch = Dispatch::new(shape, 1, 2);
//! (dispatch.input, dispatch.ids) = ((&raw const token).cast(), ids.as_ptr());
//! (dispatch.output, dispatch.counts) = (rows.as_mut_ptr().cast(), counts.as_mut_ptr());
//! dispatch.routing = routing.as_mut_ptr().cast();
//! // These experts return their rows as they are.
//! let mut combine = Combine::after(&dispatch);
//! (combine.input, combine.weights) = (dispatch.output, weights.as_ptr());
//! combine.output = (&raw mut sum).cast();
//!
//! let stream = std::ptr::null_mut();
//! // SAFETY: each pointer has the size that its field asks for.
//! unsafe {
//!     buffer.dispatch(&dispatch, stream)?;
//!     buffer.combine(&combine, stream)?;
//! }
//! const BF16_TWO: u16 = 0x4000;
//! assert_eq!((counts, sum), ([1, 1], Token([BF16_TWO; 128])));
//! buffer.close()?;
//! # Ok::<(), halyard::Error>(())
//! ```

mod arguments;
mod buffer;
mod c;
mod fault;
mod kernels;
mod layout;

pub use arguments::{Combine, Dispatch, Format, Shape};
pub use buffer::{Buffer, Pending};
pub use fault::Fault;

/// A `CUstream` or `cudaStream_t`. Null is the default stream.
pub type Stream = *mut std::ffi::c_void;

/// Opens communicators with the contexts and signals that a [`Buffer`] needs.
pub fn builder() -> halyard_device::Builder {
    halyard_device::Communicator::builder().contexts(8).signals(layout::SIGNALS)
}

fn invalid(message: impl std::fmt::Display) -> halyard::Error {
    halyard::Error::new(halyard::ErrorKind::Invalid, message)
}
