//! Every layout of the plugin's and of the kernels', as assertions that a compiler checks against the
//! headers that define it.

use std::fmt::Write;
use std::fs;
use std::mem::offset_of;
use std::process::Command;

use halyard_tests::{Run, Scratch, cached, staged};

use crate::formats::direct::*;
use crate::formats::firmware::{CONSTANTS, FIELDS, SIZES};
use crate::formats::kernels::*;

const LINUX: &str = "typedef unsigned char u8;\n#define BIT(n) (1ul << (n))\n#define BIT_ULL BIT\n\
                     #define DECLARE_FLEX_ARRAY(type, name) type name[0]\n#include <mlx5_ifc.h>\n";
const VENDOR: &str = "#include <infiniband/mlx5dv.h>\n#include <gpunetio/host/mlx5_ifc.h>\n\
                      #include <gpunetio/host/mlx5_prm.h>\n#include <kernel-constants.h>\n";
const KERNELS: &str =
    "#include <halyard/device.cuh>\nusing namespace halyard::device::detail::mlx5;\n";

/// Expressions, and the value that each must have.
type Claims = Vec<(String, u64)>;

fn check(language: &str, prelude: &str, claims: Claims) {
    let mut source =
        format!("#include <assert.h>\n#include <stddef.h>\n#include <stdint.h>\n{prelude}");
    for (expression, value) in claims {
        writeln!(
            source,
            "static_assert(({expression}) == {value}ul, \"{expression} is not {value}\");"
        )
        .unwrap();
    }
    let (scratch, mut compiler) = (Scratch::new(), Command::new("cc"));
    fs::write(scratch.join("claims"), source).unwrap();
    for folder in [cached("linux-mlx5"), cached("nvshmem/include"), staged("include")] {
        compiler.arg("-isystem").arg(folder);
    }
    compiler.args(["-fsyntax-only", "-x", language]).arg(scratch.join("claims")).run().succeeded();
}

/// In these headers a structure has a byte for each bit.
fn mailboxes(lacking: &[&str]) -> Claims {
    let mut claims = Claims::new();
    for (layout, name, field) in FIELDS {
        if !lacking.contains(&format!("{layout}.{name}").as_str()) {
            let layout = format!("struct mlx5_ifc_{layout}_bits");
            claims.push((format!("offsetof({layout}, {name})"), field.offset as u64));
            claims.push((format!("sizeof((({layout} *)0)->{name})"), field.bits as u64));
        }
    }
    let size = |&(layout, bytes): &(&str, usize)| {
        (format!("sizeof(struct mlx5_ifc_{layout}_bits)"), bytes as u64 * 8)
    };
    claims.into_iter().chain(SIZES.iter().map(size)).collect()
}

#[test]
fn mailboxes_are_those_of_linux() {
    // The kernel never makes a queue in a user's memory, so some versions leave these unnamed.
    let lacking = [
        "cqc.dbr_umem_id",
        "cqc.c_eqn",
        "create_cq_in.cq_umem_id",
        "create_cq_in.cq_umem_offset",
        "qpc.dbr_umem_id",
        "create_qp_in.wq_umem_id",
        "create_qp_in.wq_umem_offset",
    ];
    check("c", LINUX, mailboxes(&lacking));
}

#[test]
fn mailboxes_and_constants_are_the_vendors() {
    let constants =
        CONSTANTS.iter().map(|&(name, value)| (format!("(uint32_t){name}"), value.into()));
    check("c", VENDOR, mailboxes(&[]).into_iter().chain(constants).collect());
}

/// The offsets of these fields, and with `whole` the size too.
macro_rules! structures {
    ($($(#[$whole:ident])? $name:ident { $($field:ident)* })*) => {{
        let mut claims = Claims::new();
        $(
            let name = concat!("struct ", stringify!($name));
            $(claims.push((format!("offsetof({name}, {})", stringify!($field)), offset_of!($name, $field) as u64));)*
            if !stringify!($($whole)?).is_empty() {
                claims.push((format!("sizeof({name})"), size_of::<$name>() as u64));
            }
        )*
        claims
    }};
}

macro_rules! constants {
    ($($name:expr),*) => { [$((stringify!($name).replace(' ', ""), $name as u64)),*] };
}

#[test]
fn structures_are_those_of_libmlx5() {
    let mut claims = structures! {
        mlx5dv_devx_uar { reg_addr base_addr page_id }
        mlx5dv_devx_umem { umem_id }
        mlx5dv_obj { qp ah pd }
        mlx5dv_pd { pdn comp_mask }
        #[whole] mlx5dv_devx_umem_in { addr size access pgsz_bitmap comp_mask dmabuf_fd }
        #[whole] mlx5dv_ah { av comp_mask }
        #[whole] mlx5dv_dc_init_attr { dc_type dct_access_key }
        #[whole] mlx5dv_qp_init_attr { comp_mask create_flags dc_init_attr send_ops_flags }
        #[whole] mlx5_wqe_av { key dqp_dct stat_rate_sl fl_mlid rlid rmac tclass hop_limit grh_gid_fl rgid }
        #[whole] mlx5_wqe_ctrl_seg { opmod_idx_opcode qpn_ds signature fm_ce_se imm }
        #[whole] mlx5_wqe_raddr_seg { raddr rkey }
        #[whole] mlx5_wqe_data_seg { byte_count lkey addr }
        #[whole] mlx5_err_cqe { vendor_err_synd syndrome wqe_counter op_own }
    };
    claims.extend(constants![
        MLX5DV_UAR_ALLOC_TYPE_BF,
        MLX5DV_UAR_ALLOC_TYPE_NC,
        MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED,
        MLX5DV_UMEM_MASK_DMABUF,
        MLX5DV_OBJ_AH,
        MLX5DV_OBJ_PD,
        MLX5DV_QP_INIT_ATTR_MASK_DC,
        MLX5DV_DCTYPE_DCT
    ]);
    check("c", VENDOR, claims);
}

#[test]
fn kernels_agree_with_the_plugin_and_the_vendor() {
    let mut claims = structures! {
        #[whole] Shape { depth_log chunk_log vector_segments nics exclusive shared mapping flags }
        #[whole] Key { address remote local }
        #[whole] Port { vector scratch keys }
        #[whole] SendQueue { blocks record doorbell number rank entry busy bit shape reserved turn completed failure }
        #[whole] Root { chunks tallies }
    };
    claims.extend(constants![WINDOWS, TALLIES, MARK_BITS, POSITION, TICKET, TAIL_SHIFT, UNLISTED]);
    claims.extend(constants![Shape::BY_BLOCK, Shape::BY_SM, Shape::BY_WARP]);
    claims.extend(constants![Shape::IN_HOST, Shape::DUMPS, Shape::BIG_ENDIAN_FETCHES]);
    let names = "NOP=OPCODE_NOP WRITE=OPCODE_RDMA_WRITE READ=OPCODE_RDMA_READ DUMP=OPCODE_DUMP \
        COMPARE_SWAP=OPCODE_ATOMIC_CS FETCH_ADD=OPCODE_ATOMIC_FA MASKED_COMPARE_SWAP=OPCODE_ATOMIC_MASKED_CS \
        MASKED_FETCH_ADD=OPCODE_ATOMIC_MASKED_FA SIGNALLED=WQE_CTRL_CQ_UPDATE FENCED=FENCE_MODE_FENCE \
        INLINE_DATA=INLINE_SEG BLOCK_BYTES=SEND_WQE_BB ENTRY_REQUEST=CQE_REQ ENTRY_INVALID=CQE_INVALID";
    claims.extend(
        names
            .split(' ')
            .map(|pair| (format!("uint32_t({})", pair.replace('=', ") == uint32_t(MLX5_")), 1)),
    );
    check(
        "c++",
        &format!("{KERNELS}#include <infiniband/mlx5dv.h>\n#include <kernel-constants.h>\n"),
        claims,
    );
}
