//! A domain's regions by key: what the service thread, and local peers through the board, consult.
//!
//! Whoever touches a region's memory holds its entry or a claim on the board, and removal waits
//! for both. The lock is never held while memory is touched or anyone waits.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::process;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;
use std::sync::{Arc, OnceLock};

use halyard_config::warn_once;
use halyard_hal::lock::{Mutex, SleepLock};
use halyard_hal::{Descriptor, Error, ErrorKind, MemoryKind, Registration, Result, Span};

use super::action::Action;
use super::board::{Board, Listing, SEATS};
use super::gpu::Gpu;
use super::key::{Access, Key, Refusal, Verdict};
use super::nic::Nic;
use super::segment::{Pages, Segment};
use super::sharing::Sharing;
use super::{AtomicDomain, Options, Pause, Rights, cross_memory, probe};

/// What stands behind a region.
#[derive(Debug)]
pub(super) enum Memory {
    Allocated(Segment),
    Shared(Sharing),
    Lent,
    /// Lent, and on a GPU.
    Gpu,
}

impl Memory {
    pub fn segment(&self) -> Option<&Segment> {
        match self {
            Self::Allocated(segment) => Some(segment),
            Self::Shared(sharing) => Some(sharing.segment()),
            Self::Lent | Self::Gpu => None,
        }
    }
}

#[derive(Debug)]
pub(super) struct Entry {
    pub key: Key,
    pub span: Span,
    pub memory: Memory,
    /// See [`Listing::gpu_serial`].
    pub gpu_serial: u64,
    slot: Option<usize>,
    /// With the NIC, once that has been tried.
    registration: OnceLock<Option<Registration>>,
}

impl Entry {
    /// The address of the first `length` bytes of `access`, if `key` allows all of it and
    /// touching those cannot fault.
    pub fn reach(&self, key: Key, access: Access, length: usize) -> Verdict<*mut u8> {
        let span = self.span.part(key.admit(access)?, length);
        let pointer = access.aligned(span.address())?;
        // A lender's word is not enough to stake the process on.
        let lent = matches!(self.memory, Memory::Lent);
        if lent && !probe::usable(span, access.needs != Rights::READ) {
            return Err(Refusal::Unmapped);
        }
        Ok(pointer)
    }
}

/// What a domain shows to local peers.
#[derive(Debug)]
pub(super) struct Showcase {
    pub file: Descriptor,
    pub canary: Pages,
    board: Board,
}

#[derive(Debug, Default)]
struct State {
    entries: HashMap<u64, Arc<Entry>>,
    /// The channel of the peer at each seat. When it hangs up, that peer has stopped copying.
    seats: Vec<Option<Arc<Descriptor>>>,
    lowest_free_slot: usize,
    /// Starts at a random number, since both sides of a fork get the same hasher.
    draws: u64,
}

impl State {
    fn random(&mut self) -> u64 {
        self.draws = self.draws.wrapping_add(1);
        self.entries.hasher().hash_one(self.draws)
    }
}

#[derive(Debug)]
pub(super) struct Table {
    /// Whether regions may be mapped, by us and by peers.
    pub mapping: bool,
    pub nic: Nic,
    pub gpu: Arc<Gpu>,
    process: u32,
    showcase: OnceLock<Option<Showcase>>,
    state: Mutex<SleepLock, State>,
}

impl Table {
    pub fn new(mapping: bool, nic: Nic, gpu: Gpu, seed: u64) -> Self {
        Self {
            mapping,
            nic,
            gpu: Arc::new(gpu),
            process: process::id(),
            showcase: OnceLock::new(),
            state: Mutex::new(State { draws: seed, ..State::default() }),
        }
    }

    /// Made on first use, so that an endpoint with no one-sided traffic has none.
    pub fn showcase(&self) -> Option<&Showcase> {
        let create = || {
            let (board, file) = Board::create()?;
            let canary = cross_memory::canary(self.state.lock().random())?;
            Ok(Showcase { file, canary, board })
        };
        let explain = |cause: std::io::Error| {
            warn_once!("cannot list regions for local peers, so they take a slower path: {cause}");
        };
        self.showcase.get_or_init(|| create().map_err(explain).ok()).as_ref()
    }

    fn board(&self) -> Option<&Board> {
        self.showcase().map(|showcase| &showcase.board)
    }

    pub fn insert(&self, span: Span, memory: Memory, options: Options) -> Result<Arc<Entry>> {
        let invalid = |message| Err(Error::new(ErrorKind::Invalid, message));
        let (address, length) = (span.address().addr() as u64, span.len() as u64);
        if address.checked_add(length).is_none() {
            return invalid(format!("{length} bytes at {address:#x} pass the end of memory"));
        }
        let (on_gpu, registration) = (matches!(memory, Memory::Gpu), OnceLock::new());
        let atomic_domain = match options.atomic_domain {
            AtomicDomain::Nic => AtomicDomain::Nic,
            _ if on_gpu => AtomicDomain::Owner,
            _ => AtomicDomain::Cpu,
        };
        if atomic_domain == AtomicDomain::Nic {
            if !(address | length).is_multiple_of(8) {
                let what = format_args!("{length} bytes at {address:#x}");
                return invalid(format!("a NIC's atomics need whole 64-bit words, not {what}"));
            }
            if !options.rights.contains(Rights::ATOMIC) {
                return invalid(
                    "a region in the NIC's atomic domain needs the right to atomics".into(),
                );
            }
            // SAFETY: the memory outlives its entry, whose removal deregisters it.
            _ = registration.set(Some(unsafe { self.nic.register(span, options.rights) }?));
        }
        let board = self.board();
        let state = &mut *self.state.lock();
        let id = match options.id {
            Some(id) if state.entries.contains_key(&id) => {
                self.deregister(&registration);
                return invalid(format!("another region has the key {id:#x}"));
            }
            Some(id) => id,
            None => loop {
                let random = state.random();
                let id = board.map_or(random, |it| it.place(random, &mut state.lowest_free_slot));
                if !state.entries.contains_key(&id) {
                    break id;
                }
            },
        };
        let origin = if options.zero_based { 0 } else { address };
        let mappable = self.mapping && memory.segment().is_some();
        let key = Key { id, origin, length, rights: options.rights, mappable, atomic_domain };
        let gpu_serial = if on_gpu { state.random() | 1 } else { 0 };
        let slot = board.and_then(|board| board.list(Listing { key, address, gpu_serial }));
        if board.is_some() && slot.is_none() {
            let count = state.entries.len();
            warn_once!("with {count} regions open, local peers reach some by a slower path");
        }
        let entry = Arc::new(Entry { key, span, memory, gpu_serial, slot, registration });
        state.entries.insert(id, entry.clone());
        Ok(entry)
    }

    /// The region with this key, which stays registered while the result is held.
    pub fn find(&self, id: u64) -> Verdict<Arc<Entry>> {
        self.state.lock().entries.get(&id).cloned().ok_or(Refusal::Key)
    }

    /// The registration of `entry` with the NIC, made now if need be and if it can be.
    pub fn expose(&self, entry: &Entry) -> Option<Registration> {
        let Entry { span, key, .. } = *entry;
        let register = || {
            let barred = entry.gpu_serial != 0 && !self.gpu.suits_nic(span);
            (self.nic.is_allowed() && !barred && !span.address().is_null() && !span.is_empty())
                .then_some(())?;
            let explain =
                |error| warn_once!("{error}. Other machines reach that region more slowly");
            // SAFETY: the memory outlives its entry, whose removal deregisters it.
            unsafe { self.nic.register(span, key.rights) }.map_err(explain).ok()
        };
        *entry.registration.get_or_init(register)
    }

    fn deregister(&self, registration: &OnceLock<Option<Registration>>) {
        if let Some(&Some(registration)) = registration.get() {
            self.nic.deregister(registration);
        }
    }

    /// Carries out `action` at `target`, by the NIC if it is an atomic in that one's domain.
    ///
    /// # Safety
    /// `entry` is held and has admitted it there, and its local memory is valid.
    pub unsafe fn apply(&self, entry: &Entry, action: Action, target: *mut u8) -> Verdict<()> {
        match action {
            Action::Atomic(atomic, result) if entry.key.atomic_domain == AtomicDomain::Nic => {
                let registration = self.expose(entry).ok_or(Refusal::Nic)?;
                let earlier = self.nic.run(atomic, target, registration).map_err(|error| {
                    warn_once!("the NIC could not run an atomic on our own memory: {error}");
                    Refusal::Nic
                })?;
                // SAFETY: the caller's promise.
                unsafe { atomic.deliver(earlier, result) }
            }
            _ if entry.gpu_serial != 0 => {
                // SAFETY: the caller's promise.
                unsafe { self.gpu.apply(action, target, MemoryKind::Cuda) }.map_err(|error| {
                    warn_once!("cannot reach a region on our own GPU: {error}");
                    Refusal::Gpu
                })?
            }
            // SAFETY: the caller's promise.
            _ => unsafe { action.apply(target) },
        }
        Ok(())
    }

    /// Closes a region, and waits until the caller's `entry` is the last use of it.
    pub fn remove(&self, entry: &Arc<Entry>) {
        // In a forked child, the board and the segment are still the parent's.
        if process::id() != self.process {
            return;
        }
        let id = entry.key.id;
        let listed = self.board().zip(entry.slot);
        entry.memory.segment().map(Segment::revoke);
        listed.inspect(|(board, slot)| board.withdraw(*slot));
        self.state.lock().entries.remove(&id);

        let mut pause = Pause::default();
        while Arc::strong_count(entry) > 1 || listed.is_some_and(|(it, _)| self.is_claimed(it, id))
        {
            pause.once();
        }
        // Pairs with the release in each drop of the entry: their stores precede our caller's.
        fence(Acquire);
        self.deregister(&entry.registration);
        if let Some((board, slot)) = listed {
            let mut state = self.state.lock();
            board.free(slot);
            state.lowest_free_slot = state.lowest_free_slot.min(slot);
        }
        if let Memory::Allocated(segment) = &entry.memory {
            segment.discard();
        }
    }

    fn is_claimed(&self, board: &Board, id: u64) -> bool {
        self.state.lock().seats.iter().enumerate().any(|(seat, channel)| {
            board.is_claimed(seat, id) && channel.as_ref().is_some_and(|it| !it.hung_up())
        })
    }

    /// Gives the peer at the other end of `channel` a seat on the board, if one is free.
    pub fn seat(&self, channel: &Arc<Descriptor>) -> Option<usize> {
        let board = self.board()?;
        let seats = &mut self.state.lock().seats;
        let seat = seats.iter().position(Option::is_none).unwrap_or(seats.len());
        if seat == SEATS {
            warn_once!(
                "over {SEATS} local contexts use this endpoint; the rest take a slower path"
            );
            return None;
        }
        seats.resize(seats.len().max(seat + 1), None);
        // Its last holder may have died in the middle of a copy.
        board.release(seat);
        seats[seat] = Some(channel.clone());
        Some(seat)
    }

    /// Frees `seat` if its holder has hung up. Otherwise it may still copy, and is still waited for.
    pub fn unseat(&self, seat: usize) {
        self.state.lock().seats[seat].take_if(|channel| channel.hung_up());
    }
}
