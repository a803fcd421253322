//! What callers pass, laid out as in `include/halyard/moe.h`, and the checks on it.

use std::ffi::c_void;
use std::ops::RangeInclusive;

use halyard::Result;

use crate::invalid;
use crate::layout::{Call, MAX_EXPERTS, MAX_HIDDEN, MAX_RANKS, MAX_TOKENS, MAX_TOP_K, Regions};

/// What all ranks agree on in a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
pub struct Shape {
    /// The most tokens that any rank sends, up to 4096.
    pub max_tokens: u32,
    /// A token's channels: a multiple of 128, up to 65536.
    pub hidden: u32,
    /// Those of all ranks: a multiple of the ranks, up to 4096. Each rank has a consecutive share.
    pub experts: u32,
}

impl Shape {
    /// The fields, in their order.
    pub fn new(max_tokens: u32, hidden: u32, experts: u32) -> Self {
        Self { max_tokens, hidden, experts }
    }

    /// The size of a buffer that serves this shape in any format and with any top-k.
    pub fn buffer_bytes(self, ranks: usize) -> Result<usize> {
        self.check(ranks).map(|()| Regions::needed(self, ranks).window_bytes())
    }

    /// The size of [`Dispatch::routing`].
    pub fn routing_bytes(self) -> Result<usize> {
        self.check(1)?;
        let (experts, rows) = (self.experts as usize, self.rows());
        Ok(8 * experts + (4 * rows + 4).next_multiple_of(8) + 16 * rows)
    }

    /// How many rows a rank's experts have together.
    pub(crate) fn rows(self) -> usize {
        self.experts as usize * self.max_tokens as usize
    }

    pub(crate) fn check(self, ranks: usize) -> Result<()> {
        within("the number of ranks", ranks, 1..=MAX_RANKS, 1)?;
        within("the most tokens of a rank", self.max_tokens as usize, 1..=MAX_TOKENS, 1)?;
        within("the hidden size", self.hidden as usize, 128..=MAX_HIDDEN, 128)?;
        within("the number of experts", self.experts as usize, ranks..=MAX_EXPERTS, ranks)
    }
}

/// How dispatch delivers tokens. Each FP8 format is E4M3, with a scale for each 128 channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Format(u32);

impl Format {
    /// Unchanged, with no scales.
    pub const BF16: Self = Self(0);
    /// Scales are floats.
    pub const FP8: Self = Self(1);
    /// Scales are floats, rounded up to powers of two.
    pub const FP8_POWER_OF_TWO: Self = Self(2);
    /// Scales are the exponent bytes of those, four to a word. `hidden` is a multiple of 512.
    pub const FP8_UE8M0: Self = Self(3);
}

/// A dispatch. Below, `local` is `experts / ranks`, and `capacity` is `ranks * max_tokens`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Dispatch {
    size: usize,
    /// The same on all ranks.
    pub shape: Shape,
    /// How many this rank sends, from 0 to `max_tokens`.
    pub tokens: u32,
    /// From 1 to 16.
    pub top_k: u32,
    /// The same on all ranks.
    pub format: Format,
    /// BF16 `[tokens][hidden]`, aligned to 16.
    pub input: *const c_void,
    /// `[tokens][top_k]`: each token's experts. -1 is none.
    pub ids: *const i64,
    /// `[local][capacity][hidden]`, aligned to 16. An expert's rows are packed, by rank and token.
    pub output: *mut c_void,
    /// `[local][words][capacity]` of 4 bytes, where a token has `hidden / 128` words, or
    /// `hidden / 512` in UE8M0. Unused in BF16.
    pub scales: *mut c_void,
    /// `[local]`: how many rows each expert has got.
    pub counts: *mut i32,
    /// [`Shape::routing_bytes`], aligned to 8, for the combine. It starts with `u64 [local][ranks]`,
    /// a rank's first row times 2^32 plus its count, and `i32 [local][capacity]`, each row's token.
    pub routing: *mut c_void,
    /// Null, or `[local]`, to which the counts are added.
    pub totals: *mut i32,
    /// Null, or `[ranks]`, to which the nanoseconds spent waiting for each rank are added.
    pub waits: *mut i64,
}

impl Dispatch {
    /// In BF16, with every pointer null.
    pub fn new(shape: Shape, tokens: u32, top_k: u32) -> Self {
        // SAFETY: zero is a value of every field.
        Self { size: size_of::<Self>(), shape, tokens, top_k, ..unsafe { std::mem::zeroed() } }
    }

    /// Checks the arguments, and adds them to `call`.
    pub(crate) fn fill(&self, call: Call) -> Result<Call> {
        within("the format", self.format.0 as usize, 0..=3, 1)?;
        if self.format == Format::FP8_UE8M0 {
            within("the hidden size in UE8M0", self.shape.hidden as usize, 512..=MAX_HIDDEN, 512)?;
        }
        Ok(Call {
            format: self.format.0,
            fingerprint: call.fingerprint ^ self.format.0,
            input: address("input", self.input, 16, self.tokens > 0)?,
            output: address("output", self.output, 16, true)?,
            scales: address("scales", self.scales, 4, self.format != Format::BF16)?,
            counts: address("counts", self.counts, 4, true)?,
            routing: address("routing", self.routing, 8, true)?,
            totals: address("totals", self.totals, 4, false)?,
            waits: address("waits", self.waits, 8, false)?,
            ..with_choices(call, self.tokens, self.top_k, self.ids)?
        })
    }
}

/// A combine, which answers a [`Dispatch`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Combine {
    size: usize,
    /// The dispatch's.
    pub shape: Shape,
    /// The dispatch's.
    pub tokens: u32,
    /// The dispatch's.
    pub top_k: u32,
    reserved: u32,
    /// BF16 `[local][capacity][hidden]`, aligned to 16: the experts' outputs, row for row. It is
    /// copied on the way, unless it is from [`Buffer::outputs`](crate::Buffer::outputs).
    pub input: *const c_void,
    /// The dispatch's ids, of which any may have become -1.
    pub ids: *const i64,
    /// `[tokens][top_k]`.
    pub weights: *const f32,
    /// What the dispatch left there.
    pub routing: *const c_void,
    /// BF16 `[tokens][hidden]`, aligned to 16: the weighted sums.
    pub output: *mut c_void,
    /// As in [`Dispatch`].
    pub waits: *mut i64,
}

impl Combine {
    /// With what it shares with `dispatch`. `input`, `weights` and `output` are still to be set.
    pub fn after(dispatch: &Dispatch) -> Self {
        let Dispatch { shape, tokens, top_k, ids, routing, .. } = *dispatch;
        // SAFETY: zero is a value of every field.
        let blank = unsafe { std::mem::zeroed() };
        Self { size: size_of::<Self>(), shape, tokens, top_k, ids, routing, ..blank }
    }

    /// Checks the arguments, and adds them to `call`.
    pub(crate) fn fill(&self, call: Call) -> Result<Call> {
        within("`reserved`", self.reserved as usize, 0..=0, 1)?;
        Ok(Call {
            input: address("input", self.input, 16, true)?,
            weights: address("weights", self.weights, 4, self.tokens > 0)?,
            routing: address("routing", self.routing, 8, true)?,
            output: address("output", self.output, 16, self.tokens > 0)?,
            waits: address("waits", self.waits, 8, false)?,
            ..with_choices(call, self.tokens, self.top_k, self.ids)?
        })
    }
}

fn with_choices(call: Call, tokens: u32, top_k: u32, ids: *const i64) -> Result<Call> {
    within("the number of tokens", tokens as usize, 0..=call.shape.max_tokens as usize, 1)?;
    within("top-k", top_k as usize, 1..=MAX_TOP_K, 1)?;
    Ok(Call { tokens, top_k, ids: address("ids", ids, 8, tokens > 0)?, ..call })
}

fn within(what: &str, value: usize, range: RangeInclusive<usize>, step: usize) -> Result<()> {
    if range.contains(&value) && value.is_multiple_of(step) {
        return Ok(());
    }
    let (least, most) = range.into_inner();
    let multiple = if step > 1 { format!("a multiple of {step} ") } else { String::new() };
    Err(invalid(format_args!("{what} is {value}; it must be {multiple}from {least} to {most}")))
}

pub(crate) fn address<T>(name: &str, at: *const T, alignment: u64, needed: bool) -> Result<u64> {
    match at as u64 {
        0 if needed => Err(invalid(format_args!("`{name}` is null"))),
        address if address.is_multiple_of(alignment) => Ok(address),
        _ => Err(invalid(format_args!("`{name}` is {at:p}; it must be aligned to {alignment}"))),
    }
}
