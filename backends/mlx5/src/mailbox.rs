//! The bytes of a firmware command or of its answer.

use std::ffi::{c_int, c_void};
use std::fmt::Display;

use halyard_hal::{Error, Result};

use crate::formats::firmware::{Field, query_hca_cap_in, query_hca_cap_out};

pub struct Mailbox(Vec<u8>);

impl Field {
    /// This field of the structure at `outer`.
    pub const fn within(self, outer: Self) -> Self {
        Self { offset: outer.offset + self.offset, ..self }
    }

    /// Each bit's byte and mask, the most significant first.
    fn places(self) -> impl DoubleEndedIterator<Item = (usize, u8)> {
        (self.offset..self.offset + self.bits).map(|bit| (bit / 8, 0x80 >> (bit % 8)))
    }
}

impl Mailbox {
    pub fn new(opcode: u32, bytes: usize) -> Self {
        let mut this = Self(vec![0; bytes]);
        this.set(query_hca_cap_in::opcode, opcode);
        this
    }

    /// Fills a field that is still zero.
    pub fn set(&mut self, field: Field, value: impl Into<u128>) {
        let mut value = value.into();
        for (byte, mask) in field.places().rev() {
            self.0[byte] |= mask * (value & 1) as u8;
            value >>= 1;
        }
        assert_eq!(value, 0, "a value is too wide for the field at bit {:#x}", field.offset);
    }

    pub fn get(&self, field: Field) -> u32 {
        field
            .places()
            .fold(0, |value, (byte, mask)| value << 1 | u32::from(self.0[byte] & mask != 0))
    }

    /// Has `call` run the command, given both mailboxes with their sizes, and returns the answer.
    pub fn run(
        &self,
        answer_bytes: usize,
        action: impl Display,
        call: impl FnOnce(*const c_void, usize, *mut c_void, usize) -> c_int,
    ) -> Result<Self> {
        let mut answer = Self(vec![0; answer_bytes]);
        let (input, output) = (self.0.as_ptr().cast(), answer.0.as_mut_ptr().cast());
        let result = halyard_rdma::check(call(input, self.0.len(), output, answer_bytes), action);
        let [status, syndrome] =
            [query_hca_cap_out::status, query_hca_cap_out::syndrome].map(|field| answer.get(field));
        result.map(|()| answer).map_err(|error| match status {
            0 => error,
            _ => Error::new(
                error.kind(),
                format_args!(
                    "{error}, with firmware status {status:#x} and syndrome {syndrome:#x}"
                ),
            ),
        })
    }
}
