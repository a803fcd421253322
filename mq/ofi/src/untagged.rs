//! The calls of `fi_msg(3)`.

use halyard::raw::Buffer;
use libc::iovec;

use crate::abi::*;
use crate::boundary::*;
use crate::endpoint::Endpoint;
use crate::messages::{Label, RECEIVE_DEFAULTS, gather};

pub const CALLS: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv: receive as _,
    recvv: receive_vector as _,
    recvmsg: receive_message as _,
    send: send as _,
    sendv: send_vector as _,
    sendmsg: send_message as _,
    inject: inject as _,
    senddata: send_data as _,
    injectdata: inject_data as _,
};

unsafe extern "C" fn send(
    endpoint: &Endpoint,
    buffer: *const u8,
    length: usize,
    descriptor: Descriptor,
    to: u64,
    context: Context,
) -> isize {
    // SAFETY: the buffer is lent until the operation completes.
    status(|| unsafe {
        endpoint.send(span(buffer, length, descriptor).into(), to, Label::UNTAGGED, context, None)
    })
}

unsafe extern "C" fn send_data(
    endpoint: &Endpoint,
    buffer: *const u8,
    length: usize,
    descriptor: Descriptor,
    data: u64,
    to: u64,
    context: Context,
) -> isize {
    // SAFETY: the buffer is lent until the operation completes.
    status(|| unsafe {
        let label = Label::UNTAGGED.with_data(data);
        endpoint.send(span(buffer, length, descriptor).into(), to, label, context, None)
    })
}

unsafe extern "C" fn send_vector(
    endpoint: &Endpoint,
    first: *const iovec,
    descriptors: *const Descriptor,
    count: usize,
    to: u64,
    context: Context,
) -> isize {
    // SAFETY: the buffer is lent until the operation completes.
    status(|| unsafe {
        endpoint.send(gather(first, descriptors, count)?, to, Label::UNTAGGED, context, None)
    })
}

unsafe extern "C" fn send_message(endpoint: &Endpoint, message: &fi_msg, flags: u64) -> isize {
    // SAFETY: the buffer is lent until the operation completes.
    status(|| unsafe {
        let (buffer, label) =
            (gather(message.msg_iov, message.desc, message.iov_count)?, Label::UNTAGGED);
        endpoint.send_with(buffer, message.addr, label, message.data, message.context, flags)
    })
}

unsafe extern "C" fn inject(
    endpoint: &Endpoint,
    buffer: *const u8,
    length: usize,
    to: u64,
) -> isize {
    // SAFETY: the buffer is readable during the call.
    status(|| unsafe { endpoint.inject(span(buffer, length, UNDESCRIBED), to, Label::UNTAGGED) })
}

unsafe extern "C" fn inject_data(
    endpoint: &Endpoint,
    buffer: *const u8,
    length: usize,
    data: u64,
    to: u64,
) -> isize {
    // SAFETY: the buffer is readable during the call.
    status(|| unsafe {
        endpoint.inject(span(buffer, length, UNDESCRIBED), to, Label::UNTAGGED.with_data(data))
    })
}

unsafe extern "C" fn receive(
    endpoint: &Endpoint,
    buffer: *const u8,
    length: usize,
    descriptor: Descriptor,
    from: u64,
    context: Context,
) -> isize {
    // SAFETY: the buffer is lent until the operation completes.
    status(|| unsafe {
        post(endpoint, span(buffer, length, descriptor).into(), from, context, None)
    })
}

unsafe extern "C" fn receive_vector(
    endpoint: &Endpoint,
    first: *const iovec,
    descriptors: *const Descriptor,
    count: usize,
    from: u64,
    context: Context,
) -> isize {
    // SAFETY: the buffer is lent until the operation completes.
    status(|| unsafe { post(endpoint, gather(first, descriptors, count)?, from, context, None) })
}

unsafe extern "C" fn receive_message(endpoint: &Endpoint, message: &fi_msg, flags: u64) -> isize {
    // SAFETY: the buffer is lent until the operation completes.
    status(|| unsafe {
        allow(flags, RECEIVE_DEFAULTS | FI_MORE | FI_REMOTE_CQ_DATA)?;
        let buffer = gather(message.msg_iov, message.desc, message.iov_count)?;
        post(endpoint, buffer, message.addr, message.context, Some(flags))
    })
}

/// # Safety
/// The buffer is writable until the receive completes.
unsafe fn post(
    endpoint: &Endpoint,
    buffer: Buffer,
    from: u64,
    context: Context,
    given: Option<u64>,
) -> Result {
    let state = &mut *endpoint.enter();
    let selector = state.direct(Label::UNTAGGED.selector(0), from)?;
    let flags = FI_MSG | state.receive.flags(given) & RECEIVE_DEFAULTS;
    // SAFETY: the caller's promise.
    unsafe {
        match (buffer, selector.source) {
            (buffer, _) if flags & FI_MULTI_RECV == 0 => {
                state.post(selector, buffer, context, flags)
            }
            (Buffer::Span(span), None) => state.post_multi_receive(span, context, flags),
            _ => Err(Errno(FI_EINVAL)),
        }
    }
}
