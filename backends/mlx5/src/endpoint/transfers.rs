//! Gets, puts and atomics on a peer's registered memory.

use std::collections::VecDeque;

use halyard_hal::{Error, ErrorKind, Operation, Peer, Result, Sink, Span, Transfer};
use halyard_rdma::{Memory, unsupported};

use crate::bank::Bank;
use crate::pair::MESSAGE_LOG;
use crate::request::{Place, Work};
use crate::sender::Sender;

const PIECE: usize = 1 << MESSAGE_LOG;

struct Pending {
    ticket: u64,
    mark: u64,
    /// The hold on the local memory, or why the transfer never started.
    started: Result<Option<Memory>>,
    /// A result that comes in big-endian order.
    backwards: Option<Span>,
}

pub struct Transfers {
    sender: Sender,
    pending: VecDeque<Pending>,
    /// It ends every transfer that was not known to be complete. Later ones wait for a repair.
    failure: Option<Error>,
}

impl Transfers {
    pub fn new(pair: usize) -> Self {
        Self { sender: Sender::new(pair), pending: VecDeque::new(), failure: None }
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// # Safety
    /// The local span stays valid until the transfer has ended, or the bank is dropped.
    pub unsafe fn start(&mut self, bank: &Bank, transfer: &Transfer) -> bool {
        let Transfer { ticket, local, operation, .. } = *transfer;
        if self.has_failed() || !self.sender.has_room(bank, local.len() / PIECE + 1) {
            return false;
        }
        // SAFETY: the caller's promise.
        let started = unsafe { self.post(bank, transfer) };
        let fetches = matches!(operation, Operation::FetchAdd | Operation::CompareSwap);
        let backwards = (fetches && bank.adapter.can.big_endian_fetches).then_some(local);
        self.pending.push_back(Pending { ticket, mark: self.sender.mark, started, backwards });
        true
    }

    unsafe fn post(&mut self, bank: &Bank, transfer: &Transfer) -> Result<Option<Memory>> {
        let Transfer { local: span, operands: [value, expected], operation, .. } = *transfer;
        let copies = matches!(operation, Operation::Get | Operation::Put);
        if copies && span.is_empty() {
            return self.sender.post(bank, &Work::Nop).map(|()| None);
        }
        if !copies && (span.len() != 8 || !transfer.address.is_multiple_of(8)) {
            return Err(Error::new(ErrorKind::Invalid, "an atomic is on 8 aligned bytes"));
        }
        // SAFETY: the caller's promise.
        let memory = unsafe { bank.adapter.nic.borrow(span, operation != Operation::Put) }?;
        let local = Place { address: span.address() as u64, key: memory.local_key() };
        let remote = Place { address: transfer.address, key: transfer.key as u32 };
        for done in (0..span.len()).step_by(PIECE) {
            let (local, remote, length) =
                (local.plus(done), remote.plus(done), PIECE.min(span.len() - done));
            let work = match operation {
                Operation::Get => Work::Read { into: local, from: remote, length },
                Operation::Put => Work::Write { to: remote, from: local, length },
                Operation::FetchAdd => Work::FetchAdd { word: remote, result: local, value },
                Operation::CompareSwap => {
                    Work::CompareSwap { word: remote, result: local, value, expected }
                }
                _ => return Err(unsupported(format_args!("mlx5 has no {operation:?}"))),
            };
            self.sender.post(bank, &work)?;
        }
        Ok(Some(memory))
    }

    /// Says whether any ended.
    #[inline]
    pub fn poll(&mut self, bank: &Bank, peer: Peer, sink: &mut impl Sink) -> bool {
        let before = self.pending.len();
        if before > 0 {
            self.failure = self.sender.poll(bank).err();
        }
        let (completed, failure) = (self.sender.completed, &self.failure);
        while let Some(ended) =
            self.pending.pop_front_if(|it| it.mark <= completed || failure.is_some())
        {
            let result = ended
                .started
                .and(failure.clone().filter(|_| ended.mark > completed).map_or(Ok(()), Err));
            if let (Ok(()), Some(span)) = (&result, ended.backwards) {
                let word = span.address().cast::<u64>();
                // SAFETY: the span is lent until now, and has 8 bytes.
                unsafe { word.write_unaligned(u64::from_be(word.read_unaligned())) };
            }
            sink.finished(peer, ended.ticket, result);
        }
        self.pending.len() < before
    }
}
