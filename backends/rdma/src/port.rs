//! The machine's RDMA devices, and what each of their ports offers.

use std::ffi::{CStr, c_char};
use std::path::{Path, PathBuf};
use std::{fmt, fs, mem};

use halyard_config::Settings;
use halyard_hal::{Error, ErrorKind, Result};
use rdma_sys::*;

use crate::gid::{self, GidEntry};
use crate::library::{Verbs, unsupported};
use crate::{Owned, PortAddress, check};

const LINK_LAYER_ETHERNET: u8 = 2;
const PORT_FLAG_GRH_REQUIRED: u8 = 1;
/// The bit of a partition key that marks a full member.
const FULL_MEMBER: u16 = 0x8000;

/// A port that is up, with the GID and the partition that the settings choose on it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Port {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The port's number on it, from 1.
    pub number: u8,
    /// What peers are told.
    pub address: PortAddress,
    /// The place of the GID in the port's table.
    pub gid_index: u8,
    /// `InfiniBand`, `RoCE v1` or `RoCE v2`.
    pub protocol: &'static str,
    /// The place of the partition key in the port's table.
    pub partition_index: u16,
    /// The longest message, in bytes.
    pub max_message: usize,
    /// In Mbit/s.
    pub speed: u32,
    /// The PCI vendor.
    pub vendor: u32,
    /// The NUMA node that it hangs on, if it has one.
    pub numa_node: Option<u32>,
    /// Its place in `/sys/devices`, which follows the PCI tree.
    pub place: PathBuf,
    pub(crate) needs_global_route: bool,
}

impl Port {
    /// How many steps of the PCI tree it shares with the device at `place` in `/sys/devices`.
    pub fn nearness(&self, place: &Path) -> usize {
        self.place.components().zip(place.components()).take_while(|(a, b)| a == b).count()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

/// One entry of libibverbs' list.
pub(crate) struct Device {
    verbs: &'static Verbs,
    raw: *mut ibv_device,
    pub name: String,
    folder: PathBuf,
}

/// Gives `visit` the devices that speak InfiniBand's transport, as RoCE does too.
pub(crate) fn with_devices<T>(visit: impl FnOnce(&[Device]) -> Result<T>) -> Result<T> {
    let (verbs, mut count) = (Verbs::get()?, 0);
    // SAFETY: the list has `count` devices, whose strings end in a zero, until it is freed.
    unsafe {
        let list = (verbs.ibv_get_device_list)(&mut count);
        if list.is_null() {
            return Err(unsupported("this kernel has no RDMA support"));
        }
        let text = |text: *const c_char| CStr::from_ptr(text).to_string_lossy().into_owned();
        let all = std::slice::from_raw_parts(list, count as usize).iter();
        let fit = all.filter(|&&raw| (*raw).transport_type == ibv_transport_type::IBV_TRANSPORT_IB);
        let devices = fit.map(|&raw| {
            let (name, folder) = (text((*raw).name.as_ptr()), text((*raw).ibdev_path.as_ptr()));
            Device { verbs, raw, name, folder: folder.into() }
        });
        let result = visit(&devices.collect::<Vec<_>>());
        (verbs.ibv_free_device_list)(list);
        result
    }
}

impl Device {
    /// Opens it, and reads its limits.
    pub fn open(&self) -> Result<(Owned<ibv_context>, ibv_device_attr)> {
        let (verbs, name) = (self.verbs, &self.name);
        // SAFETY: the device's list is alive, and zeroes are valid limits.
        unsafe {
            let context = (verbs.ibv_open_device)(self.raw);
            let context = Owned::new(context, verbs.ibv_close_device, format_args!("open {name}"))?;
            let mut limits = mem::zeroed();
            let status = (verbs.ibv_query_device)(context.as_ptr(), &mut limits);
            check(status, format_args!("query {name}")).map(|()| (context, limits))
        }
    }

    /// Each of its ports from the first, or why that one is of no use.
    pub fn ports(&self, settings: &Settings) -> Result<Vec<Result<Port>>> {
        let (context, limits) = self.open()?;
        let numbers = 1..=limits.phys_port_cnt;
        let states: Vec<_> = numbers.clone().map(|number| self.state(&context, number)).collect();
        let room = states.iter().flatten().map(|state| state.gid_tbl_len as usize).sum();
        let gids = self.gids(&context, room)?;
        let port = |(number, state): (u8, Result<ibv_port_attr>)| {
            let state = state?;
            if state.state != ibv_port_state::IBV_PORT_ACTIVE {
                return Err(unsupported("it is down"));
            }
            let mut gids = gids.clone();
            gids.retain(|entry| entry.port == u32::from(number));
            let gid = choose_gid(&gids, settings)?;
            let ethernet = state.link_layer == LINK_LAYER_ETHERNET;
            let node = fs::read_to_string(self.folder.join("device/numa_node"));
            Ok(Port {
                device: self.name.clone(),
                number,
                address: PortAddress {
                    gid: gid.gid,
                    lid: if ethernet { 0 } else { state.lid }.into(),
                    mtu: state.active_mtu as u8,
                    reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).min(16) as u8,
                },
                gid_index: gid.index as u8,
                protocol: gid.kind_name(),
                partition_index: self.partition(&context, number, state.pkey_tbl_len, settings)?,
                max_message: state.max_msg_sz as usize,
                speed: speed(state.active_speed, state.active_width),
                vendor: limits.vendor_id,
                numa_node: node.ok().and_then(|node| node.trim().parse().ok()),
                place: fs::canonicalize(self.folder.join("device")).unwrap_or_default(),
                needs_global_route: state.flags & PORT_FLAG_GRH_REQUIRED != 0,
            })
        };
        Ok(numbers.zip(states).map(port).collect())
    }

    fn state(&self, context: &Owned<ibv_context>, number: u8) -> Result<ibv_port_attr> {
        // SAFETY: zeroes are valid attributes, and an old library leaves the newer ones so.
        unsafe {
            let mut state = mem::zeroed();
            let status = (self.verbs.ibv_query_port)(context.as_ptr(), number, &mut state);
            check(status, "query it").map(|()| state)
        }
    }

    fn gids(&self, context: &Owned<ibv_context>, room: usize) -> Result<Vec<GidEntry>> {
        let (mut table, size) = (vec![GidEntry::default(); room], size_of::<GidEntry>());
        // SAFETY: the table has that much room.
        let count = unsafe {
            (self.verbs._ibv_query_gid_table)(context.as_ptr(), table.as_mut_ptr(), room, 0, size)
        };
        check(count.min(0) as i32, format_args!("read the GIDs of {}", self.name))?;
        table.truncate(count as usize);
        Ok(table)
    }

    fn partition(
        &self,
        context: &Owned<ibv_context>,
        number: u8,
        length: u16,
        settings: &Settings,
    ) -> Result<u16> {
        let Some(wanted) = settings.rdma_partition_key else { return Ok(0) };
        let read = |index: u16| {
            let mut key = 0;
            // SAFETY: the call writes one key.
            unsafe {
                (self.verbs.ibv_query_pkey)(context.as_ptr(), number, index.into(), &mut key)
            };
            (index, u16::from_be(key))
        };
        let keys: Vec<_> = (0..length).map(read).filter(|it| it.1 & !FULL_MEMBER != 0).collect();
        let fitting = keys.iter().filter(|it| (it.1 ^ wanted as u16) & !FULL_MEMBER == 0);
        fitting.max_by_key(|it| it.1).map(|it| it.0).ok_or_else(|| {
            let real = keys.iter().map(|it| format!("{:#x}", it.1));
            lacking("PARTITION_KEY", format_args!("{wanted:#x}"), real)
        })
    }
}

fn choose_gid<'a>(gids: &'a [GidEntry], settings: &Settings) -> Result<&'a GidEntry> {
    gid::choose(gids, settings.rdma_gid_index).ok_or_else(|| {
        let show = |it: &GidEntry| {
            format!("{} ({}, {})", it.index, it.address().to_canonical(), it.kind_name())
        };
        match settings.rdma_gid_index {
            Some(index) => lacking("GID_INDEX", index, gids.iter().map(show)),
            None => unsupported("it has no GID; give its interface an address"),
        }
    })
}

fn lacking(setting: &str, value: impl fmt::Display, real: impl Iterator<Item = String>) -> Error {
    let real = real.collect::<Vec<_>>().join(", ");
    let why = format_args!("HALYARD_RDMA_{setting} is {value}, but it has only {real}");
    Error::new(ErrorKind::Setting, why)
}

/// Both codes have one bit set, whose place stands for a lane's rate or a number of lanes.
fn speed(lane: u8, width: u8) -> u32 {
    let lanes = [1, 4, 8, 12, 2].get(width.trailing_zeros() as usize).unwrap_or(&1);
    let rates = [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000];
    lanes * rates[lane.trailing_zeros() as usize]
}
