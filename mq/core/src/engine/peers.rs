//! A peer's life: added, dialled on first use, linked, then lost or removed.
//!
//! What a peer sent before it was lost is delivered first. Then each operation that needs it fails.

use halyard_hal::{Card, Contact, Error, ErrorKind, Peer, Result};
use halyard_select::Lane;

use super::link::{Link, Route};
use super::{Engine, State, invalid};
use crate::Address;
use crate::service::News;

/// The number by which every endpoint knows itself.
const THIS: Peer = Peer::from_number(0);

impl Engine {
    /// The peer at `address`. Nothing is sent until an operation names it.
    pub fn add_peer(&mut self, address: &Address) -> Result<Peer> {
        self.state.service.add_peer(address)
    }

    /// Forgets `peer` at once: its pending operations fail, and its unreceived messages go.
    pub fn remove_peer(&mut self, peer: Peer) -> Result<()> {
        if peer == THIS {
            return Err(invalid("an endpoint cannot remove itself"));
        }
        // Its link may be in the news, and the backend must know of it to free what it holds.
        self.take_news();
        self.state.meet(peer).ok_or_else(|| unknown(peer))?;
        self.state.fail(peer, Error::new(ErrorKind::PeerLost, "it was removed"));
        self.detach_failed();
        self.state.discard_messages_from(peer);
        self.state.actives.retain(|message| message.source != peer);
        self.state.links.remove(peer);
        self.state.service.forget(peer);
        Ok(())
    }

    /// Starts connecting to `peer` if that has not begun, and says whether it is done.
    pub fn connect(&mut self, peer: Peer) -> Result<bool> {
        Ok(self.state.dial_to_hear(peer)?.route.is_some())
    }

    /// The address of `peer`, which may be one that dialled in.
    pub fn address_of(&self, peer: Peer) -> Option<Address> {
        self.state.service.address_of(peer)
    }

    /// The name of the backend that carries `peer`, once it is connected.
    pub fn backend_of(&mut self, peer: Peer) -> Option<&str> {
        let route = self.state.links.get(peer)?.route?;
        self.backends.lanes().find(|&(_, lane)| lane == route.lane).map(|(name, _)| name)
    }

    /// The longest message that goes to `peer` without waiting for its receive, once connected.
    #[doc(hidden)]
    pub fn eager_limit(&mut self, peer: Peer) -> Option<usize> {
        Some(self.state.links.get(peer)?.route?.reach.eager_limit)
    }

    /// Changes that limit, if `peer` is connected. It is kept below 16 MiB.
    #[doc(hidden)]
    pub fn set_eager_limit(&mut self, peer: Peer, limit: usize) {
        if let Some(link) = self.state.links.get(peer)
            && let Some(route) = &mut link.route
        {
            route.reach.eager_limit = limit.min(super::wire::MAX_EAGER);
            link.refresh();
        }
    }

    /// Whether nothing is waiting here to leave for `peer`.
    #[doc(hidden)]
    pub fn is_drained(&mut self, peer: Peer) -> bool {
        self.state.links.get(peer).is_none_or(|link| link.is_drained())
    }

    /// The peers that have died, closed or failed and are not yet removed, each with the cause.
    pub fn lost_peers(&self) -> impl Iterator<Item = (Peer, &Error)> {
        self.state.links.iter().filter_map(|(peer, link)| Some((peer, link.lost.as_ref()?)))
    }

    pub(super) fn link_to_self(&mut self) {
        if self.backends.lanes().any(|(_, lane)| lane == Lane::Loopback) {
            let contact = Contact::new(Card::default(), THIS, None);
            self.attach(THIS, Lane::Loopback, contact);
        } else if let Some(link) = self.state.meet(THIS) {
            let message =
                "an endpoint reaches itself only by \"self\"; add that to HALYARD_BACKENDS";
            link.dialled = true;
            link.deaf = Some(Error::new(ErrorKind::Unreachable, message));
        }
    }

    #[cold]
    pub(super) fn take_news(&mut self) -> bool {
        let news = self.state.service.take_news();
        let any = !news.is_empty();
        for news in news {
            match news {
                News::Linked { peer, backend, contact } => {
                    self.attach(peer, self.offered[backend], contact);
                }
                News::Rail { peer, backend, contact } => {
                    self.add_rail(peer, self.offered[backend], contact)
                }
                News::Lost { peer, error } if self.state.meet(peer).is_some() => {
                    self.detach(peer);
                    self.state.gpu.take_all_back(peer);
                    self.state.mark_lost(peer, error);
                }
                News::Lost { .. } => {}
                News::Reminder => self.state.gpu.sweep(),
            }
        }
        any
    }

    fn attach(&mut self, peer: Peer, lane: Lane, contact: Contact) {
        if lane == Lane::Loopback || contact.process == Some(self.process) {
            self.state.gpu.add_kin(peer);
        }
        let Some(link) = self.state.meet(peer) else { return };
        link.dialled = true;
        match self.backends.attach(lane, peer, contact) {
            Ok(reach) => {
                link.route = Some(Route { lane, reach });
                link.refresh();
                if link.lost.is_some() {
                    self.state.failures.push(peer);
                }
                self.state.mark_backlogged(peer);
            }
            Err(error) => self.state.fail(peer, error),
        }
    }

    fn add_rail(&mut self, peer: Peer, lane: Lane, contact: Contact) {
        if self.state.links.get(peer).is_some_and(|link| link.route.is_some())
            && let Err(error) = self.backends.attach(lane, peer, contact)
        {
            self.state.fail(peer, error);
        }
    }

    /// Takes the peer's last frames from its backend.
    fn detach(&mut self, peer: Peer) {
        if let Some(Route { lane, .. }) = self.state.links.of(peer).route {
            self.backends.detach(lane, peer, &mut self.state);
            let link = self.state.links.of(peer);
            link.route = None;
            link.refresh();
            self.state.counters.absorb(lane, std::mem::take(&mut link.traffic));
        }
    }

    pub(super) fn detach_failed(&mut self) -> bool {
        let any = !self.state.failures.is_empty();
        while let Some(peer) = self.state.failures.pop() {
            let Some(error) = self.state.links.get(peer).and_then(|link| link.lost.clone()) else {
                continue;
            };
            // First, so that it knows not to trust what it reads of the buffers freed below.
            self.state.service.hang_up(peer);
            self.detach(peer);
            self.state.fail_sends(peer, &error);
            self.state.fail_receives(peer, &error);
            self.state.gpu.forget(peer);
            let link = self.state.links.of(peer);
            let Link { lost, deaf, .. } = std::mem::take(link);
            *link = Link { lost, deaf, dialled: true, ..Link::default() };
            self.state.backlogged.retain(|&other| other != peer);
        }
        any
    }
}

impl State {
    /// The peer's link, with a connection begun if it had none.
    #[inline]
    pub(super) fn dial(&mut self, peer: Peer) -> Result<&mut Link> {
        let link = self.meet(peer).ok_or_else(|| unknown(peer))?;
        if !std::mem::replace(&mut link.dialled, true) {
            if self.closing {
                self.fail(peer, super::close::closed());
            } else {
                self.service.dial(peer);
            }
        }
        Ok(self.links.of(peer))
    }

    /// Like [`State::dial`], but an error if nothing more can come from `peer`.
    #[cold]
    pub(super) fn dial_to_hear(&mut self, peer: Peer) -> Result<&mut Link> {
        let link = self.dial(peer)?;
        // What an endpoint cannot send itself, it will not receive.
        let silent = if peer == THIS { &link.deaf } else { &link.lost };
        silent.clone().map_or(Ok(link), Err)
    }

    /// The error for operations on `peer`, which `cause` ends.
    #[cold]
    pub(super) fn name_in(&self, peer: Peer, cause: &Error) -> Error {
        Error::new(cause.kind(), format_args!("lost {}: {cause}", self.service.describe(peer)))
    }

    /// Stops listening to `peer`, and has progress end its operations.
    #[cold]
    pub(super) fn fail(&mut self, peer: Peer, cause: Error) {
        let error = self.name_in(peer, &cause);
        self.mark_lost(peer, error);
    }

    fn mark_lost(&mut self, peer: Peer, error: Error) {
        let Some(link) = self.meet(peer).filter(|link| link.lost.is_none()) else { return };
        halyard_config::debug!("{error}");
        (link.lost, link.deaf) = (Some(error.clone()), Some(error));
        link.refresh();
        self.counters.losses += 1;
        self.failures.push(peer);
        self.chores = true;
    }
}

#[cold]
fn unknown(peer: Peer) -> Error {
    invalid(format_args!("{peer} was never added to this endpoint, or has been removed"))
}
