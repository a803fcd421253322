//! What the engine counts, and the names under which it reports that.

use halyard_select::Lane;

use super::Engine;
use crate::Statistics;
use crate::one_sided::Path;

#[derive(Clone, Copy, Default)]
pub struct Tally {
    messages: u64,
    bytes: u64,
}

impl Tally {
    #[inline(always)]
    pub fn count(&mut self, length: usize) {
        self.messages += 1;
        self.bytes = self.bytes.wrapping_add(length as u64);
    }
}

/// The messages exchanged with one peer, or with several.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub sent: Tally,
    pub received: Tally,
}

impl Traffic {
    pub fn messages(self) -> u64 {
        self.sent.messages + self.received.messages
    }

    fn add(&mut self, other: Self) {
        for (sum, part) in [(&mut self.sent, other.sent), (&mut self.received, other.received)] {
            sum.messages += part.messages;
            sum.bytes = sum.bytes.wrapping_add(part.bytes);
        }
    }
}

/// `docs/statistics.md` says what each means.
#[derive(Default)]
pub struct Counters {
    /// With peers that are gone.
    past: Vec<(Lane, Traffic)>,
    pub unexpected: u64,
    pub rendezvous: u64,
    pub bytes_read: u64,
    pub bytes_streamed: u64,
    pub reads_refused: u64,
    pub payloads_deferred: u64,
    pub senders_held: u64,
    pub headers_over_budget: u64,
    pub undelivered: u64,
    /// Peers that were lost. It is not reported.
    pub losses: u64,
}

impl Counters {
    pub fn absorb(&mut self, lane: Lane, traffic: Traffic) {
        match self.past.iter_mut().find(|(other, _)| *other == lane) {
            Some((_, sum)) => sum.add(traffic),
            None => self.past.push((lane, traffic)),
        }
    }
}

impl Engine {
    /// A count that rises whenever the answer to a probe may change.
    pub(crate) fn sightings(&self) -> u64 {
        self.state.counters.unexpected + self.state.counters.losses
    }

    /// The endpoint's counters so far.
    pub fn statistics(&self) -> Statistics {
        let (state, counters) = (&self.state, &self.state.counters);
        let mut statistics = Statistics::default();
        for (name, lane) in self.backends.lanes() {
            let live =
                state.links.iter().filter_map(|(_, link)| Some((link.route?.lane, link.traffic)));
            let mut sum = Traffic::default();
            for (_, traffic) in live.chain(counters.past.iter().copied()).filter(|it| it.0 == lane)
            {
                sum.add(traffic);
            }
            let mut report =
                |counter: &str, value| statistics.add(&format!("backends.{name}.{counter}"), value);
            report("messages_sent", sum.sent.messages);
            report("bytes_sent", sum.sent.bytes);
            report("messages_received", sum.received.messages);
            report("bytes_received", sum.received.bytes);
            self.backends.counters(lane, &mut report);
        }
        for (name, value) in [
            ("matching.unexpected", counters.unexpected),
            (
                "matching.linear_searches",
                state.posted.linear_searches + state.unexpected.linear_searches,
            ),
            ("rendezvous.messages", counters.rendezvous),
            ("rendezvous.bytes_read", counters.bytes_read),
            ("rendezvous.bytes_streamed", counters.bytes_streamed),
            ("rendezvous.reads_refused", counters.reads_refused),
            ("flow.payloads_deferred", counters.payloads_deferred),
            ("flow.senders_held", counters.senders_held),
            ("flow.headers_over_budget", counters.headers_over_budget),
            ("flow.undelivered", counters.undelivered),
        ] {
            statistics.add(name, value);
        }
        for (name, value) in state.gpu.counters() {
            statistics.add(&format!("cuda.{name}"), value);
        }
        for &path in Path::ALL {
            let traffic = self.domain.traffic(path);
            statistics.add(&format!("one_sided.{}.operations", path.name()), traffic.operations);
            statistics.add(&format!("one_sided.{}.bytes", path.name()), traffic.bytes);
        }
        statistics
    }
}
