//! The service thread's loop. It sleeps only in epoll, and never touches an engine.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use halyard_config::{debug, warn_once};
use halyard_hal::{Descriptor, Error, Peer};
use nix::errno::Errno;
use nix::sys::epoll::EpollFlags;

use super::arrival::Arrival;
use super::channel::{Factory, Next, Served};
use super::dial::{Dial, Goal};
use super::inspector::Inspector;
use super::line::Line;
use super::route::Listener;
use super::silence::{self, Silence, Stake};
use super::system::Bell;
use super::wire::{Hello, Reply};
use super::{Order, Shared, system};
use crate::Address;

/// The most descriptors that callers from the network hold before they have proved the secret.
const MOST_STRANGERS: usize = 64;
/// How long a stranger is safe from being dropped for a newer one. A real peer would call again.
const STRANGER_GRACE: Duration = Duration::from_millis(200);
/// How long a stranger may stay when nobody needs its place.
const STRANGER_LIMIT: Duration = Duration::from_secs(5);
/// How long a listener rests when there is no room for another caller.
const LISTENER_PAUSE: Duration = Duration::from_millis(50);
/// How often the engine is told to note the time, from which it knows the ages of operations.
const BEAT: Duration = Duration::from_secs(1);

/// What an event or a timer is about. None is used twice, so a stale one finds nothing.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Token {
    Orders,
    Silence,
    Beat,
    Listener(u32),
    Link(Peer),
    LinkDial(Peer),
    /// The dial of a channel or a rail.
    SideDial(u64),
    /// An arrival, and the channel that it may become.
    Accepted(u64),
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        let (number, kind) = match token {
            Token::Orders => (0, 0),
            Token::Listener(index) => (index.into(), 1),
            Token::Link(peer) => (peer.number().into(), 2),
            Token::LinkDial(peer) => (peer.number().into(), 3),
            Token::SideDial(serial) => (serial, 4),
            Token::Accepted(serial) => (serial, 5),
            Token::Silence => (0, 6),
            Token::Beat => (0, 7),
        };
        number << 3 | kind
    }
}

impl From<u64> for Token {
    fn from(word: u64) -> Self {
        let number = word >> 3;
        match word & 7 {
            0 => Self::Orders,
            1 => Self::Listener(number as u32),
            2 => Self::Link(Peer::from_number(number as u32)),
            3 => Self::LinkDial(Peer::from_number(number as u32)),
            4 => Self::SideDial(number),
            5 => Self::Accepted(number),
            6 => Self::Silence,
            _ => Self::Beat,
        }
    }
}

struct Serving {
    socket: Arc<Descriptor>,
    served: Box<dyn Served>,
    next: Next,
}

pub(super) struct Worker {
    shared: Arc<Shared>,
    orders: Receiver<Order>,
    listeners: Vec<Listener>,
    /// Given up when no more files can be opened, so that a caller is told and need not time out.
    spare: Option<Bell>,
    factory: Factory,
    pub inspector: Inspector,
    dials: HashMap<Token, Dial>,
    /// Oldest first.
    arrivals: BTreeMap<u64, Arrival>,
    channels: HashMap<u64, Serving>,
    silence: Silence,
    timers: HashMap<Token, Instant>,
    /// No timer is due before this.
    next_timer: Option<Instant>,
    serial: u64,
    stopped: bool,
}

impl Worker {
    pub fn new(
        shared: Arc<Shared>,
        orders: Receiver<Order>,
        listeners: Vec<Listener>,
        factory: Factory,
        inspector: Inspector,
    ) -> io::Result<Self> {
        shared.poller.watch(&shared.order_bell, EpollFlags::EPOLLIN, Token::Orders.into())?;
        for (index, listener) in (0..).zip(&listeners) {
            let events = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
            shared.poller.watch(&listener.socket, events, Token::Listener(index).into())?;
        }
        let first_beat = Instant::now() + BEAT;
        Ok(Self {
            silence: Silence::new(shared.link_timeout),
            shared,
            orders,
            listeners,
            spare: Bell::new().ok(),
            factory,
            inspector,
            dials: HashMap::new(),
            arrivals: BTreeMap::new(),
            channels: HashMap::new(),
            timers: HashMap::from([(Token::Beat, first_beat)]),
            next_timer: Some(first_beat),
            serial: 0,
            stopped: false,
        })
    }

    pub fn run(mut self) {
        while !self.stopped {
            for token in self.shared.poller.wait(self.next_timer) {
                self.attend(token.into());
            }
            let now = Instant::now();
            if self.next_timer.is_some_and(|next| next <= now) {
                let due: Vec<_> = self.timers.extract_if(|_, due| *due <= now).collect();
                self.next_timer = self.timers.values().min().copied();
                due.into_iter().for_each(|(token, _)| self.attend(token));
            }
        }
    }

    /// Does what can be done for `token`, and sets or clears its timer.
    fn attend(&mut self, token: Token) {
        let due = match token {
            Token::Orders => return self.obey(),
            Token::Link(peer) => {
                return self.shared.update(|it| it.lose(peer, "has closed or died"));
            }
            Token::Silence => {
                let shared = &self.shared;
                self.silence.check(|stake| match stake {
                    Stake::Link(peer) => {
                        shared.update(|it| it.lose(peer, &silence::explain(shared.link_timeout)));
                    }
                    Stake::Channel(peer) => shared.directory().note_silence(peer),
                    Stake::Served => {}
                });
                self.silence.next_check()
            }
            Token::Beat => {
                self.shared.update(|directory| directory.summons.beat = true);
                Some(Instant::now() + BEAT)
            }
            Token::Listener(index) => self.accept(index as usize),
            Token::LinkDial(_) | Token::SideDial(_) => self.dial(token),
            Token::Accepted(serial) if self.channels.contains_key(&serial) => {
                return self.serve(serial);
            }
            Token::Accepted(serial) => {
                let due = self.greet(serial);
                self.spare = self.spare.take().or_else(|| Bell::new().ok());
                due
            }
        };
        match due {
            Some(due) => {
                self.timers.insert(token, due);
                self.next_timer = Some(self.next_timer.map_or(due, |next| next.min(due)));
            }
            None => _ = self.timers.remove(&token),
        }
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn obey(&mut self) {
        self.shared.order_bell.clear();
        while let Ok(order) = self.orders.try_recv() {
            match order {
                Order::Dial { peer, address, goal } => {
                    let token = match goal {
                        Goal::Link => Token::LinkDial(peer),
                        _ => Token::SideDial(self.next_serial()),
                    };
                    self.dials.insert(token, Dial::new(&self.shared, token, peer, address, goal));
                    self.attend(token);
                }
                Order::Review(peer) => self.attend(Token::LinkDial(peer)),
                Order::Watch(socket, stake) => {
                    self.silence.watch(&socket, stake);
                    if !self.timers.contains_key(&Token::Silence) {
                        self.attend(Token::Silence);
                    }
                }
                Order::Stop => self.stopped = true,
            }
        }
    }

    fn dial(&mut self, token: Token) -> Option<Instant> {
        let due = self.dials.get_mut(&token)?.advance(&self.shared);
        if due.is_none() {
            self.dials.remove(&token);
        }
        due
    }

    /// Takes a batch of callers from a listener, so that a flood there starves nothing else.
    fn accept(&mut self, index: usize) -> Option<Instant> {
        let local = self.listeners[index].route.is_local();
        for _ in 0..MOST_STRANGERS {
            if !local && !self.make_room_for_a_stranger() {
                return Some(Instant::now() + LISTENER_PAUSE);
            }
            let accept = || system::accept(&self.listeners[index].socket);
            let mut accepted = accept();
            let is_last = matches!(accepted, Err(Errno::EMFILE)) && self.spare.take().is_some();
            if is_last {
                accepted = accept();
                self.spare = Bell::new().ok();
            }
            match accepted {
                Ok(socket) => {
                    self.arrive(socket, local, is_last)
                        .unwrap_or_else(|why| debug!("dropped a caller: {why}"));
                }
                Err(Errno::EAGAIN) => return None,
                Err(Errno::ECONNABORTED) => {}
                Err(cause) => {
                    warn_once!("{}", Error::system("accept a peer's connection", cause));
                    return Some(Instant::now() + LISTENER_PAUSE);
                }
            }
        }
        Some(Instant::now())
    }

    fn make_room_for_a_stranger(&mut self) -> bool {
        let mut strangers = self.arrivals.iter().filter(|(_, arrival)| arrival.is_stranger());
        let Some((&serial, oldest)) = strangers.next() else { return true };
        if strangers.count() + 1 < MOST_STRANGERS {
            return true;
        }
        oldest.since.elapsed() >= STRANGER_GRACE && self.arrivals.remove(&serial).is_some()
    }

    fn arrive(&mut self, socket: Descriptor, local: bool, is_last: bool) -> io::Result<()> {
        let (mut line, serial) = (Line::new(socket, local)?, self.next_serial());
        line.descriptor_dropped = is_last;
        let events = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
        self.shared.poller.watch(&line.socket, events, Token::Accepted(serial).into())?;
        self.arrivals.insert(serial, Arrival::new(line));
        self.attend(Token::Accepted(serial));
        Ok(())
    }

    fn greet(&mut self, serial: u64) -> Option<Instant> {
        let mut arrival = self.arrivals.remove(&serial)?;
        let cause = self.answer(serial, &mut arrival).err()?;
        let limit =
            if arrival.is_stranger() { STRANGER_LIMIT } else { self.shared.connect_timeout };
        if cause.kind() != io::ErrorKind::WouldBlock || arrival.since.elapsed() >= limit {
            debug!("dropped a caller: {cause}");
            return None;
        }
        let due = arrival.line.resend.unwrap_or(arrival.since + limit);
        self.arrivals.insert(serial, arrival);
        Some(due)
    }

    fn answer(&mut self, serial: u64, arrival: &mut Arrival) -> io::Result<()> {
        let Some(hello) = arrival.hear(&self.shared)? else {
            return self.inspector.serve(arrival.line.socket.clone());
        };
        match (hello.purpose, Address::from_bytes(&hello.address)) {
            (Hello::LINK, Ok(address)) => {
                // A reply to our own dial may wait unread, and it is older than this hello.
                let known = self.shared.directory().find(&address);
                known.into_iter().for_each(|peer| self.attend(Token::LinkDial(peer)));
                if let Some(peer) = arrival.link(&self.shared, &address, &hello)? {
                    self.attend(Token::LinkDial(peer));
                }
                Ok(())
            }
            (Hello::RAIL, Ok(address)) => arrival.rail(&self.shared, &address, &hello),
            (Hello::CHANNEL, _) => {
                if !arrival.channel(&self.shared, &hello)? {
                    return Ok(());
                }
                let (socket, token) = (arrival.line.socket.clone(), Token::Accepted(serial));
                self.shared.poller.watch(&socket, EpollFlags::EPOLLIN, token.into())?;
                self.shared.watch_silence(Stake::Served, &arrival.line);
                let served = (self.factory)((&arrival.line).into());
                self.channels.insert(serial, Serving { socket, served, next: Next::Read });
                Ok(())
            }
            _ => arrival.reply(&self.shared, Reply::REFUSED, "it does not serve such connections"),
        }
    }

    fn serve(&mut self, serial: u64) {
        let Some(channel) = self.channels.get_mut(&serial) else { return };
        let next = channel.served.ready();
        if std::mem::replace(&mut channel.next, next) == next {
            return;
        }
        let events = match next {
            Next::Read => EpollFlags::EPOLLIN,
            Next::Write => EpollFlags::EPOLLOUT,
            Next::ReadOrWrite => EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT,
            // Somebody may keep the socket open, and it must not wake us for ever.
            Next::Close => EpollFlags::EPOLLONESHOT,
        };
        let token = Token::Accepted(serial).into();
        if self.shared.poller.watch(&channel.socket, events, token).is_err() || next == Next::Close
        {
            self.channels.remove(&serial);
        }
    }
}
