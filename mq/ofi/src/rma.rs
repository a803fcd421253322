//! The calls of `fi_rma(3)`. Each piece that is contiguous at both ends is one put or get.

use halyard::one_sided::Location;
use halyard::raw::Span;
use libc::iovec;

use crate::abi::*;
use crate::boundary::*;
use crate::endpoint::Endpoint;
use crate::info::MAX_INJECT;
use crate::one_sided::{Call, Notice, Started};

pub const CALLS: fi_ops_rma = fi_ops_rma {
    read: contiguous::<FI_READ> as _,
    readv: vector::<FI_READ> as _,
    readmsg: message::<FI_READ> as _,
    write: contiguous::<FI_WRITE> as _,
    writev: vector::<FI_WRITE> as _,
    writemsg: message::<FI_WRITE> as _,
    inject: inject as _,
    writedata: write_data as _,
    injectdata: inject_data as _,
    size: size_of::<fi_ops_rma>(),
};

unsafe extern "C" fn contiguous<const DIRECTION: u64>(
    endpoint: &Endpoint,
    buffer: *mut u8,
    length: usize,
    descriptor: Descriptor,
    peer: u64,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    let call = Call::new(peer, context);
    // SAFETY: the buffer is lent until the operation completes.
    unsafe {
        whole(endpoint, DIRECTION, span(buffer, length, descriptor), (address, key), call, None)
    }
}

unsafe extern "C" fn write_data(
    endpoint: &Endpoint,
    buffer: *mut u8,
    length: usize,
    descriptor: Descriptor,
    data: u64,
    peer: u64,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    let call = Call::new(peer, context);
    // SAFETY: the buffer is lent until the operation completes.
    unsafe {
        whole(
            endpoint,
            FI_WRITE,
            span(buffer, length, descriptor),
            (address, key),
            call,
            Some(data),
        )
    }
}

unsafe extern "C" fn vector<const DIRECTION: u64>(
    endpoint: &Endpoint,
    first: *const iovec,
    descriptors: *const Descriptor,
    count: usize,
    peer: u64,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    // SAFETY: the buffer is lent until the operation completes.
    status(|| unsafe {
        let local = spans(first, descriptors, count)?;
        let remote = fi_rma_iov { addr: address, len: total(&local), key };
        transfer(endpoint, DIRECTION, local, &[remote], Call::new(peer, context), None)
    })
}

unsafe extern "C" fn message<const DIRECTION: u64>(
    endpoint: &Endpoint,
    message: &fi_msg_rma,
    flags: u64,
) -> isize {
    // SAFETY: the buffer is lent until the operation completes.
    status(|| unsafe {
        let local = spans(message.msg_iov, message.desc, message.iov_count)?;
        let remote = pieces(message.rma_iov, message.rma_iov_count)?;
        let data =
            (DIRECTION == FI_WRITE && flags & FI_REMOTE_CQ_DATA != 0).then_some(message.data);
        let call = Call::with_flags(message.addr, message.context, flags & !FI_REMOTE_CQ_DATA)?;
        transfer(endpoint, DIRECTION, local, remote, call, data)
    })
}

unsafe extern "C" fn inject(
    endpoint: &Endpoint,
    buffer: *mut u8,
    length: usize,
    peer: u64,
    address: u64,
    key: u64,
) -> isize {
    // SAFETY: a write this short is done with its buffer when it has started.
    unsafe {
        whole(
            endpoint,
            FI_WRITE,
            span(buffer, length, UNDESCRIBED),
            (address, key),
            Call::injected(peer),
            None,
        )
    }
}

unsafe extern "C" fn inject_data(
    endpoint: &Endpoint,
    buffer: *mut u8,
    length: usize,
    data: u64,
    peer: u64,
    address: u64,
    key: u64,
) -> isize {
    let call = Call::injected(peer);
    // SAFETY: a write this short is done with its buffer when it has started.
    unsafe {
        whole(
            endpoint,
            FI_WRITE,
            span(buffer, length, UNDESCRIBED),
            (address, key),
            call,
            Some(data),
        )
    }
}

/// A [`transfer`] of bytes that are contiguous at both ends.
unsafe fn whole(
    endpoint: &Endpoint,
    direction: u64,
    local: Span,
    (addr, key): (u64, u64),
    call: Call,
    data: Option<u64>,
) -> isize {
    let remote = [fi_rma_iov { addr, len: local.len(), key }];
    // SAFETY: the caller's promise.
    status(|| unsafe { transfer(endpoint, direction, std::iter::once(local), &remote, call, data) })
}

fn total(pieces: &(impl Iterator<Item = Span> + Clone)) -> usize {
    pieces.clone().fold(0, |sum, piece| sum.saturating_add(piece.len()))
}

/// # Safety
/// The local memory is valid until the operation completes.
unsafe fn transfer(
    endpoint: &Endpoint,
    direction: u64,
    local: impl Iterator<Item = Span> + Clone,
    remote: &[fi_rma_iov],
    mut call: Call,
    data: Option<u64>,
) -> Result {
    call.notice = data.map(|data| Notice { data: data as u32, length: total(&local) });
    let room = remote.iter().fold(0, |sum: usize, piece| sum.saturating_add(piece.len));
    require(total(&local) <= room, FI_EINVAL)?;
    let state = &mut *endpoint.enter();
    let injected = direction == FI_WRITE && state.transmit.flags(call.flags) & FI_INJECT != 0;
    require(!injected || total(&local) <= MAX_INJECT, FI_EMSGSIZE)?;
    state.start_one_sided(
        call,
        FI_RMA | direction,
        pair(local, remote),
        |context, peer, (span, key, address), notify| {
            let place = Location::bare(peer, key, address);
            // SAFETY: the caller's promise.
            let started = unsafe {
                match direction {
                    FI_WRITE => context.start_put(place, span, notify),
                    _ => context.start_get(place, span, notify),
                }
            };
            started.map(|()| Started::Pending)
        },
    )
}

/// Each run of local bytes that is contiguous at the peer too, with its key and address there.
#[inline(always)]
fn pair(
    mut local: impl Iterator<Item = Span>,
    remote: &[fi_rma_iov],
) -> impl Iterator<Item = (Span, u64, u64)> {
    let mut remote = remote.iter();
    let (mut here, mut there) = (Span::of(&[]), fi_rma_iov { addr: 0, len: 0, key: 0 });
    std::iter::from_fn(move || {
        while here.is_empty() {
            here = local.next()?;
        }
        while there.len == 0 {
            there = fi_rma_iov { ..*remote.next()? };
        }
        let (run, address) = (here.part(0, there.len), there.addr);
        here = here.part(run.len(), usize::MAX);
        (there.addr, there.len) = (address.wrapping_add(run.len() as u64), there.len - run.len());
        Some((run, there.key, address))
    })
}
