//! The service thread, which acts while the application makes no calls.
//!
//! It dials and accepts connections, numbers peers, watches for their death, and serves side
//! channels. The engine hears from it through one polled word, and no call here waits for a peer.

mod arrival;
mod channel;
mod dial;
mod directory;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod inspector;
mod interfaces;
mod line;
mod route;
mod silence;
mod survey;
mod system;
#[cfg(test)]
mod tests;
mod wire;
mod worker;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use halyard_config::{Settings, log};
use halyard_hal::{Card, Contact, Descriptor, Error, Peer, Result, without_signals};
use halyard_select::Shortfall;
use nix::sys::epoll::EpollFlags;

pub(crate) use self::channel::{Channel, Factory, Handle, Next, Served};
use self::dial::Goal;
use self::directory::Directory;
pub(crate) use self::directory::OURSELVES;
pub(crate) use self::inspector::Summons;
use self::inspector::{Call, Inspector};
use self::interfaces::Interfaces;
use self::line::Line;
use self::route::Route;
use self::silence::Stake;
pub use self::survey::AnnouncedWait;
pub(crate) use self::survey::{Entry, Survey};
use self::system::{Bell, Poller};
pub use self::wire::INQUIRY;
use self::wire::{Introduction, Opening};
use self::worker::{Token, Worker};
use crate::address::{Address, Secret};

/// A backend that peers may be linked through.
pub(crate) struct Offering {
    pub name: String,
    pub card: Card,
    /// Whether it gets a TCP connection. If not, it gets a Unix socket, and only local peers.
    pub network: bool,
    /// Set if it stands in for a better backend.
    pub shortfall: Option<Arc<Shortfall>>,
}

impl Offering {
    /// Whether the settings let one more link, rail or side channel use it.
    fn tolerate(&self) -> Result<()> {
        self.shortfall.as_deref().map_or(Ok(()), Shortfall::tolerate)
    }
}

/// What has become of a peer. It is told in this order, and only a rail more than once.
#[derive(Debug)]
pub(crate) enum News {
    /// Frames may now travel through the offering with the index `backend`.
    Linked { peer: Peer, backend: usize, contact: Contact },
    /// Another connection to a linked peer, through another interface, for the same backend.
    Rail { peer: Peer, backend: usize, contact: Contact },
    /// The dial failed or the link ended. Frames that were sent before may still be unread.
    Lost { peer: Peer, error: Error },
    /// It is time to sweep what is open of peers' GPU memory.
    Reminder,
}

impl News {
    fn peer(&self) -> Option<Peer> {
        match *self {
            Self::Linked { peer, .. } | Self::Rail { peer, .. } | Self::Lost { peer, .. } => {
                Some(peer)
            }
            Self::Reminder => None,
        }
    }
}

/// What other threads ask of the service thread.
enum Order {
    Dial {
        peer: Peer,
        address: Address,
        goal: Goal,
    },
    /// The dial of this peer may no longer be wanted.
    Review(Peer),
    /// Looks out for silence on a TCP connection.
    Watch(Arc<Descriptor>, Stake),
    Stop,
}

/// What the service thread and its callers both see.
struct Shared {
    process: u32,
    address: Address,
    offerings: Vec<Offering>,
    introduction: Introduction,
    socket_directory: Option<PathBuf>,
    interfaces: Interfaces,
    /// The most connections that a `tcp` link has.
    rails: usize,
    connect_timeout: Duration,
    link_timeout: Duration,
    poller: Poller,
    orders: mpsc::Sender<Order>,
    order_bell: Bell,
    /// To the inspector.
    calls: mpsc::Sender<Call>,
    directory: Mutex<Directory>,
    /// This and the bell change only under the directory's lock.
    has_news: AtomicBool,
    news_bell: Bell,
}

impl Shared {
    fn directory(&self) -> MutexGuard<'_, Directory> {
        self.directory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the directory, and announces any news that comes of it.
    fn update<T>(&self, change: impl FnOnce(&mut Directory) -> T) -> T {
        let mut directory = self.directory();
        let was_urgent = directory.is_urgent();
        let result = change(&mut directory);
        let is_urgent = directory.is_urgent();
        self.has_news.store(is_urgent || directory.summons.beat, Relaxed);
        match (was_urgent, is_urgent) {
            (false, true) => self.news_bell.ring(),
            (true, false) => self.news_bell.clear(),
            _ => {}
        }
        result
    }

    /// From within [`Shared::update`], sends the engine for its news ahead of time.
    fn promise_news(&self) {
        self.has_news.store(true, Relaxed);
    }

    fn order(&self, order: Order) {
        _ = self.orders.send(order);
        self.order_bell.ring();
    }

    /// Stops listening to `line`, but for its hang-up.
    fn watch_link(&self, peer: Peer, line: &Line) -> io::Result<()> {
        let events = EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLONESHOT;
        self.poller.watch(&line.socket, events, Token::Link(peer).into())?;
        self.watch_silence(Stake::Link(peer), line);
        Ok(())
    }

    fn watch_silence(&self, stake: Stake, line: &Line) {
        if !line.local {
            self.order(Order::Watch(line.socket.clone(), stake));
        }
    }

    /// A forked child has no service thread, and may find its lock held for ever.
    fn is_forked(&self) -> bool {
        std::process::id() != self.process
    }

    fn networked(&self) -> bool {
        self.offerings.iter().any(|offering| offering.network)
    }

    fn backend_names(&self) -> String {
        let names = self.offerings.iter().map(|offering| offering.name.as_str());
        names.collect::<Vec<_>>().join(",")
    }
}

/// Bytes that nobody can guess, and that differ on the two sides of a fork.
pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    system::random().map_err(|cause| Error::system("get random bytes", cause))
}

fn version_mismatch(theirs: &Opening) -> String {
    format!(
        "it speaks wire version {} and this process speaks {}; use one Halyard release for all ranks",
        theirs.version,
        wire::VERSION
    )
}

/// A running service thread. Dropping it closes every socket that no backend holds.
pub(crate) struct Service {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    /// Starts a service that hands each side channel that it accepts to `factory`.
    /// `offerings` are in order of preference. With a `job`'s secret, the address is a short one.
    pub fn start(
        settings: &Settings,
        job: Option<Secret>,
        offerings: Vec<Offering>,
        factory: Factory,
    ) -> Result<Self> {
        let id = u64::from_ne_bytes(random()?);
        let mut address = Address::new(id, job.map_or_else(random, Ok)?);
        let socket_directory = settings.socket_dir.clone();
        let listen = |route: Route| {
            let origin = if let Route::File(_) = route { ", in HALYARD_SOCKET_DIR" } else { "" };
            let action = format!("listen on {route}{origin}");
            route.listen().map_err(|cause| Error::system(action, cause))
        };
        let mut listeners = Vec::new();
        let mut interfaces = Interfaces::default();
        if offerings.iter().any(|offering| offering.network) {
            interfaces = Interfaces::choose(settings)?;
            listeners.extend(interfaces.listen(&mut address, settings.tcp_ports.clone())?);
        }
        if job.is_some() {
            address = address.shortened();
        }
        for route in Route::local(address.id(), socket_directory.as_deref()) {
            listeners.push(listen(route)?);
        }
        let introduction = Introduction::new(log::host(), log::rank());
        let ((orders, ordered), (calls, called)) = (mpsc::channel(), mpsc::channel());
        let shared = Arc::new(Shared {
            process: std::process::id(),
            directory: Mutex::new(Directory::new(&address, introduction.whereabouts())),
            address,
            offerings,
            introduction,
            socket_directory,
            interfaces,
            rails: settings.tcp_rails,
            link_timeout: settings.link_timeout,
            connect_timeout: settings.connect_timeout,
            poller: Poller::new()?,
            orders,
            order_bell: Bell::new()?,
            calls,
            has_news: AtomicBool::new(false),
            news_bell: Bell::new()?,
        });
        let inspector = Inspector::new(shared.clone(), called, settings);
        let thread = Worker::new(shared.clone(), ordered, listeners, factory, inspector)
            .and_then(spawn)
            .map_err(|cause| Error::system("start the service thread", cause))?;
        Ok(Self { shared, thread: Some(thread) })
    }

    pub fn address(&self) -> &Address {
        &self.shared.address
    }

    pub fn handle(&self) -> Handle {
        Handle(self.shared.clone())
    }

    /// The number of `address`, with no I/O. Our own is 0, and is never dialled.
    pub fn add_peer(&self, address: &Address) -> Result<Peer> {
        self.shared.directory().add(address)
    }

    /// Whether `peer` was given out and not forgotten. True before any frame of it can arrive.
    pub fn knows(&self, peer: Peer) -> bool {
        self.shared.directory().address_of(peer).is_some()
    }

    pub fn address_of(&self, peer: Peer) -> Option<Address> {
        self.shared.directory().address_of(peer).cloned()
    }

    /// The peer's number, and where it runs once that is known.
    pub fn describe(&self, peer: Peer) -> String {
        self.shared.directory().describe(peer)
    }

    /// Starts to connect, unless that has happened before. It ends in [`News`].
    pub fn dial(&self, peer: Peer) {
        let address = self.shared.directory().start_dialling(peer);
        if let Some(address) = address {
            self.shared.order(Order::Dial { peer, address, goal: Goal::Link });
        }
    }

    /// Ends the link or the dial, with [`News::Lost`]. The peer can see it before this returns.
    pub fn hang_up(&self, peer: Peer) {
        self.end(peer, Directory::hang_up);
    }

    /// Hangs up, and frees all that is known of `peer`, news included.
    pub fn forget(&self, peer: Peer) {
        self.end(peer, Directory::forget);
    }

    fn end(&self, peer: Peer, how: fn(&mut Directory, Peer)) {
        if self.shared.is_forked() {
            return;
        }
        self.shared.update(|directory| {
            if directory.is_dialling(peer) {
                self.shared.order(Order::Review(peer));
            }
            how(directory, peer);
        });
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.shared.has_news.load(Relaxed)
    }

    pub fn take_news(&self) -> Vec<News> {
        self.shared.update(|directory| std::mem::take(&mut directory.news))
    }

    /// Call it whenever [`Service::has_news`], too.
    pub fn take_summons(&self) -> Summons {
        self.shared.update(|directory| std::mem::take(&mut directory.summons))
    }

    /// Answers the question of a [`Summons`].
    pub fn answer(&self, survey: Survey) {
        _ = self.shared.calls.send(Call::Answer(survey));
    }

    /// A descriptor that is readable while there is news.
    pub fn news_descriptor(&self) -> BorrowedFd<'_> {
        self.shared.news_bell.as_fd()
    }

    /// Ends the thread, and with it the listeners, the dials and the side channels.
    pub fn stop(&mut self) {
        let thread = self.thread.take();
        if self.shared.is_forked() {
            return std::mem::forget(thread);
        }
        self.shared.order(Order::Stop);
        _ = thread.map(JoinHandle::join);
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.stop();
        if !self.shared.is_forked() {
            self.shared.update(Directory::clear);
        }
    }
}

/// Runs `worker` on a thread that no signal is ever delivered to.
fn spawn(mut worker: Worker) -> io::Result<JoinHandle<()>> {
    let builder = thread::Builder::new().name("halyard-service".into());
    without_signals(|| worker.inspector.watch().and_then(|()| builder.spawn(|| worker.run())))
}
