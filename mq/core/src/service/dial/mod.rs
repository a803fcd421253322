//! The calling side of first contact.
//!
//! A dial tries the peer's Unix sockets, then races its TCP addresses.

mod handshake;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use halyard_config::warn_once;
use halyard_hal::{Error, ErrorKind, Peer, Result};
use nix::sys::epoll::EpollFlags;

use self::handshake::{Attempt, Setback};
use super::channel::Channel;
use super::route::Route;
use super::worker::Token;
use super::{Shared, system};
use crate::Address;

/// How long a TCP address has to itself before the next one joins the race.
const HEAD_START: Duration = Duration::from_millis(250);
/// How long to leave a peer that is busy, or whose own call is on its way.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

type Outcome<T, E> = std::result::Result<T, E>;

/// What a connection is wanted for.
pub(super) enum Goal {
    Link,
    Rail(SocketAddr),
    /// With the time at which its caller gives up.
    Channel(Sender<Result<Channel>>, Option<Instant>),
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
                        if matches!(self.goal, Goal::Link) && attempt.has_sent_hello() {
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

    fn start(&mut self, shared: &Shared, route: &Route) -> Outcome<(), Setback> {
        let line = route.connect()?;
        let mut events = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
        events.set(EpollFlags::EPOLLOUT, !line.local);
        shared.poller.watch(&line.socket, events, self.token.into())?;
        // A Unix socket that connects is the peer's, however slow that is to answer.
        self.next_start = if line.local { self.deadline } else { Instant::now() + HEAD_START };
        let (route, nonce) = (route.clone(), system::random()?);
        self.note(route.clone(), "silent".into());
        self.attempts.push(Attempt::new(route, line, nonce));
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
}
