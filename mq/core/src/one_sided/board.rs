//! The board: shared memory where a domain lists its regions for local peers.
//!
//! With it a peer checks a key, and copies by cross-memory attach, without asking anyone. The peer
//! first writes the key to its seat, then looks for the listing. The owner first withdraws the
//! listing, then waits until no seat holds the key. All four steps are sequentially consistent, so
//! either the peer finds no listing or the owner waits for the copy.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64};

use halyard_hal::Descriptor;

use super::segment::{Pages, READ_WRITE};
use super::{Key, Rights};

const SLOT_BITS: u32 = 14;
const SLOTS: usize = 1 << SLOT_BITS;
/// How many slots from its home a listing may be.
const WINDOW: usize = 8;
pub(super) const SEATS: usize = 4096;

const FREE: u8 = 0;
const LISTED: u8 = 1;
const WITHDRAWN: u8 = 2;

#[repr(C)]
struct Layout {
    seats: [Seat; SEATS],
    slots: [Slot; SLOTS],
}

#[repr(C, align(64))]
struct Seat {
    key: AtomicU64,
    claiming: AtomicU8,
}

#[repr(C)]
struct Slot {
    id: AtomicU64,
    origin: AtomicU64,
    length: AtomicU64,
    address: AtomicU64,
    gpu_serial: AtomicU64,
    state: AtomicU8,
    rights: AtomicU8,
    mappable: AtomicU8,
}

/// A region as the board shows it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Listing {
    pub key: Key,
    /// Its first byte in the owner's process.
    pub address: u64,
    /// 0 for host memory. On a GPU, a number that tells it from other regions with the same key.
    pub gpu_serial: u64,
}

/// A mapping of a board, the owner's or a peer's.
#[derive(Debug)]
pub(super) struct Board(Pages);

/// Spreads the upper bits of a key, which is where programs that choose keys put their counters.
fn scatter(id: u64) -> usize {
    ((id >> SLOT_BITS).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS)) as usize
}

fn window(id: u64) -> impl Iterator<Item = usize> {
    let home = id as usize % SLOTS + scatter(id);
    (home..home + WINDOW).map(|slot| slot % SLOTS)
}

impl Board {
    pub fn create() -> io::Result<(Self, Descriptor)> {
        let file = Descriptor::memory(c"halyard-board", size_of::<Layout>())?;
        Ok((Self::map(&file)?, file))
    }

    pub fn map(file: &Descriptor) -> io::Result<Self> {
        Pages::map_sealed(file, size_of::<Layout>(), READ_WRITE).map(Self)
    }

    fn layout(&self) -> &Layout {
        // SAFETY: the mapping is that long, and the layout is atomics for which all bits are valid.
        unsafe { &*self.0.start().cast() }
    }

    fn is_free(&self, slot: usize) -> bool {
        self.layout().slots[slot].state.load(Relaxed) == FREE
    }

    /// Changes the low bits of `random` so that its listing would get the first free slot from
    /// `lowest`, which it advances. So a few regions at a time touch few pages.
    pub fn place(&self, random: u64, lowest: &mut usize) -> u64 {
        *lowest = (*lowest..SLOTS).find(|&slot| self.is_free(slot)).unwrap_or(SLOTS);
        random >> SLOT_BITS << SLOT_BITS | ((*lowest + SLOTS - scatter(random)) % SLOTS) as u64
    }

    /// Lists a region and returns its slot, if one is free. One thread at a time may call it.
    pub fn list(&self, Listing { key, address, gpu_serial }: Listing) -> Option<usize> {
        let index = window(key.id).find(|&slot| self.is_free(slot))?;
        let slot = &self.layout().slots[index];
        slot.origin.store(key.origin, Relaxed);
        slot.length.store(key.length, Relaxed);
        slot.address.store(address, Relaxed);
        slot.gpu_serial.store(gpu_serial, Relaxed);
        slot.rights.store(key.rights.bits(), Relaxed);
        slot.mappable.store(key.mappable.into(), Relaxed);
        // After the rest: a peer may pair this key with the state of the slot's last listing.
        slot.id.store(key.id, Release);
        slot.state.store(LISTED, SeqCst);
        Some(index)
    }

    /// Hides a listing from later claims, and keeps it whole for those that have found it.
    pub fn withdraw(&self, slot: usize) {
        self.layout().slots[slot].state.store(WITHDRAWN, SeqCst);
    }

    /// Lets a withdrawn slot be used again, once nobody claims its key.
    pub fn free(&self, slot: usize) {
        self.layout().slots[slot].state.store(FREE, Relaxed);
    }

    /// Whether the peer at `seat` may be using the region with key `id`.
    pub fn is_claimed(&self, seat: usize, id: u64) -> bool {
        let seat = &self.layout().seats[seat];
        seat.claiming.load(SeqCst) != 0 && seat.key.load(SeqCst) == id
    }

    /// Ends the claim at `seat`.
    pub fn release(&self, seat: usize) {
        self.layout().seats[seat].claiming.store(0, Release);
    }

    /// Runs `work` on the listing of `id`, if there is one. The owner cannot finish deregistering
    /// the region meanwhile.
    pub fn claim<T>(&self, seat: usize, id: u64, work: impl FnOnce(Listing) -> T) -> Option<T> {
        let Layout { seats, slots } = self.layout();
        seats[seat].key.store(id, Release);
        seats[seat].claiming.store(1, SeqCst);
        let listed = |slot: &&Slot| slot.state.load(SeqCst) == LISTED && slot.id.load(SeqCst) == id;
        let result = window(id).map(|slot| &slots[slot]).find(listed).map(|slot| {
            let key = Key {
                id,
                origin: slot.origin.load(Relaxed),
                length: slot.length.load(Relaxed),
                rights: Rights::from_bits_truncate(slot.rights.load(Relaxed)),
                mappable: slot.mappable.load(Relaxed) != 0,
                // No atomic goes by a listing.
                atomic_domain: super::AtomicDomain::Cpu,
            };
            let (address, gpu_serial) = (slot.address.load(Relaxed), slot.gpu_serial.load(Relaxed));
            work(Listing { key, address, gpu_serial })
        });
        self.release(seat);
        result
    }
}
