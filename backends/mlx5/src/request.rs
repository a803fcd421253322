//! Work requests as the CPU writes them: a control segment, on DC an address vector, the remote
//! address, and a body.

use zerocopy::IntoBytes;

use crate::bank::BLOCK;
use crate::formats::direct::*;
use crate::formats::firmware::*;

const SEGMENT: usize = 16;
pub const MAX_BLOCKS: usize = 4;
/// The most that a [`Work::Store`] on RC holds.
pub const MAX_INLINE: usize = MAX_BLOCKS * BLOCK - 2 * SEGMENT - 4;
/// The modifiers of a masked atomic.
const FOUR_BYTES: u32 = 8 << 24;
const EIGHT_BYTES: u32 = 9 << 24;

/// An address in registered memory, with the key of its end.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub address: u64,
    pub key: u32,
}

impl Place {
    pub fn plus(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }
}

pub enum Work<'a> {
    Nop,
    /// Has the NIC read a byte, which makes its earlier writes to the same GPU visible there.
    Dump(Place),
    /// A write whose bytes travel in the request.
    Store {
        to: Place,
        bytes: &'a [u8],
    },
    Write {
        to: Place,
        from: Place,
        length: usize,
    },
    Read {
        into: Place,
        from: Place,
        length: usize,
    },
    FetchAdd {
        word: Place,
        result: Place,
        value: u64,
    },
    CompareSwap {
        word: Place,
        result: Place,
        value: u64,
        expected: u64,
    },
    /// An atomic on 4 or 8 bytes. An add has a value and the top bits of its fields. A compare-swap has a
    /// value, what it expects, and the bits of each that count.
    Masked {
        opcode: u32,
        width: usize,
        word: Place,
        result: Place,
        operands: &'a [u64],
    },
}

pub struct Request {
    bytes: [u8; MAX_BLOCKS * BLOCK],
    length: usize,
    opcode: u32,
}

impl Request {
    /// `vector` is empty on RC.
    #[inline]
    pub fn new(work: &Work<'_>, vector: &[u8]) -> Self {
        let (opcode, remote) = match *work {
            Work::Nop => (OPCODE_NOP, None),
            Work::Dump(_) => (OPCODE_DUMP, None),
            Work::Store { to, .. } | Work::Write { to, .. } => (OPCODE_RDMA_WRITE, Some(to)),
            Work::Read { from, .. } => (OPCODE_RDMA_READ, Some(from)),
            Work::FetchAdd { word, .. } => (OPCODE_ATOMIC_FA, Some(word)),
            Work::CompareSwap { word, .. } => (OPCODE_ATOMIC_CS, Some(word)),
            Work::Masked { opcode, width: 4, word, .. } => (opcode | FOUR_BYTES, Some(word)),
            Work::Masked { opcode, word, .. } => (opcode | EIGHT_BYTES, Some(word)),
        };
        let mut this = Self { bytes: [0; _], length: SEGMENT, opcode };
        if let Some(Place { address, key }) = remote {
            let remote =
                mlx5_wqe_raddr_seg { raddr: address.into(), rkey: key.into(), reserved: 0.into() };
            this.push(vector).push(remote.as_bytes());
        }
        match *work {
            Work::Nop => {}
            Work::Dump(local) => this.data(local, 1),
            Work::Store { bytes, .. } => {
                this.push(&(INLINE_SEG | bytes.len() as u32).to_be_bytes()).push(bytes);
            }
            Work::Write { from: local, length, .. } | Work::Read { into: local, length, .. } => {
                this.data(local, length);
            }
            Work::FetchAdd { result, value, .. } => this.atomic(&[value, 0], result, 8),
            Work::CompareSwap { result, value, expected, .. } => {
                this.atomic(&[value, expected], result, 8);
            }
            Work::Masked { operands, result, width, .. } => this.atomic(operands, result, width),
        }
        this
    }

    /// Its blocks, once it is known where in which queue they go.
    #[inline]
    pub fn seal(&mut self, number: u32, position: u16, signalled: bool) -> &[[u8; BLOCK]] {
        let control = mlx5_wqe_ctrl_seg {
            opmod_idx_opcode: (self.opcode | u32::from(position) << 8).into(),
            qpn_ds: (number << 8 | self.length.div_ceil(SEGMENT) as u32).into(),
            signature: [0; 3],
            fm_ce_se: if signalled { WQE_CTRL_CQ_UPDATE as u8 } else { 0 },
            imm: 0.into(),
        };
        self.bytes[..SEGMENT].copy_from_slice(control.as_bytes());
        &self.bytes.as_chunks().0[..self.length.div_ceil(BLOCK)]
    }

    #[inline]
    fn push(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
        self
    }

    fn atomic(&mut self, operands: &[u64], result: Place, width: usize) {
        for operand in operands {
            self.push(&operand.to_be_bytes()[8 - width..]);
        }
        self.length = self.length.next_multiple_of(SEGMENT);
        self.data(result, width);
    }

    #[inline]
    fn data(&mut self, Place { address, key }: Place, length: usize) {
        let byte_count = (length as u32).into();
        self.push(
            mlx5_wqe_data_seg { byte_count, lkey: key.into(), addr: address.into() }.as_bytes(),
        );
    }
}
