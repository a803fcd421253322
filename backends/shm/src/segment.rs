//! A mailbox's memory: an anonymous file, so a killed job leaves nothing behind.
//!
//! The file is sealed at its size, so no peer can shrink it under another's mapping.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use halyard_hal::{Card, Descriptor, Error, ErrorKind, Result, cpu};
use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, fcntl};

use crate::mailbox::{Front, Mailbox, RingState, Shape, Slot};

/// A mapped mailbox.
pub struct Segment {
    map: MmapRaw,
    shape: Shape,
    /// Whether its owner can sleep on our word, and we on its: see [`cpu::heavy_barrier`].
    pub takes_barriers: bool,
}

/// Where the slots and the payload bytes start, and where the file ends.
fn offsets(shape: Shape) -> [usize; 3] {
    let rings = shape.rings as usize;
    let slots = size_of::<Front>() + rings * size_of::<RingState>();
    let bytes = (slots + rings * shape.slots as usize * size_of::<Slot>()).next_multiple_of(4096);
    [slots, bytes, bytes + shape.all_bytes()]
}

impl Segment {
    /// Makes an empty mailbox, and the card with which peers map it.
    pub fn create(shape: Shape) -> Result<(Self, Card)> {
        let [.., length] = offsets(shape);
        let failed =
            |cause| Error::system(format_args!("make {length} bytes of shared memory"), cause);
        let file = Descriptor::memory(c"halyard-shm", length).map_err(failed)?;

        let words = [shape.rings, shape.slots, shape.bytes, cpu::accept_heavy_barriers().into()];
        let bytes = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let card = Card { bytes, descriptor: Some(Arc::new(file)) };
        Ok((Self::open(&card)?, card))
    }

    /// Maps the mailbox that `card` describes.
    pub fn open(card: &Card) -> Result<Self> {
        let malformed = || Error::new(ErrorKind::Protocol, "its shared memory is not a mailbox");
        let (Some(file), (&[rings, slots, bytes, barriers], [])) =
            (&card.descriptor, card.bytes.as_chunks())
        else {
            return Err(malformed());
        };
        let [rings, slots, bytes, barriers] =
            [rings, slots, bytes, barriers].map(u32::from_le_bytes);
        let sized =
            |value: u32, low, high| value.is_power_of_two() && (low..=high).contains(&value);
        if !((1..=1 << 10).contains(&rings)
            && sized(slots, 2, 1 << 16)
            && sized(bytes, 1 << 10, 1 << 26))
        {
            return Err(malformed());
        }
        let shape = Shape { rings, slots, bytes };
        let [.., length] = offsets(shape);
        let sealed =
            fcntl(file, FcntlArg::F_GET_SEALS).is_ok_and(|seals| seals & libc::F_SEAL_SHRINK != 0);
        if !sealed || nix::sys::stat::fstat(file).map(|stat| stat.st_size as usize) != Ok(length) {
            return Err(malformed());
        }
        let map = MmapOptions::new().len(length).map_raw(file.as_raw_fd()).map_err(|cause| {
            Error::system(format_args!("map {length} bytes of shared memory"), cause)
        })?;
        Ok(Self { map, shape, takes_barriers: barriers != 0 })
    }

    /// # Safety
    /// The view, and all that is made from it, is dropped before the segment.
    pub unsafe fn mailbox(&self) -> Mailbox {
        let [slots, bytes, _] = offsets(self.shape);
        let at = |offset| self.map.as_mut_ptr().wrapping_add(offset);
        let states = size_of::<Front>();
        // SAFETY: `offsets` leaves room for each part, aligned, and the mapping has that length.
        unsafe {
            Mailbox::new(self.shape, at(0).cast(), at(states).cast(), at(slots).cast(), at(bytes))
        }
    }

    pub fn len(&self) -> usize {
        self.map.len()
    }
}
