//! The calls of `fi_atomic(3)`, on words of 32 and 64 bits. Each element is one of the engine's
//! atomics, or else a loop of compare-swaps.

use std::ffi::c_int;
use std::{iter, ptr};

use halyard::one_sided::{self, Atomic, Location, Word};
use halyard::raw::MemoryKind;
use halyard_cuda::{inspect, may_be_on_gpu};

use crate::abi::*;
use crate::boundary::*;
use crate::endpoint::Endpoint;
use crate::one_sided::{Call, Started};

/// The most elements in one call.
const MAX_COUNT: usize = 256;
pub const MAX_BYTES: usize = MAX_COUNT * size_of::<u64>();

/// The three families of calls, by the flag that `fi_query_atomic` has for each.
const PLAIN: u64 = 0;
const FETCH: u64 = FI_FETCH_ATOMIC;
const COMPARE: u64 = FI_COMPARE_ATOMIC;

/// The calls of an endpoint that is not enabled.
pub const QUERIES: fi_ops_atomic = fi_ops_atomic {
    writevalid: valid::<PLAIN> as _,
    readwritevalid: valid::<FETCH> as _,
    compwritevalid: valid::<COMPARE> as _,
    ..fi_ops_atomic::refusing::<FI_EOPBADSTATE>()
};

pub const CALLS: fi_ops_atomic = fi_ops_atomic {
    write: plain as _,
    writev: plain_vector as _,
    writemsg: plain_message as _,
    inject: inject as _,
    readwrite: fetch as _,
    readwritev: fetch_vector as _,
    readwritemsg: fetch_message as _,
    compwrite: compare as _,
    compwritev: compare_vector as _,
    compwritemsg: compare_message as _,
    ..QUERIES
};

/// The bytes in an element, if the operation is offered on it.
fn width(family: u64, datatype: c_int, operation: c_int) -> Result<usize> {
    let integer = matches!(datatype, FI_INT32 | FI_UINT32 | FI_INT64 | FI_UINT64);
    let offered = match (family, operation) {
        (PLAIN | FETCH, FI_ATOMIC_WRITE) | (FETCH, FI_ATOMIC_READ) => true,
        (PLAIN | FETCH, FI_SUM | FI_BOR | FI_BAND | FI_BXOR) | (COMPARE, FI_CSWAP) => integer,
        // Open MPI uses these without asking whether they are offered.
        (PLAIN | FETCH, FI_MIN | FI_MAX | FI_LOR | FI_LAND | FI_LXOR) => integer,
        _ => false,
    };
    match datatype {
        FI_INT32 | FI_UINT32 | FI_FLOAT if offered => Ok(4),
        FI_INT64 | FI_UINT64 | FI_DOUBLE if offered => Ok(8),
        _ => Err(Errno(FI_EOPNOTSUPP)),
    }
}

pub extern "C" fn query(
    _: Unused,
    datatype: c_int,
    operation: c_int,
    out: Out<fi_atomic_attr>,
    family: u64,
) -> c_int {
    status(|| {
        out.write(fi_atomic_attr { count: MAX_COUNT, size: width(family, datatype, operation)? });
        Ok(())
    })
}

extern "C" fn valid<const FAMILY: u64>(
    _: Unused,
    datatype: c_int,
    operation: c_int,
    count: Out<usize>,
) -> c_int {
    status(|| width(FAMILY, datatype, operation).map(|_| _ = count.write(MAX_COUNT)))
}

/// The local arrays of a call.
#[derive(Clone, Copy, Default)]
struct Arrays<'a> {
    family: u64,
    operands: &'a [fi_ioc],
    expected: &'a [fi_ioc],
    results: &'a [fi_ioc],
}

fn elements(pieces: &[fi_ioc]) -> usize {
    pieces.iter().fold(0, |sum, piece| sum.saturating_add(piece.count))
}

#[inline(always)]
fn is_on_gpu(piece: &fi_ioc) -> bool {
    let first = span(piece.addr.cast(), piece.count.min(1), UNDESCRIBED);
    may_be_on_gpu(first) && inspect(first).is_ok_and(|it| it.kind() == MemoryKind::Cuda)
}

/// The address of each element, and then nulls.
fn each<W>(pieces: &[fi_ioc]) -> impl Iterator<Item = *mut W> {
    let within = |piece: &fi_ioc| {
        let first = piece.addr.cast::<W>();
        (0..piece.count).map(move |index| first.wrapping_add(index))
    };
    pieces.iter().flat_map(within).chain(iter::repeat(ptr::null_mut()))
}

impl Arrays<'_> {
    /// A read has no operands, so its results say how long it is.
    fn count(self, operation: c_int) -> usize {
        elements(if operation == FI_ATOMIC_READ { self.results } else { self.operands })
    }

    /// [`Arrays::start`] on elements that lie end to end at the peer.
    unsafe fn start_at(
        self,
        endpoint: &Endpoint,
        (addr, key): (u64, u64),
        (datatype, operation): (c_int, c_int),
        call: Call,
    ) -> Result {
        let remote = fi_rma_ioc { addr, count: self.count(operation), key };
        // SAFETY: the caller's promise.
        unsafe { self.start(endpoint, &[remote], (datatype, operation), call) }
    }

    /// [`Arrays::start`] with the operands and all else from `message`.
    unsafe fn start_message(
        self,
        endpoint: &Endpoint,
        message: &fi_msg_atomic,
        flags: u64,
    ) -> Result {
        let call = Call::with_flags(message.addr, message.context, flags)?;
        // SAFETY: the caller's promise.
        unsafe {
            let operands = match message.op {
                FI_ATOMIC_READ => &[],
                _ => pieces(message.msg_iov, message.iov_count)?,
            };
            let remote = pieces(message.rma_iov, message.rma_iov_count)?;
            Self { operands, ..self }.start(endpoint, remote, (message.datatype, message.op), call)
        }
    }

    /// # Safety
    /// The arrays are valid during the call, and the results until the operation completes.
    unsafe fn start(
        self,
        endpoint: &Endpoint,
        remote: &[fi_rma_ioc],
        (datatype, operation): (c_int, c_int),
        call: Call,
    ) -> Result {
        let (width, count) = (width(self.family, datatype, operation)?, self.count(operation));
        require(count <= MAX_COUNT, FI_EMSGSIZE)?;
        let room = remote.iter().fold(0, |sum: usize, piece| sum.saturating_add(piece.count));
        require(room >= count, FI_EINVAL)?;
        require(self.family == PLAIN || elements(self.results) >= count, FI_EINVAL)?;
        require(self.family != COMPARE || elements(self.expected) >= count, FI_EINVAL)?;
        require(
            ![self.operands, self.expected, self.results].into_iter().flatten().any(is_on_gpu),
            FI_EOPNOTSUPP,
        )?;
        // SAFETY: the caller's promise, and each array that the operation uses is long enough.
        unsafe {
            match width {
                4 => self.start_words::<u32>(endpoint, remote, (datatype, operation), call),
                _ => self.start_words::<u64>(endpoint, remote, (datatype, operation), call),
            }
        }
    }

    unsafe fn start_words<W: Word + Eq + From<bool>>(
        self,
        endpoint: &Endpoint,
        remote: &[fi_rma_ioc],
        (datatype, operation): (c_int, c_int),
        call: Call,
    ) -> Result {
        let places = remote.iter().flat_map(|piece| {
            let at = |index| piece.addr.wrapping_add((index * size_of::<W>()) as u64);
            (0..piece.count).map(move |index| (piece.key, at(index)))
        });
        let local =
            each::<W>(self.operands).zip(each::<W>(self.expected)).zip(each::<W>(self.results));
        let parts = places.zip(local).take(self.count(operation));
        let kind = FI_ATOMIC | if self.family == PLAIN { FI_WRITE } else { FI_READ };
        let state = &mut *endpoint.enter();
        // SAFETY: the caller's promise.
        state.start_one_sided(call, kind, parts, |context, peer, part, notify| unsafe {
            let ((key, address), ((operand, expected), result)) = part;
            let (place, operand) =
                (Location::bare(peer, key, address), || operand.read_unaligned());
            let atomic = match operation {
                FI_ATOMIC_READ => Atomic::Load,
                FI_ATOMIC_WRITE => Atomic::Swap(operand()),
                FI_SUM => Atomic::Add(operand()),
                FI_BOR => Atomic::Or(operand()),
                FI_BAND => Atomic::And(operand()),
                FI_BXOR => Atomic::Xor(operand()),
                FI_CSWAP => {
                    Atomic::CompareSwap { expected: expected.read_unaligned(), new: operand() }
                }
                _ => {
                    let change = |word| combine(datatype, operation, word, operand());
                    let earlier = update(context, place, change)?;
                    if !result.is_null() {
                        result.write_unaligned(earlier);
                    }
                    return Ok(Started::Finished);
                }
            };
            context.start_atomic(place, atomic, result, notify).map(|()| Started::Pending)
        })
    }
}

/// What one of the operations that the engine lacks leaves in `word`.
fn combine<W: Word + From<bool>>(datatype: c_int, operation: c_int, word: W, operand: W) -> W {
    // With the sign bit flipped, signed numbers are in the order of unsigned ones.
    let sign = u64::from(matches!(datatype, FI_INT32 | FI_INT64)) << (8 * size_of::<W>() - 1);
    let (left, right): (u64, u64) = (word.into(), operand.into());
    match operation {
        FI_LOR => (left != 0 || right != 0).into(),
        FI_LAND => (left != 0 && right != 0).into(),
        FI_LXOR => ((left != 0) != (right != 0)).into(),
        _ if (left ^ sign < right ^ sign) == (operation == FI_MIN) => word,
        _ => operand,
    }
}

/// Applies `change` atomically, and returns the word's earlier value. It waits for the peer's service
/// thread, so that no later atomic can overtake a retry.
fn update<W: Word + Eq>(
    context: &mut one_sided::Context,
    place: Location<'_>,
    change: impl Fn(W) -> W,
) -> halyard::Result<W> {
    let mut expected = W::default();
    loop {
        let swap = Atomic::CompareSwap { expected, new: change(expected) };
        match context.fetch_atomic(place, swap)? {
            seen if seen == expected => return Ok(seen),
            seen => expected = seen,
        }
    }
}

unsafe extern "C" fn plain(
    endpoint: &Endpoint,
    operands: *mut u8,
    count: usize,
    _: Unused,
    peer: u64,
    address: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: Context,
) -> isize {
    // SAFETY: the arrays are lent until the operation completes.
    status(|| unsafe {
        let arrays = Arrays { operands: &[fi_ioc { addr: operands, count }], ..Arrays::default() };
        arrays.start_at(endpoint, (address, key), (datatype, operation), Call::new(peer, context))
    })
}

unsafe extern "C" fn plain_vector(
    endpoint: &Endpoint,
    operands: *const fi_ioc,
    _: Unused,
    operands_count: usize,
    peer: u64,
    address: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: Context,
) -> isize {
    // SAFETY: the arrays are lent until the operation completes.
    status(|| unsafe {
        let arrays = Arrays { operands: pieces(operands, operands_count)?, ..Arrays::default() };
        arrays.start_at(endpoint, (address, key), (datatype, operation), Call::new(peer, context))
    })
}

unsafe extern "C" fn plain_message(
    endpoint: &Endpoint,
    message: &fi_msg_atomic,
    flags: u64,
) -> isize {
    // SAFETY: the arrays are lent until the operation completes.
    status(|| unsafe { Arrays::default().start_message(endpoint, message, flags) })
}

unsafe extern "C" fn inject(
    endpoint: &Endpoint,
    operands: *mut u8,
    count: usize,
    peer: u64,
    address: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
) -> isize {
    // SAFETY: operands are read during the call.
    status(|| unsafe {
        let arrays = Arrays { operands: &[fi_ioc { addr: operands, count }], ..Arrays::default() };
        arrays.start_at(endpoint, (address, key), (datatype, operation), Call::injected(peer))
    })
}

unsafe extern "C" fn fetch(
    endpoint: &Endpoint,
    operands: *mut u8,
    count: usize,
    _: Unused,
    results: *mut u8,
    _: Unused,
    peer: u64,
    address: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: Context,
) -> isize {
    // SAFETY: the arrays are lent until the operation completes.
    status(|| unsafe {
        let arrays = Arrays {
            family: FETCH,
            operands: &[fi_ioc { addr: operands, count }],
            results: &[fi_ioc { addr: results, count }],
            ..Arrays::default()
        };
        arrays.start_at(endpoint, (address, key), (datatype, operation), Call::new(peer, context))
    })
}

unsafe extern "C" fn fetch_vector(
    endpoint: &Endpoint,
    operands: *const fi_ioc,
    _: Unused,
    operands_count: usize,
    results: *const fi_ioc,
    _: Unused,
    results_count: usize,
    peer: u64,
    address: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: Context,
) -> isize {
    // SAFETY: the arrays are lent until the operation completes.
    status(|| unsafe {
        let arrays = Arrays {
            family: FETCH,
            operands: pieces(operands, operands_count)?,
            results: pieces(results, results_count)?,
            ..Arrays::default()
        };
        arrays.start_at(endpoint, (address, key), (datatype, operation), Call::new(peer, context))
    })
}

unsafe extern "C" fn fetch_message(
    endpoint: &Endpoint,
    message: &fi_msg_atomic,
    results: *const fi_ioc,
    _: Unused,
    results_count: usize,
    flags: u64,
) -> isize {
    // SAFETY: the arrays are lent until the operation completes.
    status(|| unsafe {
        let arrays =
            Arrays { family: FETCH, results: pieces(results, results_count)?, ..Arrays::default() };
        arrays.start_message(endpoint, message, flags)
    })
}

unsafe extern "C" fn compare(
    endpoint: &Endpoint,
    operands: *mut u8,
    count: usize,
    _: Unused,
    expected: *mut u8,
    _: Unused,
    results: *mut u8,
    _: Unused,
    peer: u64,
    address: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: Context,
) -> isize {
    // SAFETY: the arrays are lent until the operation completes.
    status(|| unsafe {
        let arrays = Arrays {
            family: COMPARE,
            operands: &[fi_ioc { addr: operands, count }],
            expected: &[fi_ioc { addr: expected, count }],
            results: &[fi_ioc { addr: results, count }],
        };
        arrays.start_at(endpoint, (address, key), (datatype, operation), Call::new(peer, context))
    })
}

unsafe extern "C" fn compare_vector(
    endpoint: &Endpoint,
    operands: *const fi_ioc,
    _: Unused,
    operands_count: usize,
    expected: *const fi_ioc,
    _: Unused,
    expected_count: usize,
    results: *const fi_ioc,
    _: Unused,
    results_count: usize,
    peer: u64,
    address: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: Context,
) -> isize {
    // SAFETY: the arrays are lent until the operation completes.
    status(|| unsafe {
        let arrays = Arrays {
            family: COMPARE,
            operands: pieces(operands, operands_count)?,
            expected: pieces(expected, expected_count)?,
            results: pieces(results, results_count)?,
        };
        arrays.start_at(endpoint, (address, key), (datatype, operation), Call::new(peer, context))
    })
}

unsafe extern "C" fn compare_message(
    endpoint: &Endpoint,
    message: &fi_msg_atomic,
    expected: *const fi_ioc,
    _: Unused,
    expected_count: usize,
    results: *const fi_ioc,
    _: Unused,
    results_count: usize,
    flags: u64,
) -> isize {
    // SAFETY: the arrays are lent until the operation completes.
    status(|| unsafe {
        let arrays = Arrays {
            family: COMPARE,
            expected: pieces(expected, expected_count)?,
            results: pieces(results, results_count)?,
            ..Arrays::default()
        };
        arrays.start_message(endpoint, message, flags)
    })
}
