//! A domain's NIC, as the target of operations: it registers regions, and takes peers' connections.
//!
//! It opens at its first use, so a job on one machine pins nothing.

use std::fmt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};

use halyard_config::Settings;
use halyard_hal::lock::{Mutex, SleepLock};
use halyard_hal::plugin::Plugin;
use halyard_hal::{
    Card, Contact, Descriptor, Endpoint, Error, ErrorKind, Flow, Header, Operation, Payload, Peer,
    Registration, Result, Rights, Sink, Span, Transfer,
};

use super::atomic::AnyAtomic;
use super::wire::Greeting;
use crate::service::Offering;

/// What a one-sided plugin has had to say.
#[derive(Debug, Default)]
pub(super) struct News {
    pub finished: Vec<(Peer, u64, Result<()>)>,
    pub failed: Vec<(Peer, Error)>,
}

impl Sink for News {
    fn frame(&mut self, _: Peer, _: Header, _: Payload<'_>) -> Flow {
        Flow::Continue
    }

    fn finished(&mut self, peer: Peer, ticket: u64, result: Result<()>) {
        self.finished.push((peer, ticket, result));
    }

    fn failed(&mut self, peer: Peer, error: Error) {
        self.failed.push((peer, error));
    }
}

/// An instance of a plugin for one-sided operations.
pub(super) struct Port {
    pub plugin: Plugin,
    pub news: News,
    name: String,
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl Port {
    pub fn greeting(&self) -> Greeting {
        Greeting::new(&self.name, &self.plugin.card())
    }

    /// Starts carrying transfers for `peer`, which has sent `greeting` on `socket`.
    pub fn attach(
        &mut self,
        peer: Peer,
        greeting: &Greeting,
        socket: Arc<Descriptor>,
    ) -> Result<()> {
        let other =
            || Error::new(ErrorKind::Unsupported, format_args!("only one end has {self:?}"));
        let card: Card = greeting.card_for(&self.name).ok_or_else(other)?;
        let contact = Contact::new(card, peer, Some(socket));
        self.plugin.attach(peer, contact).map(drop)
    }

    pub fn detach(&mut self, peer: Peer) {
        self.plugin.detach(peer, &mut self.news);
        self.news.failed.retain(|failed| failed.0 != peer);
    }

    pub fn poll(&mut self) -> bool {
        self.plugin.poll(&mut self.news)
    }
}

#[derive(Debug)]
struct Target {
    port: Port,
    peers: u32,
}

impl Target {
    fn attach(&mut self, greeting: &Greeting, socket: Arc<Descriptor>) -> Result<Peer> {
        let peer = Peer::from_number(self.peers);
        self.port.attach(peer, greeting, socket)?;
        self.peers += 1;
        Ok(peer)
    }
}

#[derive(Debug)]
pub(super) struct Nic {
    /// The backends that may have one, best first.
    backends: Vec<String>,
    settings: Settings,
    /// The target's own connection to itself, on which it runs atomics.
    own: Mutex<SleepLock, Option<(Port, Peer)>>,
    target: OnceLock<Result<Mutex<SleepLock, Target>>>,
}

/// The number by which the connection to ourselves knows the target.
const TARGET: Peer = Peer::from_number(0);

impl Nic {
    pub fn new(settings: &Settings, offerings: &[Offering]) -> Self {
        let names = offerings.iter().filter(|it| it.network).map(|it| it.name.clone());
        let backends =
            names.take_while(|name| name != "tcp" && settings.one_sided_native).collect();
        Self {
            backends,
            settings: settings.clone(),
            own: Mutex::new(None),
            target: OnceLock::new(),
        }
    }

    /// Whether the endpoint has an RDMA backend that one-sided operations may use.
    #[inline]
    pub fn is_allowed(&self) -> bool {
        !self.backends.is_empty()
    }

    /// A new instance of the first backend that can make one.
    pub fn open_port(&self) -> Result<Port> {
        let why = "this endpoint has no RDMA backend, or HALYARD_ONE_SIDED_NATIVE is off";
        let mut outcome = Err(Error::new(ErrorKind::Unsupported, why));
        for name in &self.backends {
            let port = |plugin| Port { plugin, news: News::default(), name: name.clone() };
            outcome =
                outcome.or_else(|_| halyard_select::load_one_sided(name, &self.settings).map(port));
        }
        outcome
    }

    fn target(&self) -> Result<&Mutex<SleepLock, Target>> {
        let open = || self.open_port().map(|port| Mutex::new(Target { port, peers: 0 }));
        self.target.get_or_init(open).as_ref().map_err(Clone::clone)
    }

    /// # Safety
    /// The span stays valid for `rights` until it is deregistered.
    pub unsafe fn register(&self, span: Span, rights: Rights) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.target()?.lock().port.plugin.register(span, rights) }
    }

    pub fn deregister(&self, registration: Registration) {
        _ = self.target().map(|it| it.lock().port.plugin.deregister(registration));
    }

    /// Takes the connection of a context, and gives its number and our own greeting.
    pub fn attach(&self, greeting: &Greeting, socket: Arc<Descriptor>) -> Result<(Peer, Greeting)> {
        let mut target = self.target()?.lock();
        Ok((target.attach(greeting, socket)?, target.port.greeting()))
    }

    pub fn detach(&self, peer: Peer) {
        _ = self.target().map(|target| target.lock().port.detach(peer));
    }

    /// Answers what has come on the connections' sockets, and says whether `peer` is still there.
    pub fn attend(&self, peer: Peer) -> bool {
        self.target().is_ok_and(|target| {
            let port = &mut target.lock().port;
            port.poll();
            port.news.failed.iter().all(|failed| failed.0 != peer)
        })
    }

    /// Has the NIC run `atomic` on a word of this process, and gives the word's earlier value.
    pub fn run(&self, atomic: AnyAtomic, word: *mut u8, registration: Registration) -> Result<u64> {
        let mut own = self.own.lock();
        let (mut port, peer) = own.take().map_or_else(|| self.connect_to_self(), Ok)?;
        let mut run = |(operation, operands): (Operation, [u64; 2])| {
            let mut earlier = [0; 8];
            let (local, address) = (Span::of_mut(&mut earlier), word.addr() as u64 & !7);
            let (ticket, key) = (0, registration.key);
            let transfer = Transfer { ticket, local, address, key, operands, operation };
            let mut started = false;
            loop {
                // SAFETY: `earlier` outlives the wait, or the connection is dropped.
                started = started || unsafe { port.plugin.start(TARGET, &transfer) };
                if !started {
                    self.attend(peer);
                }
                if !port.poll() {
                    std::thread::yield_now();
                }
                if let Some((.., result)) = port.news.finished.pop() {
                    return result.map(|()| u64::from_ne_bytes(earlier));
                }
                if let Some((_, error)) = port.news.failed.pop() {
                    port.detach(TARGET);
                    return Err(error);
                }
            }
        };
        let result = match atomic.as_transfer() {
            Some(transfer) => run(transfer),
            None => atomic.by_swapping(word.addr() as u64, |old, new| {
                run((Operation::CompareSwap, [new, old]))
            }),
        };
        match result {
            Ok(_) => *own = Some((port, peer)),
            Err(_) => self.detach(peer),
        }
        result
    }

    fn connect_to_self(&self) -> Result<(Port, Peer)> {
        let ends =
            UnixStream::pair().map_err(|cause| Error::system("make a socket pair", cause))?;
        let [near, far] = <[_; 2]>::from(ends).map(|end| Arc::new(Descriptor::new(end)));
        let mut port = self.open_port()?;
        let (peer, greeting) = self.attach(&port.greeting(), far)?;
        port.attach(TARGET, &greeting, near).inspect_err(|_| self.detach(peer))?;
        Ok((port, peer))
    }
}
