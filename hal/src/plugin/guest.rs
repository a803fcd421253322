//! The plugin's side: a table whose functions call an [`Endpoint`].
//!
//! Every function here is unsafe for one reason: its instance must be one that `open` made for the
//! same type, used by one thread at a time, and its other arguments as the table describes them.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use halyard_config::{Settings, debug, log};

use super::table::{Instance, duplicate, text};
use super::{Fault, Filler, Host, RawCard, RawContact, RawSink, Reporter, Table};
use crate::{
    Card, Contact, Endpoint, Error, ErrorKind, Flow, Header, Payload, Peer, Reach, Registration,
    Rest, Result, Rights, Sink, Span, Transfer,
};

/// An endpoint that a plugin can make.
pub trait Backend: Endpoint + Sized {
    /// Whether it reaches other machines. If so, its contacts' sockets are TCP, and if not, Unix.
    const NETWORK: bool;

    /// Makes an endpoint with the host's settings. Log messages go to the host too.
    ///
    /// [`ErrorKind::Unsupported`] says that the machine lacks the hardware, which draws no warning.
    fn open(settings: &Settings) -> Result<Self>;

    /// Makes an endpoint for one-sided operations, which carries no frames and promises more.
    ///
    /// Its transfers to one peer take effect and finish in order, and after one that fails, none
    /// under way takes effect. One that [`Endpoint::start`] took needs no poll to leave, unless it
    /// is longer than a device's message. The peer polls only when its socket is readable. Keys
    /// reach exactly their span, and end with their registration.
    fn open_one_sided(_settings: &Settings) -> Result<Self> {
        Err(Error::new(ErrorKind::Unsupported, "it carries no one-sided operations"))
    }
}

struct Guest<B> {
    /// A panic drops it, so that its transfers stop before the host hears that its peers failed.
    backend: Option<B>,
    /// Keeps the descriptor that the host borrows open.
    card: Card,
    attached: Vec<Peer>,
}

fn panicked() -> Error {
    Error::new(ErrorKind::System, "a backend plugin has panicked")
}

#[inline(always)]
pub(super) fn guarded<T>(call: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(call)).ok()
}

#[inline(always)]
unsafe fn guest<'a, B>(instance: Instance) -> &'a mut Guest<B> {
    // SAFETY: the module's rule.
    unsafe { &mut *instance.cast() }
}

/// Runs `call` on the backend, or gives `None` if that panics or has panicked before.
#[inline(always)]
unsafe fn enter<B, T>(instance: Instance, call: impl FnOnce(&mut B) -> T) -> Option<T> {
    // SAFETY: the module's rule.
    let place = unsafe { &mut guest(instance).backend };
    let backend = place.as_mut()?;
    let result = guarded(|| call(backend));
    if result.is_none() {
        guarded(|| drop(place.take()));
    }
    result
}

/// As [`enter`], but a panic spares the backend: it is unchanged, and its descriptor may be on loan.
unsafe fn look<B, T>(instance: Instance, call: impl FnOnce(&B) -> T) -> Option<T> {
    // SAFETY: the module's rule.
    let backend = unsafe { guest(instance) }.backend.as_ref()?;
    guarded(|| call(backend))
}

/// Stores a result in the one of its two places that it belongs in.
pub(super) fn settle<T>(result: Option<Result<T>>, value: &mut T, fault: &mut Fault) -> bool {
    let result = result.unwrap_or_else(|| Err(panicked()));
    result.map(|result| *value = result).map_err(|error| *fault = error.into()).is_ok()
}

impl Table {
    /// The table of `B`.
    pub const fn of<B: Backend>() -> Self {
        Self {
            version: Self::VERSION,
            size: size_of::<Self>() as u32,
            network: B::NETWORK,
            open: open::<B>,
            close: close::<B>,
            card: card::<B>,
            attach: attach::<B>,
            detach: detach::<B>,
            send: send::<B>,
            send_with: send_with::<B>,
            poll: poll::<B>,
            flushed: flushed::<B>,
            get: get::<B>,
            register: register::<B>,
            deregister: deregister::<B>,
            start: start::<B>,
            arm: arm::<B>,
            disarm: disarm::<B>,
            wait_descriptor: wait_descriptor::<B>,
            counters: counters::<B>,
        }
    }
}

/// Takes over the log and the GPU services of the host, and gives its settings.
pub(super) unsafe fn adopt(host: &Host<'_>) -> Settings {
    let write = host.log;
    log::redirect(move |level, message| write(level as u8, message.as_bytes().into()));
    host.gpu.into_iter().for_each(crate::gpu::install);
    let mut settings = Settings::default();
    // SAFETY: the module's rule.
    for setting in unsafe { std::slice::from_raw_parts(host.settings, host.setting_count) } {
        // A newer host has settings that this plugin has never heard of.
        _ = settings.set(&text(setting.name), &text(setting.value));
    }
    // The host filters again, so the most talkative of its endpoints decides.
    if !log::enabled(settings.log) {
        log::set_level(settings.log);
    }
    settings
}

unsafe extern "C" fn open<B: Backend>(
    host: &Host<'_>,
    one_sided: bool,
    fault: &mut Fault,
) -> Instance {
    let make = || {
        // SAFETY: the module's rule.
        let settings = unsafe { adopt(host) };
        let backend = if one_sided { B::open_one_sided } else { B::open }(&settings)?;
        debug!("opened the plugin {}", std::any::type_name::<B>());
        let guest = Guest { card: backend.card(), backend: Some(backend), attached: Vec::new() };
        Ok(Box::into_raw(Box::new(guest)).cast())
    };
    let mut instance = std::ptr::null_mut();
    settle(guarded(make), &mut instance, fault);
    instance
}

unsafe extern "C" fn close<B: Backend>(instance: Instance) {
    // SAFETY: the module's rule; the host does not use the instance again.
    let guest = unsafe { Box::from_raw(instance.cast::<Guest<B>>()) };
    guarded(|| drop(guest));
}

unsafe extern "C" fn card<B: Backend>(instance: Instance, card: &mut RawCard) {
    // SAFETY: the module's rule.
    *card = RawCard::of(unsafe { &guest::<B>(instance).card });
}

unsafe extern "C" fn attach<B: Backend>(
    instance: Instance,
    peer: Peer,
    contact: &RawContact,
    reach: &mut Reach,
    fault: &mut Fault,
) -> bool {
    let attach = |backend: &mut B| {
        // SAFETY: the module's rule.
        let (card, socket) = unsafe { (contact.card.to_card()?, duplicate(contact.socket)?) };
        let (known_as, process) = (contact.known_as, Some(contact.process).filter(|&it| it != 0));
        backend.attach(peer, Contact { card, known_as, socket, process })
    };
    // SAFETY: the module's rule.
    unsafe {
        let is_attached = settle(enter(instance, attach), reach, fault);
        guest::<B>(instance).attached.extend(is_attached.then_some(peer));
        is_attached
    }
}

unsafe extern "C" fn detach<B: Backend>(instance: Instance, peer: Peer, sink: &RawSink) {
    // SAFETY: the module's rule.
    unsafe {
        guest::<B>(instance).attached.retain(|&other| other != peer);
        enter::<B, _>(instance, |backend| backend.detach(peer, &mut HostSink(sink)));
    }
}

unsafe extern "C" fn send<B: Backend>(
    instance: Instance,
    peer: Peer,
    header: &Header,
    payload: Payload<'_>,
) -> bool {
    // SAFETY: the module's rule.
    unsafe { enter::<B, _>(instance, |backend| backend.send(peer, *header, payload)) == Some(true) }
}

unsafe extern "C" fn send_with<B: Backend>(
    instance: Instance,
    peer: Peer,
    header: &Header,
    capacity: usize,
    filler: Filler,
) -> bool {
    // SAFETY: the module's rule; the filler gets room that is writable.
    unsafe {
        let fill =
            |room: &mut [_]| (filler.fill)(filler.context, room.as_mut_ptr() as _, room.len());
        enter::<B, _>(instance, |backend| backend.send_with(peer, *header, capacity, fill))
            == Some(true)
    }
}

unsafe extern "C" fn poll<B: Backend>(instance: Instance, sink: &RawSink) -> bool {
    let mut sink = HostSink(sink);
    // SAFETY: the module's rule.
    unsafe { enter::<B, _>(instance, |backend| backend.poll(&mut sink)) }.unwrap_or_else(|| {
        // SAFETY: the module's rule.
        let attached = std::mem::take(unsafe { &mut guest::<B>(instance).attached });
        attached.iter().for_each(|&peer| sink.failed(peer, panicked()));
        !attached.is_empty()
    })
}

unsafe extern "C" fn flushed<B: Backend>(instance: Instance, peer: Peer) -> bool {
    // SAFETY: the module's rule.
    unsafe { enter::<B, _>(instance, |backend| backend.flushed(peer)) == Some(true) }
}

unsafe extern "C" fn get<B: Backend>(
    instance: Instance,
    peer: Peer,
    local: &Span,
    address: u64,
    fault: &mut Fault,
) -> bool {
    // SAFETY: the module's rule, and the promise of the host's caller.
    let result = unsafe { enter::<B, _>(instance, |backend| backend.get(peer, *local, address)) };
    settle(result, &mut (), fault)
}

unsafe extern "C" fn register<B: Backend>(
    instance: Instance,
    span: &Span,
    rights: Rights,
    registration: &mut Registration,
    fault: &mut Fault,
) -> bool {
    // SAFETY: the module's rule, and the promise of the host's caller.
    let result = unsafe { enter::<B, _>(instance, |backend| backend.register(*span, rights)) };
    settle(result, registration, fault)
}

unsafe extern "C" fn deregister<B: Backend>(instance: Instance, registration: Registration) {
    // SAFETY: the module's rule.
    unsafe { enter::<B, _>(instance, |backend| backend.deregister(registration)) };
}

unsafe extern "C" fn start<B: Backend>(
    instance: Instance,
    peer: Peer,
    transfer: &Transfer,
) -> bool {
    // SAFETY: the module's rule, and the promise of the host's caller.
    unsafe { enter::<B, _>(instance, |backend| backend.start(peer, transfer)) == Some(true) }
}

unsafe extern "C" fn arm<B: Backend>(instance: Instance) -> Rest {
    // SAFETY: the module's rule.
    unsafe { enter::<B, _>(instance, |backend| backend.arm()) }.unwrap_or(Rest::Timed)
}

unsafe extern "C" fn disarm<B: Backend>(instance: Instance) {
    // SAFETY: the module's rule.
    unsafe { enter::<B, _>(instance, |backend| backend.disarm()) };
}

unsafe extern "C" fn wait_descriptor<B: Backend>(instance: Instance) -> c_int {
    let number = |backend: &B| Some(backend.wait_descriptor()?.as_raw_fd());
    // SAFETY: the module's rule.
    unsafe { look(instance, number) }.flatten().unwrap_or(-1)
}

unsafe extern "C" fn counters<B: Backend>(instance: Instance, reporter: Reporter) {
    // SAFETY: the module's rule.
    unsafe {
        let mut report =
            |name: &str, value| (reporter.report)(reporter.context, name.as_bytes().into(), value);
        look::<B, _>(instance, |backend| backend.counters(&mut report));
    }
}

/// The host's sink, for the length of the call that passed it.
struct HostSink<'a>(&'a RawSink);

impl Sink for HostSink<'_> {
    #[inline]
    fn frame(&mut self, peer: Peer, header: Header, payload: Payload<'_>) -> Flow {
        // SAFETY: the function gets its own context.
        unsafe { (self.0.frame)(self.0.context, peer, &header, payload) }
    }

    fn destination(&mut self, peer: Peer, header: Header, length: usize) -> Option<Span> {
        let mut span = Span::of(&[]);
        // SAFETY: the function gets its own context.
        unsafe { (self.0.destination)(self.0.context, peer, &header, length, &mut span) }
            .then_some(span)
    }

    fn finished(&mut self, peer: Peer, ticket: u64, result: Result<()>) {
        let fault = result.err().map(Fault::from);
        // SAFETY: the function gets its own context.
        unsafe { (self.0.finished)(self.0.context, peer, ticket, fault.as_ref()) }
    }

    fn failed(&mut self, peer: Peer, error: Error) {
        // SAFETY: the function gets its own context.
        unsafe { (self.0.failed)(self.0.context, peer, &error.into()) }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::MaybeUninit;
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::plugin::Plugin;

    static STOPPED: AtomicBool = AtomicBool::new(false);

    /// It panics in a send.
    struct Fragile;

    impl Drop for Fragile {
        fn drop(&mut self) {
            STOPPED.store(true, Relaxed);
        }
    }

    impl Backend for Fragile {
        const NETWORK: bool = false;

        fn open(_: &Settings) -> Result<Self> {
            Ok(Self)
        }
    }

    impl Endpoint for Fragile {
        fn card(&self) -> Card {
            Card::default()
        }

        fn attach(&mut self, _: Peer, _: Contact) -> Result<Reach> {
            Ok(Reach::default())
        }

        fn detach(&mut self, _: Peer, _: &mut impl Sink) {}

        fn send_with(
            &mut self,
            _: Peer,
            _: Header,
            _: usize,
            _: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
        ) -> bool {
            panic!("as the test asked")
        }

        fn poll(&mut self, _: &mut impl Sink) -> bool {
            false
        }

        fn arm(&mut self) -> Rest {
            Rest::Timed
        }
    }

    impl Sink for Vec<Peer> {
        fn frame(&mut self, _: Peer, _: Header, _: Payload<'_>) -> Flow {
            Flow::Continue
        }

        fn failed(&mut self, peer: Peer, error: Error) {
            assert!(STOPPED.load(Relaxed) && error.to_string().contains("panicked"), "{error}");
            self.push(peer);
        }
    }

    #[test]
    fn panic_stops_the_backend_and_then_fails_each_of_its_peers() {
        static TABLE: Table = Table::of::<Fragile>();
        // SAFETY: the table is static.
        let mut plugin = unsafe { Plugin::open(&TABLE, &Settings::default(), false) }.unwrap();
        let (peers, mut failed) = ([1, 2].map(Peer::from_number), Vec::new());
        let contact =
            Contact { card: Card::default(), known_as: peers[0], socket: None, process: None };
        peers.iter().for_each(|&peer| _ = plugin.attach(peer, contact.clone()).unwrap());
        assert!(!plugin.send(peers[0], Header::default(), Payload::from(&[][..])));
        assert!(plugin.poll(&mut failed) && !plugin.poll(&mut failed));
        assert_eq!(failed, peers);
        assert!(plugin.attach(Peer::from_number(3), contact).is_err());
    }
}
