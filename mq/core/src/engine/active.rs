//! Active messages: payloads for a numbered handler, which need no receive.
//!
//! The engine only queues them, in each sender's order. A face runs the handlers after unlocking.

use halyard_hal::{Payload, Peer, Result, Tag};

use super::send::Stage;
use super::{Engine, State, invalid};

/// An active message that has arrived.
#[derive(Debug)]
#[non_exhaustive]
pub struct ActiveMessage {
    /// Who sent it.
    pub source: Peer,
    /// The handler that the sender named.
    pub handler: u32,
    /// Its bytes.
    pub payload: Vec<u8>,
}

impl Engine {
    /// Sends a copy of `payload` to the peer's `handler`, queueing it locally if need be.
    pub fn send_active(&mut self, peer: Peer, handler: u32, payload: &[u8]) -> Result<()> {
        let (length, limit) = (payload.len(), Self::MAX_ACTIVE);
        if length > limit {
            return Err(invalid(format_args!(
                "an active message of {length} bytes is over the limit of {limit}"
            )));
        }
        self.prepare_to_send(peer, length)?;
        self.send_copy(peer, Tag::default(), payload.into(), Stage::Active { handler });
        Ok(())
    }

    /// Whether an active message to `peer` is still queued here.
    #[doc(hidden)]
    pub fn has_queued_active(&mut self, peer: Peer) -> bool {
        let State { links, sends, .. } = &mut self.state;
        let is_active = |&send: &u32| matches!(sends[send].stage, Stage::Active { .. });
        links.get(peer).is_some_and(|link| link.streams.iter().any(is_active))
    }

    /// The oldest active message not yet taken.
    #[inline]
    #[doc(hidden)]
    pub fn peek_active(&self) -> Option<&ActiveMessage> {
        self.state.actives.front()
    }

    /// How many active messages are not yet taken.
    #[doc(hidden)]
    pub fn active_count(&self) -> usize {
        self.state.actives.len()
    }

    /// Takes the oldest active message.
    #[inline]
    pub fn next_active(&mut self) -> Option<ActiveMessage> {
        self.state.actives.pop_front()
    }

    /// Takes back the memory of a handled message, so that the next one needs no allocation.
    #[doc(hidden)]
    pub fn recycle(&mut self, message: ActiveMessage) {
        self.state.pool.give(message.payload);
    }
}

impl State {
    /// `None` if the frame breaks the protocol.
    pub(super) fn on_active(
        &mut self,
        source: Peer,
        handler: u32,
        length: usize,
        piece: Payload<'_>,
    ) -> Option<()> {
        let link = self.links.of(source);
        (length <= Engine::MAX_ACTIVE && link.active.len() + piece.len() <= length).then_some(())?;
        if link.active.capacity() == 0 {
            link.active = self.pool.take(length);
        }
        piece.append_to(&mut link.active);
        if link.active.len() == length {
            link.traffic.received.count(length);
            let payload = std::mem::take(&mut link.active);
            self.actives.push_back(ActiveMessage { source, handler, payload });
        }
        Some(())
    }
}
