//! The calls of `fi_tagged(3)`.

use std::ptr;

use halyard::raw::{Buffer, MatchedQueue, Span};
use halyard::{Claim, Selector};
use libc::iovec;

use crate::abi::*;
use crate::boundary::*;
use crate::endpoint::Endpoint;
use crate::entries::{Entry, Failure};
use crate::messages::{Label, describe, gather};
use crate::state::State;

pub const CALLS: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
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
    tag: u64,
    context: Context,
) -> isize {
    // SAFETY: the buffer is lent until the operation completes.
    status(|| unsafe {
        endpoint.send(
            span(buffer, length, descriptor).into(),
            to,
            Label::tagged(tag),
            context,
            None,
        )
    })
}

unsafe extern "C" fn send_data(
    endpoint: &Endpoint,
    buffer: *const u8,
    length: usize,
    descriptor: Descriptor,
    data: u64,
    to: u64,
    tag: u64,
    context: Context,
) -> isize {
    // SAFETY: the buffer is lent until the operation completes.
    status(|| unsafe {
        let label = Label::tagged(tag).with_data(data);
        endpoint.send(span(buffer, length, descriptor).into(), to, label, context, None)
    })
}

unsafe extern "C" fn send_vector(
    endpoint: &Endpoint,
    first: *const iovec,
    descriptors: *const Descriptor,
    count: usize,
    to: u64,
    tag: u64,
    context: Context,
) -> isize {
    // SAFETY: the buffer is lent until the operation completes.
    status(|| unsafe {
        endpoint.send(gather(first, descriptors, count)?, to, Label::tagged(tag), context, None)
    })
}

unsafe extern "C" fn send_message(
    endpoint: &Endpoint,
    message: &fi_msg_tagged,
    flags: u64,
) -> isize {
    // SAFETY: the buffer is lent until the operation completes.
    status(|| unsafe {
        let (buffer, label) =
            (gather(message.msg_iov, message.desc, message.iov_count)?, Label::tagged(message.tag));
        endpoint.send_with(buffer, message.addr, label, message.data, message.context, flags)
    })
}

unsafe extern "C" fn inject(
    endpoint: &Endpoint,
    buffer: *const u8,
    length: usize,
    to: u64,
    tag: u64,
) -> isize {
    // SAFETY: the buffer is readable during the call.
    status(|| unsafe { endpoint.inject(span(buffer, length, UNDESCRIBED), to, Label::tagged(tag)) })
}

unsafe extern "C" fn inject_data(
    endpoint: &Endpoint,
    buffer: *const u8,
    length: usize,
    data: u64,
    to: u64,
    tag: u64,
) -> isize {
    // SAFETY: the buffer is readable during the call.
    status(|| unsafe {
        endpoint.inject(span(buffer, length, UNDESCRIBED), to, Label::tagged(tag).with_data(data))
    })
}

unsafe extern "C" fn receive(
    endpoint: &Endpoint,
    buffer: *const u8,
    length: usize,
    descriptor: Descriptor,
    from: u64,
    tag: u64,
    ignore: u64,
    context: Context,
) -> isize {
    // SAFETY: the buffer is lent until the operation completes.
    status(|| unsafe {
        let selector = Label::tagged(tag).selector(ignore);
        post(endpoint, span(buffer, length, descriptor).into(), from, selector, context, None)
    })
}

unsafe extern "C" fn receive_vector(
    endpoint: &Endpoint,
    first: *const iovec,
    descriptors: *const Descriptor,
    count: usize,
    from: u64,
    tag: u64,
    ignore: u64,
    context: Context,
) -> isize {
    // SAFETY: the buffer is lent until the operation completes.
    status(|| unsafe {
        let selector = Label::tagged(tag).selector(ignore);
        post(endpoint, gather(first, descriptors, count)?, from, selector, context, None)
    })
}

unsafe extern "C" fn receive_message(
    endpoint: &Endpoint,
    message: &fi_msg_tagged,
    flags: u64,
) -> isize {
    // SAFETY: the buffer is lent until the operation completes, and the context of a claim is an
    // `fi_context` that is ours from the peek to the receive.
    status(|| unsafe {
        allow(
            flags,
            FI_COMPLETION | FI_MORE | FI_PEEK | FI_CLAIM | FI_DISCARD | FI_REMOTE_CQ_DATA,
        )?;
        let &fi_msg_tagged { addr, context, .. } = message;
        let selector = Label::tagged(message.tag).selector(message.ignore);
        let buffer = || gather(message.msg_iov, message.desc, message.iov_count);
        if flags & (FI_PEEK | FI_CLAIM | FI_DISCARD) == 0 {
            return post(endpoint, buffer()?, addr, selector, context, Some(flags));
        }
        require(flags & FI_CLAIM == 0 || context != 0, FI_EINVAL)?;
        let mut state = endpoint.enter();
        let entry = Entry::new(
            context,
            FI_TAGGED | FI_RECV | state.receive.flags(Some(flags)) & FI_COMPLETION,
        );
        if flags & FI_PEEK != 0 {
            let selector = state.direct(selector, addr)?;
            return state.peek(selector, entry, flags);
        }
        require(flags & FI_CLAIM != 0, FI_EBADFLAGS)?;
        let claim = claim_in(context).read();
        match flags & FI_DISCARD {
            0 => state.post_claimed(claim, buffer()?, context, entry.flags),
            _ => state.discard(claim, entry),
        }
    })
}

/// # Safety
/// The buffer is writable until the receive completes.
#[inline(always)]
unsafe fn post(
    endpoint: &Endpoint,
    buffer: Buffer,
    from: u64,
    selector: Selector,
    context: Context,
    given: Option<u64>,
) -> Result {
    let state = &mut *endpoint.enter();
    let flags = FI_TAGGED | state.receive.flags(given) & FI_COMPLETION;
    // SAFETY: the caller's promise.
    unsafe { state.post(state.direct(selector, from)?, buffer, context, flags) }
}

/// Where a claim waits in the program's `fi_context`.
fn claim_in(context: Context) -> *mut Claim {
    ptr::with_exposed_provenance_mut(context)
}

impl State {
    /// Reports the message that `selector` would match, and claims or discards it if `flags` say so.
    ///
    /// # Safety
    /// Under `FI_CLAIM`, the entry's context is a writable `fi_context`.
    unsafe fn peek(&mut self, selector: Selector, mut entry: Entry, flags: u64) -> Result {
        self.engine.progress();
        let found = match flags & (FI_CLAIM | FI_DISCARD) {
            0 => self.engine.probe(selector)?,
            _ => match self.engine.claim(selector)? {
                Some((claim, _)) if flags & FI_DISCARD != 0 => return self.discard(claim, entry),
                Some((claim, envelope)) => {
                    // SAFETY: the caller's promise.
                    unsafe { claim_in(entry.context).write(claim) };
                    Some(envelope)
                }
                None => None,
            },
        };
        match found {
            Some(envelope) => {
                describe(&mut entry, &envelope);
                self.report(entry);
            }
            None => self.report_failure(entry, Failure::new(FI_ENOMSG)),
        }
        Ok(())
    }

    fn discard(&mut self, claim: Claim, entry: Entry) -> Result {
        let nothing = Span::of(&[]).into();
        // SAFETY: nothing is lent.
        unsafe { self.post_claimed(claim, nothing, entry.context, entry.flags | FI_DISCARD) }
    }
}
