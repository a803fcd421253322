//! One port of a ConnectX, and what its firmware says that it can do.

use std::sync::Arc;
use std::{fmt, io};

use halyard_config::Settings;
use halyard_hal::{Error, ErrorKind, Result};
use halyard_rdma::{Nic, Owned, Port, PortAddress, Route, check, choose_ports, unsupported};

use crate::formats::direct::*;
use crate::formats::firmware::*;
use crate::library::{Direct, Object, Verbs};
use crate::mailbox::Mailbox;

const MELLANOX: u32 = 0x02c9;
const MELLANOX_PCI: u32 = 0x15b3;

pub struct Capabilities {
    pub max_depth: usize,
    pub register_bytes: usize,
    pub dc: bool,
    pub dc_reads_log: u32,
    pub compact_vectors: bool,
    /// Add and compare-swap on 8 bytes.
    pub atomics: bool,
    /// The masked ones too, on 4 and 8 bytes: for RC and for DC.
    pub masked_atomics: [bool; 2],
    /// Whether 8-byte results come so. 4-byte ones always do.
    pub big_endian_fetches: bool,
    /// Some adapters refuse a RoCE queue pair that leaves the format of its timestamps at 0.
    pub timestamp_format: u32,
}

pub struct Adapter {
    pub direct: &'static Direct,
    pub nic: Arc<Nic>,
    pub port: Port,
    pub can: Capabilities,
    pub domain_number: u32,
    pub event_queue: u32,
    settings: Settings,
}

impl Adapter {
    /// The usable ports, this rank's best first.
    pub fn ports(settings: &Settings) -> Result<Vec<Port>> {
        choose_ports(settings, |port| {
            [MELLANOX, MELLANOX_PCI].contains(&port.vendor) && !port.device.starts_with("mlx4")
        })
    }

    pub fn open(port: Port, settings: &Settings) -> Result<Arc<Self>> {
        let (direct, nic) = (Direct::get()?, Nic::open(&port, settings)?);
        let can = Capabilities::of(direct, &nic, &port)?;
        let (mut domain, mut event_queue) = (mlx5dv_pd::default(), 0);
        let pd = [nic.protection_domain() as usize, &raw mut domain as usize];
        let mut objects = mlx5dv_obj { pd, ..<_>::default() };
        // SAFETY: the context and its domain are open, and each call fills what it is given.
        unsafe {
            check((direct.mlx5dv_init_obj)(&mut objects, MLX5DV_OBJ_PD), "number a domain")?;
            let status = (direct.mlx5dv_devx_query_eqn)(nic.context(), 0, &mut event_queue);
            check(status, "find an event queue")?;
        }
        let (domain_number, settings) = (domain.pdn, settings.clone());
        Ok(Arc::new(Self { direct, nic, port, can, domain_number, event_queue, settings }))
    }

    /// Runs a command that makes an object, which must not outlive the adapter.
    pub fn create(
        &self,
        command: &Mailbox,
        answer_bytes: usize,
        what: &str,
    ) -> Result<(Owned<Object>, Mailbox)> {
        let (direct, mut object) = (self.direct, std::ptr::null_mut());
        let action = format!("make {what} on {}", self.port);
        // SAFETY: the context is open, the sizes are the mailboxes', and the object is new.
        unsafe {
            let answer = command.run(answer_bytes, &action, |input, size, output, room| {
                object =
                    (direct.mlx5dv_devx_obj_create)(self.nic.context(), input, size, output, room);
                -i32::from(object.is_null())
            })?;
            Ok((Owned::new(object, direct.mlx5dv_devx_obj_destroy, action)?, answer))
        }
    }

    pub fn route(&self, peer: &PortAddress) -> Result<Route> {
        if self.port.address.affinity(peer).is_none()
            || peer.reads == 0
            || !(1..=5).contains(&peer.mtu)
        {
            let why = format_args!("{} at {} cannot reach {peer}", self.port, self.port.address);
            return Err(Error::new(ErrorKind::Unreachable, why));
        }
        Ok(Route::new(&self.port, peer, &self.settings))
    }

    /// The route as the adapter wants it. On Ethernet the kernel finds the next hop's MAC for it.
    pub fn vector(&self, route: &Route) -> Result<mlx5_wqe_av> {
        let (verbs, mut path, mut found) = (Verbs::get()?, route.path, mlx5dv_ah::default());
        // SAFETY: the domain is open, and the vector is copied before its handle goes.
        unsafe {
            let handle = (verbs.ibv_create_ah)(self.nic.protection_domain(), &mut path);
            let action = format_args!("resolve a path from {}", self.port);
            let handle = Owned::new(handle, verbs.ibv_destroy_ah, action)?;
            let ah = [handle.as_ptr() as usize, &raw mut found as usize];
            let mut objects = mlx5dv_obj { ah, ..<_>::default() };
            check((self.direct.mlx5dv_init_obj)(&mut objects, MLX5DV_OBJ_AH), "read a path")?;
            Ok(found.av.read())
        }
    }

    /// The error of a call that has just returned null.
    pub fn refusal(&self, action: &str) -> Error {
        let cause = io::Error::last_os_error();
        halyard_rdma::refused(format_args!("{action} on {}", self.port), cause)
    }
}

impl Capabilities {
    fn of(direct: &Direct, nic: &Nic, port: &Port) -> Result<Self> {
        let page = |kind: u32| {
            let mut query = Mailbox::new(CMD_OP_QUERY_HCA_CAP, query_hca_cap_in::BYTES);
            // The low bit asks for the values in force, not the greatest possible.
            query.set(query_hca_cap_in::op_mod, kind << 1 | 1);
            let action = format_args!("send {port} a firmware command (DEVX)");
            // SAFETY: the context is open, and the sizes are the mailboxes'.
            let answer =
                query.run(query_hca_cap_out::BYTES, action, |input, size, output, room| unsafe {
                    (direct.mlx5dv_devx_general_cmd)(nic.context(), input, size, output, room)
                });
            let answer = answer.map_err(unsupported)?;
            Ok::<_, Error>(move |field: Field| {
                answer.get(field.within(query_hca_cap_out::capability))
            })
        };
        let general = page(CAP_GENERAL)?;
        if general(cmd_hca_cap::cqe_version) != 1 || general(cmd_hca_cap::cq_oi) == 0 {
            return Err(unsupported(format_args!("{port} has no collapsed completion queues")));
        }
        let atomic = (general(cmd_hca_cap::atomic) == 1).then(|| page(CAP_ATOMIC)).transpose()?;
        let atomic = |field| atomic.as_ref().map_or(0, |page| page(field));
        let has = |field, wanted| atomic(field) & wanted == wanted;
        let standard = ATOMIC_OPS_CMP_SWAP | ATOMIC_OPS_FETCH_ADD;
        let masked = standard | ATOMIC_OPS_EXTENDED_CMP_SWAP | ATOMIC_OPS_EXTENDED_FETCH_ADD;
        let sizes = [atomic_caps::atomic_size_qp, atomic_caps::atomic_size_dc];
        let stamps = port.address.is_ethernet() && page(CAP_ROCE)?(roce_cap::qp_ts_format) != 0;
        Ok(Self {
            max_depth: 1 << general(cmd_hca_cap::log_max_qp_sz).min(15),
            register_bytes: 1 << general(cmd_hca_cap::log_bf_reg_size),
            dc: general(cmd_hca_cap::dct) == 1,
            dc_reads_log: general(cmd_hca_cap::log_max_ra_req_dc),
            compact_vectors: general(cmd_hca_cap::compact_address_vector) == 1,
            atomics: has(atomic_caps::atomic_operations, standard) && has(sizes[0], 8),
            masked_atomics: sizes
                .map(|size| has(atomic_caps::atomic_operations, masked) && has(size, 4 | 8)),
            big_endian_fetches: atomic(atomic_caps::atomic_req_8B_endianness_mode) == 0,
            timestamp_format: if stamps { QPC_TIMESTAMP_FORMAT_DEFAULT } else { 0 },
        })
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { port, can, .. }, limits) = (self, self.nic.limits());
        let firmware = limits.fw_ver.iter().take_while(|&&byte| byte != 0);
        let firmware = String::from_iter(firmware.map(|&byte| byte as u8 as char));
        let (part, gigabits) = (limits.vendor_part_id, port.speed / 1000);
        write!(
            f,
            "{port}, part {part}, firmware {firmware}, {} at {gigabits} Gb/s",
            port.protocol
        )?;
        let features = [
            (can.dc, "DC"),
            (can.compact_vectors, "compact address vectors"),
            (can.masked_atomics[0], "masked atomics"),
            (!can.big_endian_fetches, "host-order fetches"),
        ];
        features
            .iter()
            .try_for_each(|(has, name)| write!(f, ", {}{name}", if *has { "" } else { "no " }))
    }
}
