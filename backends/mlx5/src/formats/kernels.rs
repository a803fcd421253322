//! How kernels find the queues. It mirrors `halyard/device/mlx5/layout.cuh`, which explains it.

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::direct::mlx5_wqe_av;

pub const WINDOWS: usize = 64;
pub const TALLIES: usize = 32;
pub const MARK_BITS: u32 = 48;

pub const POSITION: u64 = (1 << 56) - 1;
pub const TICKET: u64 = POSITION | 3 << 62;
pub const TAIL_SHIFT: u32 = 56;
pub const UNLISTED: u64 = 1 << 61;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Shape {
    pub depth_log: u8,
    pub chunk_log: u8,
    pub vector_segments: u8,
    pub nics: u8,
    pub exclusive: u8,
    pub shared: u8,
    pub mapping: u8,
    pub flags: u8,
}

impl Shape {
    pub const BY_BLOCK: u8 = 0;
    pub const BY_SM: u8 = 1;
    pub const BY_WARP: u8 = 2;
    pub const IN_HOST: u8 = 1;
    pub const DUMPS: u8 = 2;
    pub const BIG_ENDIAN_FETCHES: u8 = 4;
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Key {
    pub address: u64,
    pub remote: U32,
    pub local: U32,
}

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Port {
    pub vector: mlx5_wqe_av,
    pub scratch: Key,
    pub keys: [Key; WINDOWS],
    pub padding: [u8; 64],
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SendQueue {
    pub blocks: u64,
    pub record: u64,
    pub doorbell: u64,
    pub number: u32,
    pub rank: i32,
    pub entry: u64,
    pub busy: u64,
    pub bit: u64,
    pub shape: Shape,
    pub reserved: u64,
    pub turn: u64,
    pub completed: u64,
    pub failure: u64,
    pub more_padding: [u64; 4],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Root {
    pub chunks: [u64; WINDOWS],
    pub tallies: u64,
    pub padding: [u64; 15],
}
