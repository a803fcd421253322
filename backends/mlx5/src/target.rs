//! A DC target (DCT), which serves the requests of any number of peers that know its key.
//!
//! Verbs make it, since the kernel then fills in what depends on the link.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::{mem, ptr};

use halyard_hal::Result;
use halyard_rdma::sys::{ibv_access_flags as Access, ibv_qp_attr_mask as Mask, *};
use halyard_rdma::{Owned, check};

use crate::adapter::Adapter;
use crate::formats::direct::*;
use crate::library::Verbs;

pub struct Target {
    _queue: Owned<ibv_qp>,
    // Nothing is ever received, but a target must have these.
    _receives: Owned<ibv_srq>,
    _completions: Owned<ibv_cq>,
    _adapter: Arc<Adapter>,
    pub number: u32,
    pub key: u64,
}

impl Target {
    /// Its key is random but for `rank` at the end, by which a failed request tells whom it was for.
    pub fn new(adapter: &Arc<Adapter>, rank: u16) -> Result<Self> {
        let (verbs, port) = (Verbs::get()?, &adapter.port);
        let (context, domain) = (adapter.nic.context(), adapter.nic.protection_domain());
        let (key, route) =
            (RandomState::new().hash_one(0) << 16 | u64::from(rank), adapter.route(&port.address)?);
        let action = format!("make a DC target on {port}");
        // SAFETY: zeroes are valid attributes, and each object drops before those that it uses.
        unsafe {
            let made = (verbs.ibv_create_cq)(context, 1, ptr::null_mut(), ptr::null_mut(), 0);
            let completions = Owned::new(made, verbs.ibv_destroy_cq, &action)?;
            let mut wish: ibv_srq_init_attr = mem::zeroed();
            (wish.attr.max_wr, wish.attr.max_sge) = (1, 1);
            let made = (verbs.ibv_create_srq)(domain, &mut wish);
            let receives = Owned::new(made, verbs.ibv_destroy_srq, &action)?;

            let mut wish = ibv_qp_init_attr_ex {
                send_cq: completions.as_ptr(),
                recv_cq: completions.as_ptr(),
                srq: receives.as_ptr(),
                qp_type: ibv_qp_type::IBV_QPT_DRIVER,
                comp_mask: ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_PD.0,
                pd: domain,
                ..mem::zeroed()
            };
            let mut kind = mlx5dv_qp_init_attr {
                comp_mask: MLX5DV_QP_INIT_ATTR_MASK_DC,
                dc_init_attr: mlx5dv_dc_init_attr {
                    dc_type: MLX5DV_DCTYPE_DCT,
                    dct_access_key: key,
                },
                ..<_>::default()
            };
            let made = (adapter.direct.mlx5dv_create_qp)(context, &mut wish, &mut kind);
            let queue = Owned::new(made, verbs.ibv_destroy_qp, &action)?;

            let rights = Access::IBV_ACCESS_REMOTE_WRITE | Access::IBV_ACCESS_REMOTE_READ;
            let mut state = ibv_qp_attr {
                qp_access_flags: (rights | Access::IBV_ACCESS_REMOTE_ATOMIC).0,
                pkey_index: port.partition_index,
                port_num: port.number,
                path_mtu: route.mtu.into(),
                min_rnr_timer: 12,
                ah_attr: route.path,
                ..mem::zeroed()
            };
            for (next, mask) in [
                (
                    ibv_qp_state::IBV_QPS_INIT,
                    Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS,
                ),
                (
                    ibv_qp_state::IBV_QPS_RTR,
                    Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_MIN_RNR_TIMER,
                ),
            ] {
                state.qp_state = next;
                check(
                    (verbs.ibv_modify_qp)(made, &mut state, (mask | Mask::IBV_QP_STATE).0 as i32),
                    &action,
                )?;
            }
            // It has a number only from here on.
            let (number, _adapter) = ((*made).qp_num, adapter.clone());
            Ok(Self {
                _queue: queue,
                _receives: receives,
                _completions: completions,
                _adapter,
                number,
                key,
            })
        }
    }
}
