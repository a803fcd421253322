//! What the engine keeps for each peer.

use std::collections::VecDeque;

use halyard_hal::{Error, Peer, Reach, Transfer};
use halyard_select::Lane;

use super::State;
use super::flow::Throttle;
use super::report::Traffic;
use super::turns::Turns;
use super::wire::{Frame, MAX_EAGER};

/// The backend that carries a peer's frames.
#[derive(Clone, Copy)]
pub struct Route {
    pub lane: Lane,
    pub reach: Reach,
}

/// The eager message of which more frames are due.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Assembling {
    #[default]
    Nothing,
    /// Into this receive.
    Receive(u32),
    /// Into this unexpected message.
    Message(u32),
}

#[derive(Default)]
pub struct Link {
    /// A shorter message may leave at once as one frame. It is 0 while anything must go first.
    pub express_below: usize,
    /// What may still be sent before we must listen for a throttle.
    pub allowance: usize,
    pub route: Option<Route>,
    pub traffic: Traffic,
    pub dialled: bool,
    /// Why nothing more can be received from it.
    pub lost: Option<Error>,
    /// Why nothing more can be sent to it.
    pub deaf: Option<Error>,
    pub assembling: Assembling,
    /// The active message of which more frames are due.
    pub active: Vec<u8>,

    /// Frames of our own, which go first.
    pub notices: VecDeque<Frame>,
    /// Sends that have not yet put their whole eager message or their offer out, in send order.
    pub queue: Turns,
    /// Fetched sends and active messages, which no throttle holds.
    pub streams: VecDeque<u32>,
    /// Gets of offered payloads that the backend has had no room for.
    pub gets: VecDeque<Transfer>,
    /// Whether it is in [`State::backlogged`].
    pub backlogged: bool,

    /// What it has asked of us.
    pub throttle: Throttle,
    /// What we have asked of it.
    pub throttled: Throttle,
    /// Headers that it may send over the budget before we look again for a reason to allow that.
    pub excused: usize,
}

impl Link {
    pub fn is_drained(&self) -> bool {
        self.notices.is_empty()
            && self.queue.is_empty()
            && self.streams.is_empty()
            && self.gets.is_empty()
    }

    /// Keeps `express_below` true. Call it after changing the route, the queue or the throttle.
    pub fn refresh(&mut self) {
        let clear = self.queue.is_empty() && self.throttle == Throttle::Open && self.deaf.is_none();
        let limit = |Route { reach, .. }| reach.min_piece.min(reach.eager_limit).min(MAX_EAGER) + 1;
        self.express_below = self.route.filter(|_| clear).map_or(0, limit);
    }
}

/// Links by peer. A peer has none before its first use, and after its removal.
#[derive(Default)]
pub struct Links(Vec<Option<Box<Link>>>);

impl Links {
    #[inline(always)]
    pub fn get(&mut self, peer: Peer) -> Option<&mut Link> {
        self.0.get_mut(peer.index())?.as_deref_mut()
    }

    pub fn peek(&self, peer: Peer) -> Option<&Link> {
        self.0.get(peer.index())?.as_deref()
    }

    pub fn remove(&mut self, peer: Peer) -> Option<Box<Link>> {
        self.0.get_mut(peer.index())?.take()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Peer, &Link)> {
        (0..).zip(&self.0).filter_map(|(n, link)| Some((Peer::from_number(n), link.as_deref()?)))
    }

    /// The link of a peer with an operation pending, which is what keeps it from being removed.
    #[inline]
    pub fn of(&mut self, peer: Peer) -> &mut Link {
        self.get(peer).expect("a peer's operations end before its link does")
    }
}

impl State {
    /// The peer's link, made now if the service thread knows the peer and we did not yet.
    #[inline(always)]
    pub(super) fn meet(&mut self, peer: Peer) -> Option<&mut Link> {
        if self.links.get(peer).is_none() {
            self.add_link(peer);
        }
        self.links.get(peer)
    }

    #[cold]
    fn add_link(&mut self, peer: Peer) {
        if self.service.knows(peer) {
            let links = &mut self.links.0;
            links.resize_with(links.len().max(peer.index() + 1), || None);
            links[peer.index()] = Some(Box::default());
        }
    }

    /// Has progress send what the peer's link holds.
    #[inline]
    pub(super) fn mark_backlogged(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.links.of(peer).backlogged, true) {
            self.backlogged.push(peer);
        }
        self.chores = true;
    }

    /// Queues a frame of our own.
    pub(super) fn notify(&mut self, peer: Peer, frame: Frame) {
        if let Some(link) = self.links.get(peer).filter(|link| link.lost.is_none()) {
            link.notices.push_back(frame);
            self.mark_backlogged(peer);
        }
    }
}
