//! What the backend calls in libibverbs, and the words for what comes back.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use halyard_hal::{Error, ErrorKind};
use halyard_rdma::function_table;
use halyard_rdma::sys::ibv_wc_status::*;
use halyard_rdma::sys::*;

function_table! {
    pub struct Calls from "libibverbs.so.1";
    declared {
        ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut ibv_cq, c_uint);
        ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        ibv_destroy_srq(*mut ibv_srq) -> c_int;
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
        ibv_wc_status_str(ibv_wc_status::Type) -> *const c_char;
    }
}

impl Calls {
    /// Why a work request on `port` failed.
    #[cold]
    pub fn explain(&self, port: impl std::fmt::Display, completion: &ibv_wc) -> Error {
        let (kind, advice) = match completion.status {
            IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR => {
                (ErrorKind::Access, "")
            }
            IBV_WC_RETRY_EXC_ERR => (
                ErrorKind::PeerLost,
                ": the peer or the link is down, or the two ports have no path. \
                 HALYARD_RDMA_RETRY_TIMEOUT and HALYARD_RDMA_RETRIES set the limit",
            ),
            _ => (ErrorKind::PeerLost, ""),
        };
        // SAFETY: the library has a static string for every number.
        let status = unsafe { CStr::from_ptr((self.ibv_wc_status_str)(completion.status)) };
        let (status, code) = (status.to_string_lossy(), completion.vendor_err);
        Error::new(kind, format_args!("{port} reports {status:?} (vendor code {code:#x}){advice}"))
    }
}
