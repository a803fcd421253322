//! Nonblocking calls on buffers that the caller keeps alive, for bindings to other languages.

use halyard_hal::lock::RawMutex;
use halyard_hal::{
    Buffer, Claim, Envelope, MatchedQueue, Peer, RequestId, Result, Selector, SendMode, Tag,
};

use super::{Endpoint, Inner, Request};
use crate::engine::Engine;

impl<L: RawMutex> Endpoint<L> {
    /// [`Endpoint::start_send`] from any buffer, in any mode. `context` comes back with the result.
    /// `announce` is given the request before any other thread can take that result.
    ///
    /// # Safety
    /// The buffer stays readable and unchanged until the result is taken or the endpoint closes.
    /// `announce` does not use the endpoint.
    #[inline(always)]
    pub unsafe fn start_send_raw(
        &self,
        peer: Peer,
        tag: Tag,
        buffer: Buffer,
        mode: SendMode,
        context: u64,
        announce: impl FnOnce(Request),
    ) -> Result<Request> {
        let envelope = Envelope::new(peer, tag, buffer.len());
        self.start_lent(
            Some(envelope),
            context,
            announce,
            #[inline(always)]
            // SAFETY: the caller's promise.
            |engine, word| unsafe { engine.send(peer, tag, buffer, mode, word) },
        )
    }

    /// [`Endpoint::start_receive`] into any buffer. The rest is as for [`Endpoint::start_send_raw`].
    ///
    /// # Safety
    /// The buffer stays writable and otherwise unused until the result is taken or the endpoint
    /// closes. `announce` does not use the endpoint.
    #[inline(always)]
    pub unsafe fn start_receive_raw(
        &self,
        selector: Selector,
        buffer: Buffer,
        context: u64,
        announce: impl FnOnce(Request),
    ) -> Result<Request> {
        self.start_lent(
            None,
            context,
            announce,
            #[inline(always)]
            // SAFETY: the caller's promise.
            |engine, word| unsafe { engine.receive(selector, buffer, word).map(Some) },
        )
    }

    /// [`Endpoint::start_receive_claimed`] into any buffer.
    ///
    /// # Safety
    /// As for [`Endpoint::start_receive_raw`].
    pub unsafe fn start_receive_claimed_raw(
        &self,
        claim: Claim,
        buffer: Buffer,
        context: u64,
        announce: impl FnOnce(Request),
    ) -> Result<Request> {
        // SAFETY: the caller's promise.
        self.start_lent(None, context, announce, |engine, word| unsafe {
            engine.receive_claimed(claim, buffer, word).map(Some)
        })
    }

    #[inline(always)]
    fn start_lent(
        &self,
        envelope: Option<Envelope>,
        context: u64,
        announce: impl FnOnce(Request),
        post: impl FnOnce(&mut Engine, u64) -> Result<Option<RequestId>>,
    ) -> Result<Request> {
        let Inner { engine, operations, .. } = &mut *self.shared.lock();
        let handle = operations.start(
            Some(Vec::new()),
            envelope,
            context,
            #[inline(always)]
            |word| post(engine, word),
        );
        handle.map(|handle| Request(handle.0)).inspect(|&request| announce(request))
    }
}
