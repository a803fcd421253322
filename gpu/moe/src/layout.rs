//! What kernels are handed, and how the window is divided. `kernels/call.cuh` is their side.
//!
//! The window is the kernels' state, and then two banks, one for each batch in flight. A bank is two
//! mailboxes, the returns with the parcels, and the outputs.

use halyard::{Error, ErrorKind, Result};
use halyard_device::{Handle, Window};

use crate::Shape;

pub const MAX_RANKS: usize = 1024;
pub const MAX_EXPERTS: usize = 4096;
pub const MAX_TOKENS: usize = 4096;
pub const MAX_HIDDEN: usize = 65536;
pub const MAX_TOP_K: usize = 16;
pub const BANKS: usize = 2;
/// Seven notices from each rank.
pub const SIGNALS: usize = 7 * MAX_RANKS;
pub const STATE_BYTES: usize = 64 << 10;
const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Operation {
    Dispatch,
    Combine,
    Begin,
}

/// The bits of [`Call::halves`].
pub const SEND: u32 = 1;
pub const RECEIVE: u32 = 2;

/// The argument of every kernel.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Call {
    pub handle: Handle,
    pub window: Window,
    pub fault: u64,
    pub mailbox: u64,
    pub mailbox_bytes: u64,
    pub returns: u64,
    pub outputs: u64,
    pub argument: u64,
    pub operation: Operation,
    pub bank: u32,
    pub halves: u32,
    pub fingerprint: u32,
    pub shape: Shape,
    pub local_experts: u32,
    pub tokens: u32,
    pub top_k: u32,
    pub format: u32,
    pub input: u64,
    pub ids: u64,
    pub weights: u64,
    pub output: u64,
    pub scales: u64,
    pub counts: u64,
    pub totals: u64,
    pub waits: u64,
    pub routing: u64,
}

const _: () = assert!(size_of::<Call>() == 320);

impl Call {
    pub fn new(handle: Handle, window: Window, fault: u64) -> Self {
        // SAFETY: zero is a value of every field.
        Self { handle, window, fault, ..unsafe { std::mem::zeroed() } }
    }

    /// For `operation` in `bank`, of a window that is divided into `regions`.
    pub fn placed(
        self,
        operation: Operation,
        bank: usize,
        shape: Shape,
        ranks: usize,
        regions: Regions,
    ) -> Self {
        let mailbox = STATE_BYTES + bank * regions.bank_bytes();
        let returns = mailbox + 2 * regions.mailbox;
        let facts = [shape.max_tokens, shape.hidden, shape.experts, regions.mailbox as u32];
        let mix = |sum: u32, fact: u32| (sum ^ fact).wrapping_mul(0x85eb_ca6b).rotate_left(13);
        Self {
            mailbox: mailbox as u64,
            mailbox_bytes: regions.mailbox as u64,
            returns: returns as u64,
            outputs: (returns + regions.returns) as u64,
            operation,
            bank: bank as u32,
            fingerprint: facts.into_iter().fold(0, mix),
            shape,
            local_experts: shape.experts / ranks as u32,
            ..self
        }
    }

    pub fn outputs_address(&self) -> u64 {
        self.window.local() as u64 + self.outputs
    }
}

/// The sizes of a bank's parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Regions {
    mailbox: usize,
    returns: usize,
    outputs: usize,
}

impl Regions {
    pub fn needed(shape: Shape, ranks: usize) -> Self {
        let (tokens, row) = (shape.max_tokens as usize, 2 * shape.hidden as usize);
        let rolls = 2 * shape.experts as usize * (8 + 2 * tokens.next_multiple_of(4));
        Self {
            mailbox: (ranks * tokens * row + rolls).next_multiple_of(ALIGNMENT),
            returns: ((tokens * MAX_TOP_K + shape.rows()) * (row + 8)).next_multiple_of(ALIGNMENT),
            outputs: shape.rows() * row,
        }
    }

    pub fn window_bytes(self) -> usize {
        STATE_BYTES + BANKS * self.bank_bytes()
    }

    fn bank_bytes(self) -> usize {
        2 * self.mailbox + self.returns + self.outputs
    }

    /// The division of a window of `bytes` for a call of `shape`.
    ///
    /// The first call's stands for good, since slow ranks may be reading one part while another is
    /// written. It shares out the spare room, so that later calls may have more tokens or channels.
    pub fn divide(earlier: Option<Self>, bytes: usize, shape: Shape, ranks: usize) -> Result<Self> {
        let needed = Self::needed(shape, ranks);
        let (least, room) = (needed.window_bytes(), (bytes - STATE_BYTES) / BANKS);
        if least > bytes {
            let message = format_args!("{shape:?} needs a buffer of {least} bytes, not {bytes}");
            return Err(Error::new(ErrorKind::Limit, message));
        }
        let grown = |part: usize| {
            (part as u128 * room as u128 / needed.bank_bytes() as u128) as usize & !(ALIGNMENT - 1)
        };
        let regions = earlier.unwrap_or_else(|| Self {
            mailbox: grown(needed.mailbox),
            returns: grown(needed.returns),
            outputs: grown(needed.outputs),
        });
        if needed.mailbox > regions.mailbox
            || needed.returns > regions.returns
            || needed.outputs > regions.outputs
        {
            let message = format_args!(
                "{shape:?} does not fit the buffer as its first call divided it; make the first \
                 call with the largest shape, or use a larger buffer"
            );
            return Err(Error::new(ErrorKind::Limit, message));
        }
        Ok(regions)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DECODE: Shape = Shape { max_tokens: 128, hidden: 7168, experts: 256 };

    #[test]
    fn any_window_that_is_large_enough_holds_aligned_regions() {
        let shapes = [(DECODE, 8), (Shape::new(1, 128, 3), 3), (Shape::new(4096, 384, 1024), 1024)];
        for (shape, ranks) in shapes {
            let least = shape.buffer_bytes(ranks).unwrap();
            for bytes in [least, least + 1, least * 3 + 77] {
                let regions = Regions::divide(None, bytes, shape, ranks).unwrap();
                assert!(regions.window_bytes() <= bytes);
                assert_eq!((regions.mailbox | regions.returns | regions.outputs) % ALIGNMENT, 0);
            }
            let error = Regions::divide(None, least - 1, shape, ranks).unwrap_err();
            assert!(error.to_string().contains(&least.to_string()), "{error}");
        }
    }

    #[test]
    fn later_shapes_keep_the_first_division_or_are_refused() {
        let bytes = DECODE.buffer_bytes(8).unwrap();
        let first = Regions::divide(None, bytes, DECODE, 8).unwrap();
        for smaller in [Shape::new(7, 7168, 256), Shape::new(128, 128, 8)] {
            assert_eq!(Regions::divide(Some(first), bytes, smaller, 8).unwrap(), first);
        }
        let error = Regions::divide(Some(first), bytes, Shape::new(256, 7168, 8), 8).unwrap_err();
        assert!(error.to_string().contains("first call"), "{error}");
    }
}
