//! Regions, as their owner holds them.

use std::sync::Arc;

use halyard_hal::{Result, Span};

use super::action::Action;
use super::atomic::AnyAtomic;
use super::key::Access;
use super::table::{Entry, Memory, Table};
use super::{Atomic, Key, Options, Rights, Word};

/// Memory that is open to peers.
///
/// Dropping it deregisters: that waits for operations that are touching the memory, and later ones
/// fail. Allocated memory is freed.
#[derive(Debug)]
pub struct Region {
    table: Arc<Table>,
    entry: Arc<Entry>,
}

impl Region {
    pub(super) fn open(
        table: &Arc<Table>,
        span: Span,
        memory: Memory,
        options: Options,
    ) -> Result<Self> {
        Ok(Self { entry: table.insert(span, memory, options)?, table: table.clone() })
    }

    /// What peers need to use the region.
    pub fn key(&self) -> Key {
        self.entry.key
    }

    /// The memory. Peers write it at any time, so it must not be put behind a reference.
    pub fn span(&self) -> Span {
        self.entry.span
    }

    /// Copies from `offset` into `into`.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.perform(offset, Action::Get(Span::of_mut(into)))
    }

    /// Copies `source` to `offset`.
    pub fn write(&self, offset: usize, source: &[u8]) -> Result<()> {
        self.perform(offset, Action::Put(Span::of(source)))
    }

    /// Runs `operation` on the word at `offset`, atomically with peers' operations on it, and
    /// returns the word's earlier value.
    pub fn atomic<W: Word>(&self, offset: usize, operation: Atomic<W>) -> Result<W> {
        let mut earlier = W::default();
        let action = Action::Atomic(AnyAtomic::new(operation), (&raw mut earlier).cast());
        self.perform(offset, action).map(|()| earlier)
    }

    fn perform(&self, offset: usize, action: Action) -> Result<()> {
        let mut key = self.key();
        // The rights bind the owner only where they are all that a lender allowed.
        if matches!(self.entry.memory, Memory::Allocated(_)) {
            key.rights = Rights::all();
        }
        let address = key.origin.wrapping_add(offset as u64);
        let access =
            Access { key: key.id, address, length: action.length() as u64, needs: action.needs() };
        let pointer = self.entry.reach(key, access, action.length());
        // SAFETY: the range was checked, and the callers above lend from references.
        let done = pointer.and_then(|it| unsafe { self.table.apply(&self.entry, action, it) });
        done.map_err(|refusal| refusal.explain("this endpoint", access))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.table.remove(&self.entry);
    }
}
