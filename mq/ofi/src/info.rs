//! `fi_getinfo`: what the provider offers, and whether that meets a program's hints.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;

use halyard::one_sided::Context as OneSided;
use halyard::raw::Engine;

use crate::abi::*;
use crate::boundary::{Errno, MAX_PIECES, Out, Result, require, status};
use crate::{NAME, atomic, messages, queue};

const KINDS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
const MESSAGE_ROLES: u64 = FI_SEND | FI_RECV;
const MEMORY_ROLES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const TRANSMIT_CAPS: u64 = KINDS | FI_HMEM | FI_SEND | FI_READ | FI_WRITE;
const RECEIVE_CAPS: u64 = KINDS
    | FI_HMEM
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_DIRECTED_RECV
    | FI_MULTI_RECV
    | FI_SOURCE;
const CAPS: u64 = TRANSMIT_CAPS | RECEIVE_CAPS | REACH;
const ORDER: u64 = FI_ORDER_SAS
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;

/// The longest buffer that `FI_INJECT` takes, for messages and for writes.
pub const MAX_INJECT: usize = Engine::MAX_INJECT;
const _: () = assert!(MAX_INJECT <= OneSided::INJECT_LIMIT);
/// What to say of queues that grow as needed, unless the program asks for more.
const PLENTY: usize = 1 << 16;
/// Sixty-four fields of one bit each, which is how libfabric says "any mask".
const ANY_TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa_aaaa;
/// Later versions of libfabric have longer structures, and read zeros there as "not offered".
const ROOM: usize = 1024;

pub unsafe extern "C" fn get(
    api: u32,
    node: *const c_char,
    _service: *const c_char,
    flags: u64,
    hints: Option<&fi_info>,
    out: Out<*mut fi_info>,
) -> c_int {
    status(|| {
        let hints = hints.unwrap_or(or_blank::<fi_info>(None));
        // Intel MPI first asks with version 0, to see what there is.
        let ancient = (1..version(1, 5)).contains(&api).then_some("interfaces before 1.5");
        let named = !node.is_null() && flags & FI_SOURCE == 0;
        if let Some(what) = ancient.or(named.then_some("peers by host name")).or(shortfall(hints)) {
            halyard_config::debug!("fi_getinfo: the provider does not offer {what}");
            return Err(Errno(FI_ENODATA));
        }
        answer(api, hints, out)
    })
}

/// The hints' `part`, or one that asks for nothing.
fn or_blank<T>(part: Part<T>) -> &'static T {
    static BLANK: [u64; ROOM / 8] = [0; ROOM / 8];
    // SAFETY: the parts are shorter than that, and all zeros are valid in each of their fields.
    part.unwrap_or(unsafe { &*BLANK.as_ptr().cast() })
}

/// Moves `value` to where `fi_freeinfo` can free it.
fn allocate<T>(value: T) -> Result<&'static mut T> {
    const { assert!(size_of::<T>() <= ROOM) };
    // SAFETY: the block is fresh, aligned and long enough.
    unsafe {
        let block = libc::calloc(1, ROOM).cast::<T>();
        require(!block.is_null(), FI_ENOMEM)?;
        block.write(value);
        Ok(&mut *block)
    }
}

fn own_name() -> *mut c_char {
    // SAFETY: it is a C string.
    unsafe { libc::strdup(NAME.as_ptr()) }
}

/// The first thing that the hints ask for and the provider lacks.
fn shortfall(hints: &fi_info) -> Option<&'static str> {
    let (transmit, receive) = (or_blank(hints.tx_attr), or_blank(hints.rx_attr));
    let (endpoint, domain) = (or_blank(hints.ep_attr), or_blank(hints.domain_attr));
    // SAFETY: a name in the hints is null or a C string.
    let foreign = |name: *mut c_char| !name.is_null() && unsafe { CStr::from_ptr(name) } != NAME;
    let contexts =
        [endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt, domain.max_ep_tx_ctx, domain.max_ep_rx_ctx];
    let shared = domain.max_ep_stx_ctx.max(domain.max_ep_srx_ctx) > 0;
    let ordered =
        [endpoint.max_order_raw_size, endpoint.max_order_war_size, endpoint.max_order_waw_size];
    let lacks = [
        ("that name", foreign(domain.name) || foreign(or_blank(hints.fabric_attr).name)),
        ("that type of endpoint", ![0, FI_EP_RDM].contains(&endpoint.r#type)),
        ("that protocol", endpoint.protocol != 0),
        ("that format of address", hints.addr_format != 0),
        ("those caps", (hints.caps | transmit.caps | receive.caps | domain.caps) & !CAPS != 0),
        (
            "FI_HMEM without CUDA",
            (hints.caps | transmit.caps | receive.caps) & FI_HMEM != 0 && !has_cuda(),
        ),
        ("that msg_order", (transmit.msg_order | receive.msg_order) & !ORDER != 0),
        ("that max_order size", ordered.iter().any(|&size| size > atomic::MAX_BYTES)),
        ("a comp_order", transmit.comp_order | receive.comp_order != 0),
        ("those transmit op_flags", transmit.op_flags & !messages::TRANSMIT_DEFAULTS != 0),
        ("those receive op_flags", receive.op_flags & !messages::RECEIVE_DEFAULTS != 0),
        ("that inject_size", transmit.inject_size > MAX_INJECT),
        ("that iov_limit", transmit.iov_limit.max(receive.iov_limit) > MAX_PIECES),
        ("that rma_iov_limit", transmit.rma_iov_limit > MAX_PIECES),
        ("that mr_iov_limit", domain.mr_iov_limit > 1),
        ("that cq_data_size", domain.cq_data_size > size_of::<u32>()),
        ("automatic progress", domain.data_progress == FI_PROGRESS_AUTO),
        ("authorization keys", endpoint.auth_key_size | domain.auth_key_size != 0),
        ("scalable or shared contexts", shared || contexts.iter().any(|&it| it > 1)),
    ];
    lacks.into_iter().find_map(|(what, lacking)| lacking.then_some(what))
}

/// Where this is false, a program that wants `FI_HMEM` has another maker's GPUs, or none. Asking
/// loads nothing.
fn has_cuda() -> bool {
    halyard_cuda::program_has_cuda() || std::path::Path::new("/dev/nvidiactl").exists()
}

/// The capabilities that were asked for, and those that they imply.
fn capabilities(wanted: u64) -> u64 {
    let mut caps = match wanted {
        0 => CAPS & !FI_HMEM,
        _ if wanted & KINDS == 0 => wanted | KINDS | REACH,
        _ => wanted | REACH,
    };
    for (kinds, roles) in [(FI_MSG | FI_TAGGED, MESSAGE_ROLES), (FI_RMA | FI_ATOMIC, MEMORY_ROLES)]
    {
        if caps & kinds != 0 && caps & roles == 0 {
            caps |= roles;
        }
    }
    caps
}

/// Regions work in either style. A program that can take its keys from us gets unguessable ones.
fn registration_mode(api: u32, accepted: c_int) -> c_int {
    match accepted {
        FI_MR_BASIC => FI_MR_BASIC,
        _ if api < version(1, 5) => FI_MR_SCALABLE,
        _ => accepted & (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY),
    }
}

fn answer(api: u32, hints: &fi_info, out: Out<*mut fi_info>) -> Result {
    let caps = capabilities(hints.caps);
    let (transmit, receive) = (or_blank(hints.tx_attr), or_blank(hints.rx_attr));
    let transmit = fi_tx_attr {
        caps: caps & TRANSMIT_CAPS,
        mode: 0,
        msg_order: ORDER,
        inject_size: MAX_INJECT,
        size: transmit.size.max(PLENTY),
        iov_limit: MAX_PIECES,
        rma_iov_limit: MAX_PIECES,
        ..*transmit
    };
    let receive = fi_rx_attr {
        caps: caps & RECEIVE_CAPS,
        mode: 0,
        msg_order: ORDER,
        size: receive.size.max(PLENTY),
        iov_limit: MAX_PIECES,
        ..*receive
    };
    out.write(allocate(fi_info {
        next: null_mut(),
        caps,
        mode: 0,
        addr_format: 0,
        src_addrlen: 0,
        dest_addrlen: 0,
        src_addr: null_mut(),
        dest_addr: null_mut(),
        handle: null_mut(),
        tx_attr: Some(allocate(transmit)?),
        rx_attr: Some(allocate(receive)?),
        ep_attr: Some(allocate(describe_endpoint(or_blank(hints.ep_attr)))?),
        domain_attr: Some(allocate(describe_domain(api, or_blank(hints.domain_attr)))?),
        // libfabric fills in the provider's name, and takes one from us for a layer below.
        fabric_attr: Some(allocate(fi_fabric_attr { fabric: null_mut(), name: own_name() })?),
    })?);
    Ok(())
}

fn or<T: Default + PartialEq>(hint: T, usual: T) -> T {
    if hint == T::default() { usual } else { hint }
}

fn describe_endpoint(hints: &fi_ep_attr) -> fi_ep_attr {
    fi_ep_attr {
        r#type: FI_EP_RDM,
        protocol: 0,
        protocol_version: 1,
        max_msg_size: isize::MAX as usize,
        msg_prefix_size: 0,
        max_order_raw_size: atomic::MAX_BYTES,
        max_order_war_size: atomic::MAX_BYTES,
        max_order_waw_size: atomic::MAX_BYTES,
        mem_tag_format: or(hints.mem_tag_format, ANY_TAG_FORMAT),
        tx_ctx_cnt: 1,
        rx_ctx_cnt: 1,
        auth_key_size: 0,
    }
}

fn describe_domain(api: u32, hints: &fi_domain_attr) -> fi_domain_attr {
    fi_domain_attr {
        name: own_name(),
        threading: or(hints.threading, FI_THREAD_SAFE),
        control_progress: or(hints.control_progress, FI_PROGRESS_AUTO),
        data_progress: FI_PROGRESS_MANUAL,
        resource_mgmt: FI_RM_ENABLED,
        av_type: or(hints.av_type, FI_AV_TABLE),
        mr_mode: registration_mode(api, hints.mr_mode),
        mr_key_size: size_of::<u64>(),
        cq_data_size: size_of::<u32>(),
        cq_cnt: PLENTY,
        ep_cnt: PLENTY,
        tx_ctx_cnt: PLENTY,
        rx_ctx_cnt: PLENTY,
        max_ep_tx_ctx: 1,
        max_ep_rx_ctx: 1,
        cntr_cnt: PLENTY,
        mr_iov_limit: 1,
        caps: REACH,
        max_err_data: queue::MAX_EXPLANATION,
        mr_cnt: hints.mr_cnt.max(PLENTY),
        ..*or_blank(None)
    }
}
