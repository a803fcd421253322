//! Bounds the memory that unexpected messages take, without ever stopping a correct program.
//!
//! Past the byte budget, a sender is asked to keep its payloads and send only headers. Past the
//! header budget it is held, unless a receive or probe is waiting that its next messages could
//! match. A sender hears of this only when it polls, so it must poll once in each [`ALLOWANCE`].

use halyard_config::Settings;
use halyard_hal::Peer;

use super::State;
use super::wire::Frame;

/// The [`cost`] that a sender may run up with one peer between polls.
pub const ALLOWANCE: usize = 256 << 10;
/// Headers that an excused sender may send, at the least, before its excuse is checked again.
const EXCUSE: usize = 1024;

/// What a message counts against the allowance.
#[inline(always)]
pub fn cost(length: usize) -> usize {
    length.saturating_add(256)
}

/// What a receiver asks of a sender.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Throttle {
    #[default]
    Open,
    HeadersOnly,
    Held,
}

impl Throttle {
    pub const ALL: [Self; 3] = [Self::Open, Self::HeadersOnly, Self::Held];
}

pub struct Flow {
    /// Memory that the payloads of unexpected messages take.
    pub kept_bytes: usize,
    byte_budget: usize,
    header_budget: usize,
    over_bytes: bool,
    over_headers: bool,
    /// The peers that we may have throttled.
    throttled: Vec<Peer>,
}

impl Flow {
    pub fn new(settings: &Settings) -> Self {
        Self {
            kept_bytes: 0,
            byte_budget: settings.unexpected_bytes,
            header_budget: settings.unexpected_headers,
            over_bytes: false,
            over_headers: false,
            throttled: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn is_over_headers(&self) -> bool {
        self.over_headers
    }

    /// What to ask of a sender that is not to be held.
    fn short_of_holding(&self) -> Throttle {
        if self.over_bytes { Throttle::HeadersOnly } else { Throttle::Open }
    }
}

impl State {
    /// Call it when a message from `sender` has been kept.
    #[inline]
    pub(super) fn check_budgets(&mut self, sender: Peer) {
        let flow = &mut self.flow;
        flow.over_bytes |= flow.kept_bytes > flow.byte_budget;
        flow.over_headers |= self.messages.len() > flow.header_budget;
        if flow.over_bytes || flow.over_headers {
            self.restrain(sender);
        }
    }

    #[cold]
    fn restrain(&mut self, sender: Peer) {
        let link = self.links.of(sender);
        if link.throttled == Throttle::Held {
            return;
        }
        if self.flow.over_headers && link.excused == 0 {
            if !self.awaits(sender) {
                self.counters.senders_held += 1;
                return self.ask(sender, Throttle::Held);
            }
            self.excuse(sender);
        }
        if self.flow.over_headers {
            self.links.of(sender).excused -= 1;
            self.counters.headers_over_budget += 1;
            halyard_config::warn_once!(
                "more than {} messages wait unreceived, and more are let in because a pending \
                 receive or probe may need one of them; see HALYARD_UNEXPECTED_HEADERS",
                self.flow.header_budget
            );
        }
        self.ask(sender, self.flow.short_of_holding());
    }

    fn excuse(&mut self, sender: Peer) {
        // Checking an excuse visits every receive, so it lasts long enough to pay for that.
        self.links.of(sender).excused = EXCUSE + self.posted.len();
    }

    /// Call it when a receive or probe has found no message.
    #[inline(always)]
    pub(super) fn excuse_senders_for(&mut self, source: Option<Peer>) {
        if self.flow.over_headers {
            self.release(move |sender| source.is_none_or(|source| source == sender), true);
        }
    }

    /// Call it when a kept message has gone. Budgets reopen at three quarters, not to flutter.
    #[inline(always)]
    pub(super) fn check_relief(&mut self) {
        if self.flow.over_bytes || self.flow.over_headers {
            self.relieve();
        }
    }

    #[cold]
    fn relieve(&mut self) {
        let flow = &mut self.flow;
        let bytes = flow.over_bytes && flow.kept_bytes <= flow.byte_budget / 4 * 3;
        let headers = flow.over_headers && self.messages.len() <= flow.header_budget / 4 * 3;
        if bytes || headers {
            flow.over_bytes &= !bytes;
            flow.over_headers &= !headers;
            let holding = flow.over_headers;
            self.release(|_| !holding, false);
        }
    }

    /// Stops holding the senders that `chosen` accepts, and asks the rest for no more than needed.
    #[cold]
    fn release(&mut self, chosen: impl Fn(Peer) -> bool, excused: bool) {
        let level = self.flow.short_of_holding();
        let mut throttled = std::mem::take(&mut self.flow.throttled);
        throttled.retain(|&sender| {
            let Some(now) = self.links.get(sender).map(|link| link.throttled) else { return false };
            if now == Throttle::Held && !chosen(sender) {
                return true;
            }
            if now == Throttle::Held && excused {
                self.excuse(sender);
            }
            self.ask(sender, level.min(now));
            level.min(now) != Throttle::Open
        });
        self.flow.throttled = throttled;
    }

    fn ask(&mut self, sender: Peer, level: Throttle) {
        let before = std::mem::replace(&mut self.links.of(sender).throttled, level);
        if before != level {
            if before == Throttle::Open {
                self.flow.throttled.push(sender);
            }
            self.counters.payloads_deferred += u64::from(level == Throttle::HeadersOnly);
            self.notify(sender, Frame::Throttle(level));
        }
    }

    pub(super) fn on_throttle(&mut self, receiver: Peer, level: Throttle) {
        let link = self.links.of(receiver);
        link.throttle = level;
        link.refresh();
        self.mark_backlogged(receiver);
    }
}
