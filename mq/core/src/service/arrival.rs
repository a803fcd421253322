//! The answering side of first contact.
//!
//! Until a caller has proved the secret, only its opening and its proof are read.

use std::io;
use std::time::Instant;

use halyard_hal::{Contact, Peer};
use zerocopy::IntoBytes;

use super::directory::Admission;
use super::line::Line;
use super::wire::{Challenge, Hello, Nonce, Opening, Proof, Reply, Role, Text, VERSION};
use super::{News, Shared, system};
use crate::Address;

const MALFORMED: &str = "it found our hello malformed";

enum Stage {
    ReadOpening,
    ReadProof(Nonce),
    ReadHello,
    SendReply(Box<Hello>),
}

/// A connection that has been accepted and not yet answered.
pub(super) struct Arrival {
    pub line: Line,
    pub since: Instant,
    stage: Stage,
}

fn rejected(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}

impl Arrival {
    pub fn new(line: Line) -> Self {
        Self { line, since: Instant::now(), stage: Stage::ReadOpening }
    }

    /// Whether the caller may yet turn out to be anybody on the network.
    pub fn is_stranger(&self) -> bool {
        !self.line.local && matches!(self.stage, Stage::ReadOpening | Stage::ReadProof(_))
    }

    /// The hello of a caller that has proved the secret, or `WouldBlock` until that has come.
    /// `None` is an inquiry, which needs no secret but only our own user can make.
    pub fn hear(&mut self, shared: &Shared) -> io::Result<Option<Hello>> {
        loop {
            self.stage = match &self.stage {
                Stage::ReadOpening => match self.line.receive::<Opening>()? {
                    opening if opening.is_inquiry() && self.line.is_our_users() => return Ok(None),
                    opening => Stage::ReadProof(self.challenge(shared, &opening)?),
                },
                Stage::ReadProof(nonce) => {
                    if !self.line.receive::<Proof>()?.holds(&shared.address, Role::Dialler, nonce) {
                        return Err(rejected("it does not know the secret"));
                    }
                    Stage::ReadHello
                }
                Stage::ReadHello => Stage::SendReply(Box::new(self.line.receive()?)),
                Stage::SendReply(hello) => return Ok(Some(Hello::clone(hello))),
            };
        }
    }

    /// Answers an opening, and gives the nonce that the caller's proof must be for.
    fn challenge(&mut self, shared: &Shared, theirs: &Opening) -> io::Result<Nonce> {
        if !theirs.is_halyard() {
            return Err(rejected("it does not speak Halyard's protocol"));
        }
        let ours = Opening::new(system::random()?);
        if theirs.version != VERSION {
            let why = super::version_mismatch(theirs);
            halyard_config::warn_once!("refused a connection: {why}");
            self.line.send(&ours, None)?;
            return Err(rejected(why));
        }
        let challenge = Challenge {
            id: shared.address.id().into(),
            proof: Proof::new(&shared.address, Role::Acceptor, &theirs.nonce),
            backends: Text::new(&shared.backend_names()),
        };
        self.line.send(&[ours.as_bytes(), challenge.as_bytes()].concat()[..], None)?;
        Ok(ours.nonce)
    }

    /// Sends a reply that carries no card.
    pub fn reply(&mut self, shared: &Shared, verdict: u8, reason: &str) -> io::Result<()> {
        self.line.send(&Reply::new(verdict, reason, shared.introduction.clone()), None)
    }

    /// Answers a request for a link from `address`, and gives the peer that is now linked.
    pub fn link(
        &mut self,
        shared: &Shared,
        address: &Address,
        hello: &Hello,
    ) -> io::Result<Option<Peer>> {
        let (backend, contact) = match self.check(shared, hello) {
            Ok(checked) => checked,
            Err(why) => return self.reply(shared, Reply::REFUSED, &why).map(|()| None),
        };
        // The engine takes news under this lock, so no backend writes to the socket before we do.
        shared.update(|directory| {
            let peer = match directory.admit(address, contact.known_as) {
                Admission::Welcome(peer) => peer,
                Admission::Crossed => return self.reply(shared, Reply::CROSSED, "").map(|()| None),
                Admission::Refused(why) => {
                    return self.reply(shared, Reply::REFUSED, &why.to_string()).map(|()| None);
                }
            };
            // An engine that gets a frame from this peer must find that there is news.
            shared.promise_news();
            self.accept(shared, peer, backend)?;
            directory.welcome(peer, address);
            directory.link(peer, backend, contact, hello.introduction.whereabouts());
            if let Err(cause) = shared.watch_link(peer, &self.line) {
                directory.lose(peer, &format!("cannot be watched: {cause}"));
            }
            Ok(Some(peer))
        })
    }

    /// Answers a request for a rail from `address`.
    pub fn rail(&mut self, shared: &Shared, address: &Address, hello: &Hello) -> io::Result<()> {
        let (backend, contact) = self.check(shared, hello).map_err(rejected)?;
        shared.update(|directory| {
            let peer =
                directory.find(address).filter(|&it| directory.is_linked(it, contact.known_as));
            let Some(peer) = peer else {
                return self.reply(shared, Reply::REFUSED, "it has hung up");
            };
            shared.watch_link(peer, &self.line)?;
            self.accept(shared, peer, backend)?;
            directory.news.push(News::Rail { peer, backend, contact });
            Ok(())
        })
    }

    /// Answers a request for a side channel, and says whether it is granted.
    pub fn channel(&mut self, shared: &Shared, hello: &Hello) -> io::Result<bool> {
        match self.backend(shared, hello) {
            Ok(_) => self.reply(shared, Reply::ACCEPTED, "").map(|()| true),
            Err(why) => self.reply(shared, Reply::REFUSED, &why).map(|()| false),
        }
    }

    fn accept(&mut self, shared: &Shared, peer: Peer, backend: usize) -> io::Result<()> {
        let card = &shared.offerings[backend].card;
        let reply = Reply::new(Reply::ACCEPTED, "", shared.introduction.to(peer, card));
        self.line.send(&reply, Some(card))
    }

    fn check(&self, shared: &Shared, hello: &Hello) -> Result<(usize, Contact), String> {
        let backend = self.backend(shared, hello)?;
        Ok((backend, self.line.contact(&hello.introduction).ok_or(MALFORMED)?))
    }

    /// The offering that `hello` asks for, if this connection may have it.
    fn backend(&self, shared: &Shared, hello: &Hello) -> Result<usize, String> {
        if self.line.descriptor_dropped {
            return Err("it has too many open files; raise its limit (ulimit -n)".into());
        }
        let name = hello.backend.read();
        let mut offerings = shared.offerings.iter();
        let backend = offerings.position(|it| it.name == name && it.network != self.line.local);
        let backend = backend.ok_or(MALFORMED)?;
        shared.offerings[backend].tolerate().map_err(|error| {
            halyard_config::warn_once!("refused a connection: {error}");
            format!("at its end, {error}")
        })?;
        Ok(backend)
    }
}
