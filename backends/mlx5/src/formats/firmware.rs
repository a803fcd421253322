//! Command mailboxes and the adapter's constants, under their names in Linux's `mlx5_ifc.h`.
#![allow(non_upper_case_globals)]

/// Some bits of a mailbox, counted from the top bit of its first byte.
#[derive(Clone, Copy)]
pub struct Field {
    pub offset: usize,
    pub bits: usize,
}

macro_rules! layouts {
    ($($layout:ident $([$bytes:literal])? { $($field:ident: $offset:literal + $bits:literal,)* })*) => {
        $(pub mod $layout {
            $(pub const BYTES: usize = $bytes;)?
            $(pub const $field: super::Field = super::Field { offset: $offset, bits: $bits };)*
        })*
        #[allow(dead_code, reason = "the test's list")]
        pub const FIELDS: &[(&str, &str, Field)] =
            &[$($((stringify!($layout), stringify!($field), $layout::$field),)*)*];
        #[allow(dead_code, reason = "the test's list")]
        pub const SIZES: &[(&str, usize)] = &[$($((stringify!($layout), $bytes),)?)*];
    };
}

layouts! {
    query_hca_cap_in[16] { opcode: 0 + 16, op_mod: 0x30 + 16, }
    query_hca_cap_out[4112] { status: 0 + 8, syndrome: 0x20 + 32, capability: 0x80 + 0x8000, }
    cmd_hca_cap {
        log_max_qp_sz: 0x88 + 8,
        log_max_ra_req_dc: 0x12a + 6,
        cqe_version: 0x1fc + 4,
        compact_address_vector: 0x200 + 1,
        dct: 0x21a + 1,
        atomic: 0x21e + 1,
        cq_oi: 0x220 + 1,
        log_bf_reg_size: 0x26b + 5,
    }
    atomic_caps {
        atomic_req_8B_endianness_mode: 0x40 + 2,
        atomic_operations: 0x90 + 16,
        atomic_size_qp: 0xb0 + 16,
        atomic_size_dc: 0xd0 + 16,
    }
    roce_cap { qp_ts_format: 0x1e + 2, }
    create_cq_in[272] {
        cq_context: 0x80 + 512,
        cq_umem_offset: 0x280 + 64,
        cq_umem_id: 0x2c0 + 32,
        cq_umem_valid: 0x2e0 + 1,
    }
    create_cq_out[16] { cqn: 0x48 + 24, }
    cqc {
        dbr_umem_valid: 0x6 + 1,
        cc: 0xb + 1,
        oi: 0xe + 1,
        dbr_umem_id: 0x20 + 32,
        log_cq_size: 0x63 + 5,
        uar_page: 0x68 + 24,
        c_eqn: 0xb8 + 8,
        dbr_addr: 0x1c0 + 64,
    }
    create_qp_in[272] {
        qpc: 0xc0 + 1856,
        wq_umem_offset: 0x800 + 64,
        wq_umem_id: 0x840 + 32,
        wq_umem_valid: 0x860 + 1,
    }
    create_qp_out[16] { qpn: 0x48 + 24, }
    rst2init_qp_in[272] { qpn: 0x48 + 24, qpc: 0xc0 + 1856, }
    rst2init_qp_out[16] {}
    qp_2rst_in[16] { qpn: 0x48 + 24, }
    qpc {
        st: 0x8 + 8,
        pm_state: 0x13 + 2,
        pd: 0x28 + 24,
        mtu: 0x40 + 3,
        log_msg_max: 0x43 + 5,
        log_sq_size: 0x51 + 4,
        ts_format: 0x58 + 2,
        uar_page: 0x68 + 24,
        remote_qpn: 0xa8 + 24,
        primary_address_path: 0xc0 + 352,
        log_sra_max: 0x388 + 3,
        retry_count: 0x38d + 3,
        cqn_snd: 0x3e8 + 24,
        log_rra_max: 0x488 + 3,
        atomic_mode: 0x48c + 4,
        rre: 0x490 + 1,
        rwe: 0x491 + 1,
        rae: 0x492 + 1,
        cqn_rcv: 0x4e8 + 24,
        dbr_addr: 0x500 + 64,
        rq_type: 0x565 + 3,
        dbr_umem_valid: 0x683 + 1,
        dbr_umem_id: 0x720 + 32,
    }
    ads {
        pkey_index: 0x10 + 16,
        grh: 0x28 + 1,
        rlid: 0x30 + 16,
        ack_timeout: 0x40 + 5,
        src_addr_index: 0x48 + 8,
        hop_limit: 0x58 + 8,
        tclass: 0x64 + 8,
        rgid_rip: 0x80 + 128,
        dscp: 0x10a + 6,
        udp_sport: 0x110 + 16,
        eth_prio: 0x121 + 3,
        sl: 0x124 + 4,
        vhca_port_num: 0x128 + 8,
        rmac_47_32: 0x130 + 16,
        rmac_31_0: 0x140 + 32,
    }
}

macro_rules! constants {
    ($($name:ident = $value:expr,)*) => {
        $(pub const $name: u32 = $value;)*
        #[allow(dead_code, reason = "the test's list")]
        pub const CONSTANTS: &[(&str, u32)] = &[$((concat!("MLX5_", stringify!($name)), $name)),*];
    };
}

constants! {
    CMD_OP_QUERY_HCA_CAP = 0x100,
    CMD_OP_CREATE_CQ = 0x400,
    CMD_OP_CREATE_QP = 0x500,
    CMD_OP_RST2INIT_QP = 0x502,
    CMD_OP_INIT2RTR_QP = 0x503,
    CMD_OP_RTR2RTS_QP = 0x504,
    CMD_OP_2RST_QP = 0x50a,
    CAP_GENERAL = 0,
    CAP_ATOMIC = 3,
    CAP_ROCE = 4,
    ATOMIC_OPS_CMP_SWAP = 1,
    ATOMIC_OPS_FETCH_ADD = 2,
    ATOMIC_OPS_EXTENDED_CMP_SWAP = 4,
    ATOMIC_OPS_EXTENDED_FETCH_ADD = 8,
    ATOMIC_MODE_IB_COMP = 1,
    ATOMIC_MODE_8B = 3,
    QPC_ST_RC = 0,
    QPC_ST_DCI = 5,
    QPC_PM_STATE_MIGRATED = 3,
    QPC_RQ_TYPE_ZERO_SIZE_RQ = 3,
    QPC_TIMESTAMP_FORMAT_DEFAULT = 1,
    SND_DBR = 1,
    SEND_WQE_BB = 64,
    OPCODE_NOP = 0x00,
    OPCODE_RDMA_WRITE = 0x08,
    OPCODE_RDMA_READ = 0x10,
    OPCODE_ATOMIC_CS = 0x11,
    OPCODE_ATOMIC_FA = 0x12,
    OPCODE_ATOMIC_MASKED_CS = 0x14,
    OPCODE_ATOMIC_MASKED_FA = 0x15,
    OPCODE_DUMP = 0x23,
    WQE_CTRL_CQ_UPDATE = 8,
    INLINE_SEG = 1 << 31,
    EXTENDED_UD_AV = 1 << 31,
    CQE_REQ = 0,
    CQE_INVALID = 15,
    CQE_SYNDROME_LOCAL_LENGTH_ERR = 0x01,
    CQE_SYNDROME_LOCAL_QP_OP_ERR = 0x02,
    CQE_SYNDROME_LOCAL_PROT_ERR = 0x04,
    CQE_SYNDROME_WR_FLUSH_ERR = 0x05,
    CQE_SYNDROME_REMOTE_INVAL_REQ_ERR = 0x12,
    CQE_SYNDROME_REMOTE_ACCESS_ERR = 0x13,
    CQE_SYNDROME_REMOTE_OP_ERR = 0x14,
    CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR = 0x15,
}
