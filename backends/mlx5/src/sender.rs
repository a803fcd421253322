//! The CPU's side of one send queue.

use halyard_hal::Result;

use crate::bank::{BLOCK, Bank, Entry};
use crate::request::{Request, Work};

/// Counts of blocks. A completion names only a request's first block, so a request is complete when
/// `completed` reaches its mark, which is one past that block.
#[derive(Clone, Copy, Default)]
pub struct Sender {
    pub pair: usize,
    pub posted: u64,
    /// Of the latest request.
    pub mark: u64,
    pub completed: u64,
}

impl Sender {
    pub fn new(pair: usize) -> Self {
        Self { pair, ..Self::default() }
    }

    #[inline]
    pub fn has_room(&self, bank: &Bank, blocks: usize) -> bool {
        (self.posted - self.completed) as usize + blocks <= bank.depth
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.completed >= self.mark
    }

    /// Writes a request, for which there is room. The last before a doorbell must be `signalled`.
    #[inline]
    pub fn write(
        &mut self,
        bank: &Bank,
        work: &Work<'_>,
        vector: &[u8],
        signalled: bool,
    ) -> Result<()> {
        let pair = &bank.pairs[self.pair];
        self.mark = self.posted + 1;
        for block in Request::new(work, vector).seal(pair.number, self.posted as u16, signalled) {
            let place = self.posted as usize & (bank.depth - 1);
            bank.work.buffer.write(pair.site.blocks + place * BLOCK, block)?;
            self.posted += 1;
        }
        Ok(())
    }

    /// Writes the last request of a batch on RC, and rings.
    #[inline]
    pub fn post(&mut self, bank: &Bank, work: &Work<'_>) -> Result<()> {
        self.write(bank, work, &[], true)?;
        bank.pairs[self.pair].uar.ring(bank.announce(self.pair, self.posted as u16)?);
        Ok(())
    }

    /// Says whether more has completed. After an error the queue is dead.
    #[inline]
    pub fn poll(&mut self, bank: &Bank) -> Result<bool> {
        let before = self.completed;
        match bank.entry(self.pair)? {
            Entry::Empty => {}
            Entry::Done(counter) => {
                self.completed += u64::from(counter.wrapping_add(1).wrapping_sub(before as u16));
            }
            Entry::Failed(syndrome) => return Err(syndrome.into()),
        }
        Ok(self.completed != before)
    }
}
