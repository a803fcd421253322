//! Handlers for active messages. They run one at a time, in order of arrival, with no lock held.

use std::collections::HashMap;
use std::sync::Arc;

use halyard_hal::lock::RawMutex;
use halyard_hal::{Peer, Result};

use super::{Endpoint, Inner};
use crate::engine::ActiveMessage;

type Handler<L> = Arc<dyn Fn(&Endpoint<L>, &ActiveMessage) + Send + Sync>;

pub struct Handlers<L: RawMutex> {
    by_number: HashMap<u32, Handler<L>>,
    running: bool,
}

impl<L: RawMutex> Default for Handlers<L> {
    fn default() -> Self {
        Self { by_number: HashMap::new(), running: false }
    }
}

impl<L: RawMutex> Inner<L> {
    #[inline(always)]
    pub(super) fn handler_is_due(&self) -> bool {
        self.engine.peek_active().is_some() && self.due_handler().is_some()
    }

    #[inline(never)]
    fn due_handler(&self) -> Option<&Handler<L>> {
        let number = self.engine.peek_active().filter(|_| !self.handlers.running)?.handler;
        let handler = self.handlers.by_number.get(&number);
        if handler.is_none() {
            halyard_config::warn_once!(
                "active messages are waiting for handler {number} to be set"
            );
        }
        handler
    }
}

impl<L: RawMutex> Endpoint<L> {
    /// Has `handler` run for each active message sent to `number`, during this endpoint's waits,
    /// tests and [`Endpoint::progress`]. It may use the endpoint. A message whose handler is not
    /// set yet waits for that, and so do those behind it.
    pub fn on_active(
        &self,
        number: u32,
        handler: impl Fn(&Self, &ActiveMessage) + Send + Sync + 'static,
    ) {
        let replaced = self.shared.lock().handlers.by_number.insert(number, Arc::new(handler));
        // Only now, since its drop is user code.
        drop(replaced);
    }

    /// Sends a copy of up to 1 MiB to the peer's handler `number`, without waiting.
    pub fn send_active(&self, peer: Peer, number: u32, payload: &[u8]) -> Result<()> {
        self.shared.lock().engine.send_active(peer, number, payload)
    }

    /// Runs the handlers of messages that have arrived, but not of those that arrive meanwhile.
    #[inline(never)]
    pub(super) fn run_handlers(&self) {
        let arrived = self.shared.lock().engine.active_count();
        for _ in 0..arrived {
            let mut inner = self.shared.lock();
            let Some(handler) = inner.due_handler().cloned() else { return };
            inner.handlers.running = true;
            let turn = Turn { endpoint: self, message: inner.engine.next_active() };
            drop(inner);
            if let Some(message) = &turn.message {
                handler(self, message);
            }
        }
    }
}

/// One handler's run. Dropping it lets the next one start, even after a panic.
struct Turn<'a, L: RawMutex> {
    endpoint: &'a Endpoint<L>,
    message: Option<ActiveMessage>,
}

impl<L: RawMutex> Drop for Turn<'_, L> {
    fn drop(&mut self) {
        let mut inner = self.endpoint.shared.lock();
        inner.handlers.running = false;
        if let Some(message) = self.message.take() {
            inner.engine.recycle(message);
        }
    }
}
