//! What this process has offered to local peers, for the service thread to hand out.
//!
//! A frame cannot carry a descriptor. It carries an unguessable token, for which the peer asks.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};

use halyard_hal::{Descriptor, Error, ErrorKind, Result, Span};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Allocation, Export, Import, Ticket};

enum Item {
    File(Weak<Descriptor>),
    /// Exported only when asked for, since an open descriptor keeps freed memory from going back.
    Chunk {
        base: u64,
        id: u64,
    },
}

#[derive(Default)]
struct Shelf {
    items: HashMap<u64, Item>,
    secret: RandomState,
    files: u64,
    /// How many items there were after the last pruning.
    pruned_to: usize,
}

fn shelf() -> MutexGuard<'static, Shelf> {
    static SHELF: LazyLock<Mutex<Shelf>> = LazyLock::new(Mutex::default);
    SHELF.lock().unwrap_or_else(PoisonError::into_inner)
}

fn still_there(base: u64, id: u64) -> Option<Allocation> {
    Allocation::of(base).ok().filter(|allocation| allocation.id == id)
}

impl Shelf {
    fn put(&mut self, name: (bool, u64), item: Item) -> u64 {
        if self.items.len() > 2 * self.pruned_to + 256 {
            self.items.retain(|_, item| match item {
                Item::File(file) => file.strong_count() > 0,
                Item::Chunk { base, id } => still_there(*base, *id).is_some(),
            });
            self.pruned_to = self.items.len();
        }
        let token = self.secret.hash_one(name) | 1;
        self.items.insert(token, item);
        token
    }
}

/// Offers `file` for as long as it lives, and gives its token, which is not 0.
pub(crate) fn put_file(file: &Arc<Descriptor>) -> u64 {
    let mut shelf = shelf();
    shelf.files += 1;
    let name = (false, shelf.files);
    shelf.put(name, Item::File(Arc::downgrade(file)))
}

/// The descriptor that `token` stands for, if it is still on offer.
pub fn descriptor_of(token: u64) -> Option<Arc<Descriptor>> {
    let (base, id) = match shelf().items.get(&token)? {
        Item::File(file) => return file.upgrade(),
        &Item::Chunk { base, id } => (base, id),
    };
    let export = Export::new(&still_there(base, id)?);
    let export = export.inspect_err(|why| halyard_config::debug!("{why}")).ok()?;
    Some(Arc::new(Descriptor::new(export.descriptor?)))
}

/// One allocation or chunk that a peer may import. It travels as its bytes.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Share {
    /// What it is.
    pub ticket: Ticket,
    /// What to ask [`descriptor_of`] for, if the ticket needs a descriptor.
    pub token: u64,
}

impl Share {
    /// Offers each allocation that `span` touches, in order, or says why one cannot be shared.
    pub fn all_of(span: Span) -> Result<Vec<Self>> {
        let offer = |allocation: Result<Allocation>| {
            let allocation @ Allocation { base, id, .. } = allocation?;
            let ticket = Ticket::new(&allocation)?;
            let shelve = || shelf().put((true, id), Item::Chunk { base, id });
            Ok(Self { ticket, token: if ticket.needs_descriptor() { shelve() } else { 0 } })
        };
        Allocation::under(span).map(offer).collect()
    }

    /// Those of `shares` that hold any of the `length` bytes at the owner's `address`.
    pub fn touched(shares: &[Self], address: u64, length: usize) -> impl Iterator<Item = &Self> {
        shares.iter().filter(move |share| share.overlap(address, length).is_some())
    }

    /// The copies that fill `local` from the owner's `address`, each as `(to, from, length)`.
    /// `imports` are those of the touched shares.
    pub fn locate(
        shares: &[Self],
        imports: &[Arc<Import>],
        address: u64,
        local: Span,
    ) -> Result<Vec<(u64, u64, usize)>> {
        let (mut copies, mut covered) = (Vec::new(), 0);
        let overlaps = shares.iter().filter_map(|share| share.overlap(address, local.len()));
        for ((inside, at, length), import) in overlaps.zip(imports) {
            if at == covered && inside + length <= import.length() {
                copies.push((
                    local.address() as u64 + at as u64,
                    import.address() + inside as u64,
                    length,
                ));
                covered += length;
            }
        }
        let gap = || {
            Error::new(ErrorKind::Protocol, "its allocations do not hold the bytes that it named")
        };
        (covered == local.len()).then_some(copies).ok_or_else(gap)
    }

    /// The part of the `length` bytes at the owner's `address` that lies in it: where that starts in
    /// the allocation and among those bytes, and its length.
    fn overlap(&self, address: u64, length: usize) -> Option<(usize, usize, usize)> {
        let Ticket { base, length: size, .. } = self.ticket;
        let start = address.max(base);
        let end = address.checked_add(length as u64)?.min(base.checked_add(size)?);
        (start < end)
            .then(|| ((start - base) as usize, (start - address) as usize, (end - start) as usize))
    }
}
