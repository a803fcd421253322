//! The host's side: an [`Endpoint`] that calls a table.
//!
//! Each call through the table is safe for one reason: the table was checked, the instance is the
//! one that it made, and `&mut self` or the lack of `Sync` keeps other threads out.

use std::any::Any;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use halyard_config::Settings;
use halyard_config::log::{self, Level};

use super::table::{Instance, lend, text};
use super::{Fault, Filler, Host, RawCard, RawContact, RawSink, Reporter, Setting, Table};
use crate::{
    Card, Contact, Endpoint, Error, ErrorKind, Flow, Header, Payload, Peer, Reach, Registration,
    Rest, Result, Rights, Sink, Span, Transfer,
};

/// An instance of a plugin's backend.
pub struct Plugin {
    table: &'static Table,
    instance: Instance,
    card: Card,
}

// SAFETY: the table promises that an instance may move between threads.
unsafe impl Send for Plugin {}

/// A plugin's table, unless it is of another version than `ours`.
///
/// # Safety
/// `table` is some version of `T`, in a library that is never unloaded.
pub(super) unsafe fn checked<T>(table: *const T, ours: u32) -> Result<&'static T> {
    // SAFETY: a table of any version starts with these two words.
    let ([version, size], our_size) = (unsafe { table.cast::<[u32; 2]>().read() }, size_of::<T>());
    if version != ours || (size as usize) < our_size {
        let why = format_args!(
            "its table is version {version} with {size} bytes, and this Halyard needs \
             version {ours} with {our_size}; rebuild the plugin"
        );
        return Err(Error::new(ErrorKind::Invalid, why));
    }
    // SAFETY: it is a table of our version.
    Ok(unsafe { &*table })
}

impl Host<'_> {
    /// Describes this process to a plugin, for the length of `call`.
    pub(super) fn lend<T>(settings: &Settings, call: impl FnOnce(&Host<'_>) -> T) -> T {
        let entries = settings.entries();
        let rows = entries.iter().map(|entry| Setting {
            name: entry.name.as_bytes().into(),
            value: entry.value.as_bytes().into(),
        });
        let rows: Vec<_> = rows.collect();
        let (settings, gpu) = (rows.as_ptr(), crate::gpu::services());
        call(&Host { settings, setting_count: rows.len(), log: write_log, gpu })
    }
}

impl Plugin {
    /// Makes an instance, for messages or else `one_sided`, unless the table is of another version.
    ///
    /// # Safety
    /// `table` is a plugin's [`Table::SYMBOL`], in a library that is never unloaded.
    pub unsafe fn open(table: *const Table, settings: &Settings, one_sided: bool) -> Result<Self> {
        // SAFETY: the caller's promise.
        let table = unsafe { checked(table, Table::VERSION) }?;
        let mut instance = std::ptr::null_mut();
        fallible(|fault| {
            // SAFETY: the module's rule.
            instance = Host::lend(settings, |host| unsafe { (table.open)(host, one_sided, fault) });
            !instance.is_null()
        })?;
        let mut this = Self { table, instance, card: Card::default() };
        let mut card = RawCard::of(&this.card);
        // SAFETY: the module's rule; the plugin keeps the card's descriptor open.
        this.card = unsafe {
            (table.card)(instance, &mut card);
            card.to_card()?
        };
        Ok(this)
    }

    /// Whether it reaches other machines.
    pub fn is_network(&self) -> bool {
        self.table.network
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        // SAFETY: the module's rule.
        unsafe { (self.table.close)(self.instance) }
    }
}

extern "C" fn write_log(level: u8, message: Payload<'_>) {
    let levels = [Level::Error, Level::Warn, Level::Info, Level::Debug];
    let level = levels.get(usize::from(level)).copied().unwrap_or(Level::Trace);
    if log::enabled(level) {
        log::write(level, format_args!("{}", text(message)));
    }
}

pub(super) fn fallible(call: impl FnOnce(&mut Fault) -> bool) -> Result<()> {
    let mut fault = Fault::BLANK;
    if call(&mut fault) { Ok(()) } else { Err((&fault).into()) }
}

/// Something of ours that the plugin calls back, and a panic in it that waits for the way out.
struct Callee<T> {
    target: T,
    panic: Option<Box<dyn Any + Send>>,
}

impl<T> Callee<T> {
    /// Gives `call` a context that stands for `target`.
    #[inline(always)]
    fn lend<R>(target: T, call: impl FnOnce(*mut c_void) -> R) -> R {
        let mut this = Self { target, panic: None };
        let result = call((&raw mut this).cast());
        this.panic.map_or(result, |panic| resume_unwind(panic))
    }

    /// # Safety
    /// `context` comes from a [`Callee::lend`] of the same type that has not returned.
    #[inline(always)]
    unsafe fn enter<R>(context: *mut c_void, call: impl FnOnce(&mut T) -> R) -> Option<R> {
        // SAFETY: the caller's promise.
        let this = unsafe { &mut *context.cast::<Self>() };
        let result = catch_unwind(AssertUnwindSafe(|| call(&mut this.target)));
        result.map_err(|panic| this.panic = Some(panic)).ok()
    }
}

/// Gives `call` the C form of `sink`.
#[inline(always)]
fn lend_sink<S: Sink, R>(sink: &mut S, call: impl FnOnce(&RawSink) -> R) -> R {
    unsafe extern "C" fn frame<S: Sink>(
        context: *mut c_void,
        peer: Peer,
        header: &Header,
        payload: Payload<'_>,
    ) -> Flow {
        // SAFETY: the plugin passes back the context that came with this function.
        unsafe { Callee::<&mut S>::enter(context, |sink| sink.frame(peer, *header, payload)) }
            .unwrap_or(Flow::Pause)
    }
    unsafe extern "C" fn destination<S: Sink>(
        context: *mut c_void,
        peer: Peer,
        header: &Header,
        length: usize,
        span: &mut Span,
    ) -> bool {
        // SAFETY: as above.
        let found =
            unsafe { Callee::<&mut S>::enter(context, |it| it.destination(peer, *header, length)) };
        found.flatten().map(|found| *span = found).is_some()
    }
    unsafe extern "C" fn finished<S: Sink>(
        context: *mut c_void,
        peer: Peer,
        ticket: u64,
        fault: Option<&Fault>,
    ) {
        let result = fault.map_or(Ok(()), |fault| Err(fault.into()));
        // SAFETY: as above.
        unsafe { Callee::<&mut S>::enter(context, |sink| sink.finished(peer, ticket, result)) };
    }
    unsafe extern "C" fn failed<S: Sink>(context: *mut c_void, peer: Peer, fault: &Fault) {
        // SAFETY: as above.
        unsafe { Callee::<&mut S>::enter(context, |sink| sink.failed(peer, fault.into())) };
    }
    Callee::lend(sink, |context| {
        call(&RawSink {
            context,
            frame: frame::<S>,
            destination: destination::<S>,
            finished: finished::<S>,
            failed: failed::<S>,
        })
    })
}

impl Endpoint for Plugin {
    fn card(&self) -> Card {
        self.card.clone()
    }

    fn attach(&mut self, peer: Peer, contact: Contact) -> Result<Reach> {
        let raw = RawContact {
            card: RawCard::of(&contact.card),
            known_as: contact.known_as,
            socket: lend(&contact.socket),
            process: contact.process.unwrap_or(0),
        };
        let mut reach = Reach::default();
        // SAFETY: the module's rule.
        fallible(|fault| unsafe {
            (self.table.attach)(self.instance, peer, &raw, &mut reach, fault)
        })?;
        Ok(reach)
    }

    fn detach(&mut self, peer: Peer, sink: &mut impl Sink) {
        // SAFETY: the module's rule.
        lend_sink(sink, |sink| unsafe { (self.table.detach)(self.instance, peer, sink) })
    }

    #[inline]
    fn send_with(
        &mut self,
        peer: Peer,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool {
        unsafe extern "C" fn call<F: FnOnce(&mut [MaybeUninit<u8>]) -> usize>(
            context: *mut c_void,
            room: *mut u8,
            length: usize,
        ) -> usize {
            // SAFETY: the plugin passes back the context, with room that is ours to write.
            unsafe {
                let room = std::slice::from_raw_parts_mut(room.cast(), length);
                Callee::<Option<F>>::enter(context, |fill| Some(fill.take()?(room)))
                    .flatten()
                    .unwrap_or(0)
            }
        }
        fn filler<F: FnOnce(&mut [MaybeUninit<u8>]) -> usize>(
            fill: F,
            send: impl FnOnce(Filler) -> bool,
        ) -> bool {
            Callee::lend(Some(fill), |context| send(Filler { context, fill: call::<F> }))
        }
        // SAFETY: the module's rule.
        filler(fill, |it| unsafe {
            (self.table.send_with)(self.instance, peer, &header, capacity, it)
        })
    }

    #[inline]
    fn send(&mut self, peer: Peer, header: Header, payload: Payload<'_>) -> bool {
        // SAFETY: the module's rule.
        unsafe { (self.table.send)(self.instance, peer, &header, payload) }
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        // SAFETY: the module's rule.
        lend_sink(sink, |sink| unsafe { (self.table.poll)(self.instance, sink) })
    }

    fn flushed(&mut self, peer: Peer) -> bool {
        // SAFETY: the module's rule.
        unsafe { (self.table.flushed)(self.instance, peer) }
    }

    unsafe fn get(&mut self, peer: Peer, local: Span, address: u64) -> Result<()> {
        // SAFETY: the module's rule, and the caller's promise.
        fallible(|fault| unsafe { (self.table.get)(self.instance, peer, &local, address, fault) })
    }

    unsafe fn register(&mut self, span: Span, rights: Rights) -> Result<Registration> {
        let mut made = Registration::default();
        // SAFETY: the module's rule, and the caller's promise.
        fallible(|it| unsafe {
            (self.table.register)(self.instance, &span, rights, &mut made, it)
        })?;
        Ok(made)
    }

    fn deregister(&mut self, registration: Registration) {
        // SAFETY: the module's rule.
        unsafe { (self.table.deregister)(self.instance, registration) }
    }

    unsafe fn start(&mut self, peer: Peer, transfer: &Transfer) -> bool {
        // SAFETY: the module's rule, and the caller's promise.
        unsafe { (self.table.start)(self.instance, peer, transfer) }
    }

    fn arm(&mut self) -> Rest {
        // SAFETY: the module's rule.
        unsafe { (self.table.arm)(self.instance) }
    }

    fn disarm(&mut self) {
        // SAFETY: the module's rule.
        unsafe { (self.table.disarm)(self.instance) }
    }

    fn wait_descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the module's rule; the descriptor is open for the instance's whole life.
        unsafe {
            let number = (self.table.wait_descriptor)(self.instance);
            (number >= 0).then(|| BorrowedFd::borrow_raw(number))
        }
    }

    fn counters(&self, report: &mut dyn FnMut(&str, u64)) {
        unsafe extern "C" fn call(context: *mut c_void, name: Payload<'_>, value: u64) {
            // SAFETY: the plugin passes back the context that came with this function.
            unsafe {
                Callee::<&mut dyn FnMut(&str, u64)>::enter(context, |report| {
                    report(&text(name), value)
                })
            };
        }
        Callee::lend(report, |context| {
            // SAFETY: the module's rule.
            unsafe { (self.table.counters)(self.instance, Reporter { context, report: call }) }
        })
    }
}
