//! The functions of libmlx5, and those of libibverbs that only this plugin calls.

use std::ffi::{c_int, c_void};

use halyard_rdma::function_table;
use halyard_rdma::sys::*;

use crate::formats::direct::*;

/// A queue that firmware has made.
pub enum Object {}

function_table! {
    pub struct Direct from "libmlx5.so.1";
    undeclared {
        mlx5dv_init_obj(*mut mlx5dv_obj, u64) -> c_int;
        mlx5dv_create_qp(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut mlx5dv_qp_init_attr) -> *mut ibv_qp;
        mlx5dv_devx_general_cmd(*mut ibv_context, *const c_void, usize, *mut c_void, usize) -> c_int;
        mlx5dv_devx_query_eqn(*mut ibv_context, u32, *mut u32) -> c_int;
        mlx5dv_devx_obj_create(*mut ibv_context, *const c_void, usize, *mut c_void, usize) -> *mut Object;
        mlx5dv_devx_obj_modify(*mut Object, *const c_void, usize, *mut c_void, usize) -> c_int;
        mlx5dv_devx_obj_destroy(*mut Object) -> c_int;
        mlx5dv_devx_alloc_uar(*mut ibv_context, u32) -> *mut mlx5dv_devx_uar;
        mlx5dv_devx_free_uar(*mut mlx5dv_devx_uar);
        mlx5dv_devx_umem_reg(*mut ibv_context, *mut c_void, usize, u32) -> *mut mlx5dv_devx_umem;
        mlx5dv_devx_umem_dereg(*mut mlx5dv_devx_umem) -> c_int;
    }
    optional {
        mlx5dv_devx_umem_reg_ex(*mut ibv_context, *mut mlx5dv_devx_umem_in) -> *mut mlx5dv_devx_umem;
    }
}

function_table! {
    pub struct Verbs from "libibverbs.so.1";
    declared {
        ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        ibv_destroy_ah(*mut ibv_ah) -> c_int;
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        ibv_destroy_srq(*mut ibv_srq) -> c_int;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
    }
}
