//! Queue pairs of one adapter that share two pieces of memory: one for their work and completion
//! queues, and one for their doorbell records.

use std::fmt;
use std::sync::Arc;

use halyard_hal::plugin::queues::LentGpu;
use halyard_hal::{Error, ErrorKind, Result};
use halyard_rdma::Route;
use zerocopy::{FromZeros, IntoBytes};

use crate::adapter::Adapter;
use crate::buffer::{Buffer, Umem};
use crate::formats::direct::mlx5_err_cqe;
use crate::formats::firmware::*;
use crate::pair::{COMPLETION_BYTES, Pair, RECORD_BYTES, Site};
use crate::uar::Uar;

pub const BLOCK: usize = SEND_WQE_BB as usize;

/// What kind of pairs to make, and where.
#[derive(Clone, Copy, Default)]
pub struct Recipe {
    pub count: usize,
    pub depth: usize,
    pub is_dc: bool,
    pub gpu: Option<LentGpu>,
    pub work_in_gpu: bool,
    pub records_in_gpu: bool,
}

/// The fields drop in the order that firmware demands, also when making them fails half way.
pub struct Bank {
    pub pairs: Vec<Pair>,
    pub work: Umem,
    pub records: Umem,
    pub depth: usize,
    pub adapter: Arc<Adapter>,
}

/// What a pair's completion entry says.
pub enum Entry {
    Empty,
    /// All is complete up to the request whose first block has these low bits.
    Done(u16),
    Failed(Syndrome),
}

impl Bank {
    /// The pairs take turns among `uars`.
    pub fn new(adapter: &Arc<Adapter>, recipe: Recipe, uars: &[Arc<Uar>]) -> Result<Self> {
        let Recipe { count, depth, gpu, .. } = recipe;
        let stride = depth * BLOCK + COMPLETION_BYTES;
        let work = Umem::new(adapter, Buffer::new(gpu, recipe.work_in_gpu, count * stride)?)?;
        let records = Buffer::new(gpu, recipe.records_in_gpu, count * RECORD_BYTES)?;
        let records = Umem::new(adapter, records)?;
        let mut this = Self { pairs: Vec::new(), work, records, depth, adapter: adapter.clone() };
        for (index, uar) in (0..count).zip(uars.iter().cycle()) {
            let (blocks, record) = (index * stride, index * RECORD_BYTES);
            let site = Site { blocks, entry: blocks + depth * BLOCK, record };
            this.wipe(site)?;
            let memory = [&this.work, &this.records];
            this.pairs.push(Pair::new(adapter, memory, site, uar.clone(), recipe.is_dc)?);
        }
        Ok(this)
    }

    /// Takes a pair from any state to that of a new one, connected to the pair `partner`.
    pub fn renew(&self, pair: usize, route: &Route, partner: u32) -> Result<()> {
        let pair = &self.pairs[pair];
        pair.reset(&self.adapter)?;
        self.wipe(pair.site)?;
        pair.connect(&self.adapter, route, partner)
    }

    /// Prepares the memory of a pair that is new or reset.
    fn wipe(&self, site: Site) -> Result<()> {
        self.work.buffer.write(site.entry, &[0xff; COMPLETION_BYTES])?;
        self.records.buffer.write(site.record, &[0; RECORD_BYTES])
    }

    /// Tells the pair that `end` blocks are written, and returns what to ring its doorbell with.
    #[inline]
    pub fn announce(&self, pair: usize, end: u16) -> Result<u64> {
        let (pair, mut record) = (&self.pairs[pair], [0; 2]);
        record[SND_DBR as usize] = u32::from(end).to_be();
        self.records.buffer.store(pair.site.record, zerocopy::transmute!(record))?;
        Ok(Uar::chime(pair.number, end))
    }

    /// The latest count in the pair's record.
    pub fn announced(&self, pair: usize) -> Result<u16> {
        let record: [u32; 2] =
            zerocopy::transmute!(self.records.buffer.load(self.pairs[pair].site.record)?);
        Ok(u32::from_be(record[SND_DBR as usize]) as u16)
    }

    #[inline]
    pub fn entry(&self, pair: usize) -> Result<Entry> {
        let (start, mut entry) = (self.pairs[pair].site.entry, mlx5_err_cqe::new_zeroed());
        // The last word holds both the opcode and the count.
        entry.as_mut_bytes()[56..].copy_from_slice(&self.work.buffer.load(start + 56)?);
        Ok(match u32::from(entry.op_own >> 4) {
            CQE_INVALID => Entry::Empty,
            CQE_REQ => Entry::Done(entry.wqe_counter.get()),
            _ => {
                self.work.buffer.read(start, entry.as_mut_bytes())?;
                Entry::Failed(Syndrome(u16::from_le_bytes([entry.vendor_err_synd, entry.syndrome])))
            }
        })
    }
}

/// Why a request failed: the standard reason in the high byte, and the vendor's in the low one.
#[derive(Clone, Copy)]
pub struct Syndrome(pub u16);

impl Syndrome {
    fn meaning(self) -> (ErrorKind, &'static str) {
        use ErrorKind::{Access, PeerLost, Protocol, System};
        match u32::from(self.0 >> 8) {
            CQE_SYNDROME_LOCAL_LENGTH_ERR => (System, "a length is wrong"),
            CQE_SYNDROME_LOCAL_QP_OP_ERR => (System, "the request is malformed"),
            CQE_SYNDROME_LOCAL_PROT_ERR => (Access, "the local memory is not registered"),
            CQE_SYNDROME_WR_FLUSH_ERR => {
                (PeerLost, "an earlier request had failed, or one of the peer's")
            }
            CQE_SYNDROME_REMOTE_INVAL_REQ_ERR => {
                (Protocol, "the peer's NIC found the request invalid")
            }
            CQE_SYNDROME_REMOTE_ACCESS_ERR => {
                (Access, "the peer's memory is not registered for it")
            }
            CQE_SYNDROME_REMOTE_OP_ERR => (System, "the peer's NIC could not carry it out"),
            CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR => (PeerLost, "the peer did not answer any retry"),
            _ => (System, "the reason is unknown"),
        }
    }
}

impl fmt::Display for Syndrome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([vendor, syndrome], meaning) = (self.0.to_le_bytes(), self.meaning().1);
        write!(f, "the NIC reports syndrome {syndrome:#04x} (vendor's {vendor:#04x}): {meaning}")
    }
}

impl From<Syndrome> for Error {
    fn from(syndrome: Syndrome) -> Self {
        Self::new(syndrome.meaning().0, syndrome)
    }
}
