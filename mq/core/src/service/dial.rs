//! The calling side of first contact.
//!
//! A dial tries the peer's Unix sockets, then races its TCP addresses. Only the first connection
//! whose far end proves the secret gets a hello, so a wrong host at a right address does no harm.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use halyard_config::warn_once;
use halyard_hal::{Error, ErrorKind, Peer, Result};
use nix::sys::epoll::EpollFlags;

use super::channel::Channel;
use super::line::Line;
use super::route::Route;
use super::silence::Stake;
use super::wire::{Challenge, Hello, Nonce, Opening, Proof, Reply, Role, Text, VERSION};
use super::worker::Token;
use super::{News, Order, Shared, system};
use crate::Address;

/// How long a TCP address has to itself before the next one joins the race.
const HEAD_START: Duration = Duration::from_millis(250);
/// How long to leave a peer that is busy, or whose own call is on its way.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// What a connection is wanted for.
pub(super) enum Goal {
    Link,
    Rail(SocketAddr),
    /// With the time at which its caller gives up.
    Channel(Sender<Result<Channel>>, Option<Instant>),
}

/// What an attempt does next.
#[derive(Clone, Copy)]
enum Stage {
    SendOpening,
    ReadOpening,
    ReadChallenge(Nonce),
    SendHello(usize),
    ReadReply(usize),
}

struct Attempt {
    route: Route,
    line: Line,
    nonce: Nonce,
    stage: Stage,
}

/// Why an attempt stopped short.
enum Setback {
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

pub(super) struct Dial {
    peer: Peer,
    address: Address,
    goal: Goal,
    token: Token,
    untried: VecDeque<Route>,
    attempts: Vec<Attempt>,
    /// When the next route may be tried, even though attempts are under way.
    next_start: Instant,
    deadline: Instant,
    /// The latest fault of each route.
    faults: Vec<(Route, String)>,
    /// The peer's process, if its Unix socket has answered.
    process: Option<u32>,
}

impl Dial {
    pub fn new(shared: &Shared, token: Token, peer: Peer, address: Address, goal: Goal) -> Self {
        let local = Route::local(address.id(), shared.socket_directory.as_deref());
        let remote = shared.interfaces.routes(&address).into_iter().filter(|_| shared.networked());
        let untried = match goal {
            Goal::Rail(route) => [Route::Tcp(route)].into(),
            _ => local.chain(remote.map(Route::Tcp)).collect(),
        };
        let (next_start, attempts, faults) = (Instant::now(), Vec::new(), Vec::new());
        let deadline = next_start + shared.connect_timeout;
        Self {
            peer,
            address,
            goal,
            token,
            untried,
            attempts,
            next_start,
            deadline,
            faults,
            process: None,
        }
    }

    /// Does all that can be done now. Says when to look again, or `None` if the dial is over.
    pub fn advance(&mut self, shared: &Shared) -> Option<Instant> {
        if matches!(self.goal, Goal::Link) && !shared.directory().is_dialling(self.peer) {
            return None;
        }
        let (kind, why) = match self.pursue(shared) {
            Ok(due) => return due,
            Err(failure) => failure,
        };
        shared.update(|directory| {
            let peer = directory.describe(self.peer);
            let error = Error::new(kind, format_args!("cannot reach {peer}: {why}"));
            match &self.goal {
                Goal::Link => directory.fail(self.peer, error),
                Goal::Rail(_) if !directory.is_up(self.peer) => {}
                Goal::Rail(_) => warn_once!("large messages lack a rail: {error}"),
                Goal::Channel(answer, _) => _ = answer.send(Err(error)),
            }
        });
        None
    }

    fn pursue(&mut self, shared: &Shared) -> Outcome<Option<Instant>, (ErrorKind, String)> {
        let mut waiting = 0;
        let wanted_until = if let Goal::Channel(_, until) = self.goal { until } else { None };
        loop {
            let now = Instant::now();
            let (route, setback) = if waiting < self.attempts.len() {
                let mut attempt = self.attempts.remove(waiting);
                match self.converse(shared, &mut attempt) {
                    Ok(()) => return Ok(None),
                    Err(Setback::Waiting) => {
                        waiting = waiting.min(self.attempts.len()) + 1;
                        self.attempts.insert(waiting - 1, attempt);
                        continue;
                    }
                    Err(setback) => {
                        if let (Goal::Link, Stage::ReadReply(_)) = (&self.goal, attempt.stage) {
                            shared.directory().commit(self.peer, None);
                        }
                        (attempt.route, setback)
                    }
                }
            } else if wanted_until.is_some_and(|until| now >= until) {
                return Err((ErrorKind::TimedOut, "it did not answer by the deadline".into()));
            } else if now >= self.deadline {
                let why = format!("no answer in {:?}", shared.connect_timeout);
                let advice = "HALYARD_CONNECT_TIMEOUT sets the limit";
                return Err((
                    ErrorKind::Unreachable,
                    format!("{why} ({}); {advice}", self.report()),
                ));
            } else if let Some(route) = self.untried.pop_front_if(|_| now >= self.next_start) {
                match self.start(shared, &route) {
                    Ok(()) => continue,
                    Err(setback) => (route, setback),
                }
            } else if self.untried.is_empty() && self.attempts.is_empty() {
                return Err((ErrorKind::Unreachable, self.explain(shared)));
            } else {
                let resends = self.attempts.iter().filter_map(|attempt| attempt.line.resend);
                let start = self.untried.front().map(|_| self.next_start);
                return Ok(resends.chain(start).chain(wanted_until).chain([self.deadline]).min());
            };
            self.recover(route, setback)?;
        }
    }

    /// Whether the handshake on `line`, whose far end has said all that it will, makes a link.
    #[cfg(any(test, fuzzing))]
    pub fn succeeds_on(&mut self, shared: &Shared, line: Line, nonce: Nonce) -> bool {
        let route = Route::Abstract(String::new());
        self.converse(shared, &mut Attempt { route, line, nonce, stage: Stage::SendOpening })
            .is_ok()
    }

    fn start(&mut self, shared: &Shared, route: &Route) -> Outcome<(), Setback> {
        let line = route.connect()?;
        let mut events = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
        events.set(EpollFlags::EPOLLOUT, !line.local);
        shared.poller.watch(&line.socket, events, self.token.into())?;
        // A Unix socket that connects is the peer's, however slow that is to answer.
        self.next_start = if line.local { self.deadline } else { Instant::now() + HEAD_START };
        let (route, nonce) = (route.clone(), system::random()?);
        self.note(route.clone(), "silent".into());
        self.attempts.push(Attempt { route, line, nonce, stage: Stage::SendOpening });
        Ok(())
    }

    fn recover(&mut self, route: Route, setback: Setback) -> Outcome<(), (ErrorKind, String)> {
        self.next_start = Instant::now();
        match setback {
            Setback::Final(kind, why) => return Err((kind, why)),
            Setback::Waiting => return self.recover(route, Setback::Busy("it is busy".into())),
            Setback::DeadEnd(why) => self.note(route, why),
            Setback::Busy(why) => {
                self.next_start += RETRY_PAUSE;
                let place = if route.is_local() { 0 } else { self.untried.len() };
                self.untried.insert(place, route.clone());
                self.note(route, why);
            }
            Setback::WantsNetwork => {
                self.untried = self.address.listeners().map(Route::Tcp).collect();
                self.faults.clear();
            }
        }
        Ok(())
    }

    fn note(&mut self, route: Route, fault: String) {
        self.faults.retain(|(other, _)| *other != route);
        self.faults.push((route, fault));
    }

    fn report(&self) -> String {
        let faults = self.faults.iter().map(|(route, fault)| format!("{route}: {fault}"));
        faults.collect::<Vec<_>>().join("; ")
    }

    fn explain(&self, shared: &Shared) -> String {
        let elsewhere = match (shared.networked(), self.address.listeners().next()) {
            (false, _) => "it is on another machine and HALYARD_BACKENDS has no network backend",
            (true, None) => "it is on another machine and has no network backend",
            (true, Some(_)) => "no network leads to it",
        };
        let advice = match shared.socket_directory {
            None => "; containers on one machine meet through HALYARD_SOCKET_DIR",
            Some(_) => "",
        };
        format!("it has closed or died, or {elsewhere} ({}){advice}", self.report())
    }

    /// Carries a handshake as far as it will go.
    fn converse(&mut self, shared: &Shared, attempt: &mut Attempt) -> Outcome<(), Setback> {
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

type Outcome<T, E> = std::result::Result<T, E>;

/// The acceptor's nonce.
fn check_opening(opening: &Opening) -> Outcome<Nonce, Setback> {
    if !opening.is_halyard() {
        return Err(Setback::DeadEnd("another program listens there".into()));
    }
    if opening.version != VERSION {
        return Err(Setback::DeadEnd(super::version_mismatch(opening)));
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
