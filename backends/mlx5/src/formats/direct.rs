//! What the plugin uses of `mlx5dv.h`, under its names there. `rdma-sys` has none of it.
#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_void};

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MLX5DV_UAR_ALLOC_TYPE_BF: u32 = 0;
pub const MLX5DV_UAR_ALLOC_TYPE_NC: u32 = 1;
pub const MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED: u32 = 1 << 31;
pub const MLX5DV_UMEM_MASK_DMABUF: u64 = 1;
pub const MLX5DV_OBJ_AH: u64 = 1 << 5;
pub const MLX5DV_OBJ_PD: u64 = 1 << 6;
pub const MLX5DV_QP_INIT_ATTR_MASK_DC: u64 = 2;
pub const MLX5DV_DCTYPE_DCT: u32 = 1;

#[repr(C)]
pub struct mlx5dv_devx_uar {
    pub reg_addr: *mut u64,
    pub base_addr: *mut c_void,
    pub page_id: u32,
}

#[repr(C)]
pub struct mlx5dv_devx_umem {
    pub umem_id: u32,
}

#[repr(C)]
pub struct mlx5dv_devx_umem_in {
    pub addr: usize,
    pub size: usize,
    pub access: u32,
    pub pgsz_bitmap: u64,
    pub comp_mask: u64,
    pub dmabuf_fd: c_int,
}

/// For each kind of object, the verbs object and where its description goes.
#[derive(Default)]
#[repr(C)]
pub struct mlx5dv_obj {
    pub qp: [[usize; 2]; 5],
    pub ah: [usize; 2],
    pub pd: [usize; 2],
}

#[derive(Default)]
#[repr(C)]
pub struct mlx5dv_pd {
    pub pdn: u32,
    pub comp_mask: u64,
}

#[derive(Default)]
#[repr(C)]
pub struct mlx5dv_ah {
    pub av: *const mlx5_wqe_av,
    pub comp_mask: u64,
}

#[derive(Default)]
#[repr(C)]
pub struct mlx5dv_dc_init_attr {
    pub dc_type: u32,
    pub dct_access_key: u64,
}

#[derive(Default)]
#[repr(C)]
pub struct mlx5dv_qp_init_attr {
    pub comp_mask: u64,
    pub create_flags: u32,
    pub dc_init_attr: mlx5dv_dc_init_attr,
    pub send_ops_flags: u64,
}

/// An address vector. The compact form is its first 16 bytes.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct mlx5_wqe_av {
    pub key: U64,
    pub dqp_dct: U32,
    pub stat_rate_sl: u8,
    pub fl_mlid: u8,
    /// On RoCE v2, the UDP source port.
    pub rlid: U16,
    pub reserved0: [u8; 4],
    pub rmac: [u8; 6],
    pub tclass: u8,
    pub hop_limit: u8,
    pub grh_gid_fl: U32,
    pub rgid: [u8; 16],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct mlx5_wqe_ctrl_seg {
    pub opmod_idx_opcode: U32,
    pub qpn_ds: U32,
    pub signature: [u8; 3],
    pub fm_ce_se: u8,
    pub imm: U32,
}

#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct mlx5_wqe_raddr_seg {
    pub raddr: U64,
    pub rkey: U32,
    pub reserved: U32,
}

#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct mlx5_wqe_data_seg {
    pub byte_count: U32,
    pub lkey: U32,
    pub addr: U64,
}

/// A completion entry. One that tells of success has its last three fields in the same places.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct mlx5_err_cqe {
    pub rsvd0: [u8; 54],
    pub vendor_err_synd: u8,
    pub syndrome: u8,
    pub s_wqe_opcode_qpn: U32,
    pub wqe_counter: U16,
    pub signature: u8,
    pub op_own: u8,
}
