//! The dialler's half of the handshake, on one connection.
//!
//! Only the first connection whose far end proves the secret gets a hello, so a wrong host at a
//! right address does no harm.

use std::io;

use halyard_config::warn_once;
use halyard_hal::{Error, ErrorKind};
use nix::sys::epoll::EpollFlags;

use super::{Dial, Goal, Outcome};
use crate::service::line::Line;
use crate::service::route::Route;
use crate::service::silence::Stake;
use crate::service::wire::{Challenge, Hello, Nonce, Opening, Proof, Reply, Role, Text, VERSION};
use crate::service::{News, Order, Shared, version_mismatch};

/// What an attempt does next.
#[derive(Clone, Copy)]
enum Stage {
    SendOpening,
    ReadOpening,
    ReadChallenge(Nonce),
    SendHello(usize),
    ReadReply(usize),
}

pub(super) struct Attempt {
    pub route: Route,
    pub line: Line,
    nonce: Nonce,
    stage: Stage,
}

impl Attempt {
    pub fn new(route: Route, line: Line, nonce: Nonce) -> Self {
        Self { route, line, nonce, stage: Stage::SendOpening }
    }

    pub fn has_sent_hello(&self) -> bool {
        matches!(self.stage, Stage::ReadReply(_))
    }
}

/// Why an attempt stopped short.
pub(super) enum Setback {
    /// It can go on later.
    Waiting,
    /// It is over, but the same route may work in a moment.
    Busy(String),
    /// The route does not lead to the peer.
    DeadEnd(String),
    /// The peer is local, but the backend that we prefer wants a network connection.
    WantsNetwork,
    /// No route can help.
    Final(ErrorKind, String),
}

impl From<io::Error> for Setback {
    fn from(cause: io::Error) -> Self {
        use io::ErrorKind::*;
        match cause.kind() {
            WouldBlock => Self::Waiting,
            UnexpectedEof | ConnectionReset | BrokenPipe => Self::Busy("it hung up".into()),
            ConnectionRefused | NotFound => Self::DeadEnd("nothing listens there".into()),
            _ if cause.raw_os_error() == Some(libc::EMFILE) => {
                let error = Error::system("connect to a peer", cause);
                // Now, since the peer may take our hang-up for a death and end the job first.
                warn_once!("{error}");
                Self::Final(ErrorKind::System, error.to_string())
            }
            _ => Self::DeadEnd(cause.to_string()),
        }
    }
}

impl Dial {
    /// Carries a handshake as far as it will go.
    pub(super) fn converse(
        &mut self,
        shared: &Shared,
        attempt: &mut Attempt,
    ) -> Outcome<(), Setback> {
        let line = &mut attempt.line;
        loop {
            attempt.stage = match attempt.stage {
                Stage::SendOpening => {
                    line.send(&Opening::new(attempt.nonce), None)?;
                    Stage::ReadOpening
                }
                Stage::ReadOpening => Stage::ReadChallenge(check_opening(&line.receive()?)?),
                Stage::ReadChallenge(theirs) => {
                    let challenge = line.receive()?;
                    self.check_identity(&challenge, &attempt.nonce)?;
                    self.attempts.clear();
                    self.untried.clear();
                    self.process = self.process.or(line.process);
                    line.process = self.process;
                    let backend = choose_backend(shared, &challenge, line.local)?;
                    line.send(&Proof::new(&self.address, Role::Dialler, &theirs), None)?;
                    Stage::SendHello(backend)
                }
                Stage::SendHello(backend) => {
                    self.send_hello(shared, line, backend)?;
                    Stage::ReadReply(backend)
                }
                Stage::ReadReply(backend) => {
                    let reply = line.receive()?;
                    self.conclude(shared, line, backend, &reply)?;
                    self.add_rails(shared, &attempt.route, backend);
                    return Ok(());
                }
            };
        }
    }

    /// Whether the handshake on `line`, whose far end has said all that it will, makes a link.
    #[cfg(any(test, fuzzing))]
    pub fn succeeds_on(&mut self, shared: &Shared, line: Line, nonce: Nonce) -> bool {
        let route = Route::Abstract(String::new());
        self.converse(shared, &mut Attempt::new(route, line, nonce)).is_ok()
    }

    fn check_identity(&self, challenge: &Challenge, nonce: &Nonce) -> Outcome<(), Setback> {
        if challenge.id != self.address.id() {
            Err(Setback::DeadEnd("another endpoint listens there".into()))
        } else if !challenge.proof.holds(&self.address, Role::Acceptor, nonce) {
            Err(Setback::Final(ErrorKind::Access, "the secret in its address is wrong".into()))
        } else {
            Ok(())
        }
    }

    fn send_hello(&self, shared: &Shared, line: &mut Line, backend: usize) -> Outcome<(), Setback> {
        let offering = &shared.offerings[backend];
        let hello = Hello {
            purpose: match self.goal {
                Goal::Link => Hello::LINK,
                Goal::Rail(_) => Hello::RAIL,
                Goal::Channel(..) => Hello::CHANNEL,
            },
            address: shared.address.to_bytes(),
            backend: Text::new(&offering.name),
            introduction: shared.introduction.to(self.peer, &offering.card),
        };
        if hello.purpose != Hello::LINK {
            return Ok(line.send(&hello, None)?);
        }
        // The lock keeps a hang-up from falling between the hello and the note of its socket.
        let mut directory = shared.directory();
        if !directory.is_dialling(self.peer) {
            return Err(Setback::Waiting);
        }
        line.send(&hello, Some(&offering.card))?;
        directory.commit(self.peer, Some(line.socket.clone()));
        Ok(())
    }

    fn conclude(
        &self,
        shared: &Shared,
        line: &Line,
        backend: usize,
        reply: &Reply,
    ) -> Outcome<(), Setback> {
        match reply.verdict {
            Reply::ACCEPTED => {}
            // The link itself has ended, which is told in its own news.
            Reply::REFUSED if matches!(self.goal, Goal::Rail(_)) => return Ok(()),
            Reply::CROSSED => return Err(Setback::Busy("its own call has not come".into())),
            _ => return Err(Setback::Final(ErrorKind::Unreachable, reply.reason.read())),
        }
        if let Goal::Channel(answer, _) = &self.goal {
            shared.poller.watch(&line.socket, EpollFlags::EPOLLONESHOT, self.token.into())?;
            shared.watch_silence(Stake::Channel(self.peer), line);
            shared.directory().locate(self.peer, reply.introduction.whereabouts());
            _ = answer.send(Ok(line.into()));
            return Ok(());
        }
        if line.descriptor_dropped {
            return Err(io::Error::from_raw_os_error(libc::EMFILE).into());
        }
        let malformed = || Setback::Final(ErrorKind::Protocol, "its reply is malformed".into());
        let contact = line.contact(&reply.introduction).ok_or_else(malformed)?;
        shared.watch_link(self.peer, line)?;
        shared.update(|directory| {
            if directory.is_dialling(self.peer) {
                directory.link(self.peer, backend, contact, reply.introduction.whereabouts());
            } else if directory.is_linked(self.peer, contact.known_as) {
                directory.news.push(News::Rail { peer: self.peer, backend, contact });
            }
        });
        Ok(())
    }

    /// Asks for the other rails of a link that was just made by `route`.
    fn add_rails(&self, shared: &Shared, route: &Route, backend: usize) {
        let (Goal::Link, Some(first)) = (&self.goal, route.host()) else { return };
        // Other backends use the connection only to meet.
        let wanted = if shared.offerings[backend].name == "tcp" { shared.rails - 1 } else { 0 };
        for rail in shared.interfaces.rails(&self.address, first).into_iter().take(wanted) {
            let (peer, address) = (self.peer, self.address.clone());
            shared.order(Order::Dial { peer, address, goal: Goal::Rail(rail) });
        }
    }
}

/// The acceptor's nonce.
fn check_opening(opening: &Opening) -> Outcome<Nonce, Setback> {
    if !opening.is_halyard() {
        return Err(Setback::DeadEnd("another program listens there".into()));
    }
    if opening.version != VERSION {
        return Err(Setback::DeadEnd(version_mismatch(opening)));
    }
    Ok(opening.nonce)
}

/// The first of our backends that the peer has too, and that reaches it.
fn choose_backend(shared: &Shared, challenge: &Challenge, local: bool) -> Outcome<usize, Setback> {
    let theirs = challenge.backends.read();
    let chosen = shared.offerings.iter().position(|offering| {
        (local || offering.network) && theirs.split(',').any(|name| name == offering.name)
    });
    match chosen {
        Some(backend) if local && shared.offerings[backend].network => Err(Setback::WantsNetwork),
        Some(backend) => match shared.offerings[backend].tolerate() {
            Ok(()) => Ok(backend),
            Err(error) => Err(Setback::Final(error.kind(), error.to_string())),
        },
        None => {
            let (ours, place) = (shared.backend_names(), if local { "this" } else { "another" });
            let why = format!(
                "no backend in common: it is on {place} machine and has [{theirs}], \
                 and this endpoint has [{ours}]; see HALYARD_BACKENDS"
            );
            Err(Setback::Final(ErrorKind::Unreachable, why))
        }
    }
}
