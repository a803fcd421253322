//! The engine's answer when it is asked what it waits for.

use std::time::Instant;

use halyard_hal::{Envelope, Result, Selector, Tag};

use super::ages::{Ages, Numbers, Series};
use super::flow::Throttle;
use super::receive::Body;
use super::send::{Send, Stage};
use super::{Engine, State};
use crate::service::{Entry, Survey};

/// What the engine keeps only so that it can answer.
#[derive(Default)]
pub struct Books {
    pub ages: Ages,
    probe: Option<Probe>,
    describe_tag: Option<fn(Tag, Tag) -> String>,
}

/// The last probe, which found nothing.
struct Probe {
    selector: Selector,
    /// Beats since it was last made.
    beats: u32,
    /// When it was first known to be repeated.
    since: Option<Instant>,
}

impl Engine {
    /// Has `halyard inspect` show tags in a face's own terms. `describe` is given a tag and the bits
    /// of it that are ignored.
    #[doc(hidden)]
    pub fn describe_tags_with(&mut self, describe: fn(Tag, Tag) -> String) {
        self.state.books.describe_tag = Some(describe);
    }
}

impl State {
    #[cold]
    pub(super) fn obey_summons(&mut self) {
        let summons = self.service.take_summons();
        if summons.beat {
            self.books.probe.take_if(|probe| probe.beats > 0);
            self.books.probe.iter_mut().for_each(|probe| probe.beats += 1);
        }
        if summons.beat || summons.question.is_some() {
            self.mark_time();
        }
        if let Some(question) = summons.question {
            let activity = self.activity();
            let describe_tag = self.books.describe_tag;
            let mut survey = Survey { activity, describe_tag, ..Survey::default() };
            if question.wants_details(activity) {
                self.survey(&mut survey);
            }
            self.service.answer(survey);
        }
    }

    /// [`State::find_message`], for a caller who may be spinning on it.
    #[inline]
    pub(super) fn probe_for(&mut self, selector: Selector) -> Result<Option<u32>> {
        let found = self.find_message(selector);
        match (&found, &mut self.books.probe) {
            (Ok(None), Some(probe)) if probe.selector == selector => probe.beats = 0,
            (Ok(None), probe) => *probe = Some(Probe { selector, beats: 0, since: None }),
            (_, probe) => *probe = None,
        }
        found
    }

    pub(super) fn mark_time(&mut self) {
        let (now, numbers) = (Instant::now(), self.numbers());
        self.books.ages.mark(now, numbers);
        self.books.probe.iter_mut().for_each(|probe| _ = probe.since.get_or_insert(now));
    }

    fn numbers(&self) -> Numbers {
        [self.posted.last_number(), self.unexpected.last_number(), self.books.ages.moving]
    }

    /// A number that changes whenever an operation begins or a message moves.
    fn activity(&self) -> u64 {
        let messages = self.links.iter().map(|(_, link)| link.traffic.messages());
        let rest =
            [self.counters.bytes_read, self.counters.bytes_streamed, self.sends.len() as u64];
        messages.chain(self.numbers()).chain(rest).fold(0, |sum, it| sum.rotate_left(7) ^ it)
    }

    fn survey(&self, survey: &mut Survey) {
        let now = Instant::now();
        let age = |series, number| self.books.ages.of(series, number, now);
        let wanted = |kind, selector, number, age| Entry {
            kind,
            selector,
            length: None,
            state: "no message has matched",
            number,
            age,
        };
        let message = |kind, Envelope { peer, tag, length, .. }, state, series, number| Entry {
            length: Some(length),
            state,
            ..wanted(kind, Selector::tag(tag).from(peer), number, age(series, number))
        };
        for (_, entry) in self.posted.iter() {
            let age = age(Series::Posted, entry.age);
            survey.pending.push(wanted("receive", entry.pattern.selector(), entry.age, age));
        }
        for receive in self.receives.find_all(|_| true).into_iter().map(|it| &self.receives[it]) {
            let (envelope, state) = (receive.envelope(), "matched; the payload is due");
            survey.pending.push(message(
                "receive",
                envelope,
                state,
                Series::Moving,
                receive.number,
            ));
        }
        for send in self.sends.find_all(|_| true).into_iter().map(|it| &self.sends[it]) {
            let state = self.state_of(send);
            survey.pending.push(message("send", send.envelope, state, Series::Moving, send.number));
        }
        if let Some(Probe { selector, since: Some(since), .. }) = self.books.probe {
            survey.pending.push(wanted("probe", selector, 0, now - since));
        }
        for index in self.messages.find_all(|_| true) {
            let state = match &self.messages[index] {
                kept if kept.claimed => "claimed by a probe",
                kept if matches!(kept.body, Body::Offer(_)) => "its sender waits for a receive",
                _ => "no receive has matched",
            };
            let (envelope, number) = (self.envelope(index), self.unexpected.number(index));
            survey.unexpected.push(message("message", envelope, state, Series::Unexpected, number));
        }
        for (peer, link) in self.links.iter() {
            match link.throttled {
                Throttle::Open => {}
                Throttle::HeadersOnly => survey.held.push((peer, "payloads")),
                Throttle::Held => survey.held.push((peer, "messages")),
            }
            survey.lost.extend(link.lost.clone().map(|error| (peer, error)));
        }
    }

    fn state_of(&self, send: &Send) -> &'static str {
        let link = self.links.peek(send.envelope.peer);
        match send.stage {
            _ if link.is_none_or(|link| link.route.is_none()) => "connecting",
            Stage::Queued(_) if link.is_some_and(|link| link.throttle == Throttle::Held) => {
                "held back by the receiver"
            }
            Stage::Queued(_) | Stage::Eager => "the way is full",
            Stage::Offered => "no receive has matched",
            Stage::Active { .. } => "an active message; the way is full",
            _ => "matched; the payload is on its way",
        }
    }
}
