//! How many queues a rank has, of which kind and where, and the modes to try.

use std::cmp::Reverse;
use std::fmt;
use std::sync::Arc;

use halyard_config::Settings;
use halyard_config::mlx5::{Mapping, Side, Transport};
use halyard_hal::plugin::queues::{Gpu, Job, LentGpu};
use halyard_hal::{Error, ErrorKind, Result};
use halyard_rdma::unsupported;

use crate::adapter::Adapter;
use crate::buffer::Buffer;
use crate::formats::kernels::{MARK_BITS, Shape};

/// A NIC's caches hold the state of about this many connections.
const MOST_RC_QUEUES: usize = 1024;

/// What may differ from rank to rank.
#[derive(Clone, Copy)]
pub struct Mode {
    pub in_gpu: bool,
    /// Otherwise a host thread rings.
    pub posters_ring: bool,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let memory = if self.in_gpu { "GPU" } else { "host" };
        let ringer = if self.posters_ring { "kernels" } else { "a host thread" };
        write!(f, "queues in {memory} memory, rung by {ringer}")
    }
}

/// Which queue an index stands for.
#[derive(Clone, Copy)]
pub struct Seat {
    pub context: usize,
    pub nic: usize,
    /// `None` on DC.
    pub rank: Option<usize>,
    /// Its place in its NIC's bank.
    pub pair: usize,
}

pub struct Plan {
    pub settings: Settings,
    pub job: Job,
    pub gpu: Option<LentGpu>,
    pub adapters: Vec<Arc<Adapter>>,
    /// In the GPU, so a NIC that cannot reach its memory is found out before a window needs that.
    pub scratch: Buffer,
    pub is_dc: bool,
    pub lanes: usize,
}

impl Plan {
    pub fn new(settings: &Settings, job: Job, gpu: Option<LentGpu>) -> Result<Self> {
        let (mut ports, nics) = (Adapter::ports(settings)?, settings.mlx5_nics);
        let scratch = Buffer::new(gpu, true, 1)?;
        let memory = gpu.and_then(|_| halyard_hal::gpu::inspect(scratch.at(0)));
        let place = memory.map(|memory| format!("/sys/bus/pci/devices/{}", memory.pci_address()));
        if let Some(Ok(place)) =
            place.filter(|_| settings.rdma_rank_map.is_empty()).map(std::fs::canonicalize)
        {
            ports.sort_by_key(|port| Reverse(port.nearness(&place)));
        }
        let setting = |why: String| Err(Error::new(ErrorKind::Setting, why));
        if ports.len() < nics {
            return setting(format!(
                "HALYARD_MLX5_NICS is {nics}, but {} can be used",
                ports.len()
            ));
        }
        let open = |port| Adapter::open(port, settings);
        let adapters = ports.into_iter().take(nics).map(open).collect::<Result<Vec<_>>>()?;

        let lanes = settings.mlx5_exclusive_queues + settings.mlx5_shared_queues.max(nics);
        let has_dc = adapters.iter().all(|it| it.can.dc && it.can.masked_atomics[1]);
        let is_dc = match settings.mlx5_transport {
            Transport::Auto => has_dc && job.contexts * lanes * job.ranks > MOST_RC_QUEUES,
            transport => transport == Transport::Dc,
        };
        let port = &adapters[0].port;
        if !adapters.iter().all(|it| it.can.masked_atomics[0]) {
            return Err(unsupported(format_args!("{port} has no masked atomics")));
        }
        if is_dc && !has_dc {
            return setting(format!("HALYARD_MLX5_TRANSPORT is dc, which {port} lacks"));
        }
        if let Some(short) = adapters.iter().find(|it| it.can.max_depth < settings.mlx5_depth) {
            return setting(format!("HALYARD_MLX5_DEPTH is more than {}", short.can.max_depth));
        }
        let this = Self { settings: settings.clone(), job, gpu, adapters, scratch, is_dc, lanes };
        match job.contexts * this.per_context() {
            count if count >> (64 - MARK_BITS) == 0 => Ok(this),
            count => setting(format!(
                "{count} queues are too many; use fewer contexts or HALYARD_MLX5_*_QUEUES"
            )),
        }
    }

    /// Those that the settings allow, the fastest first.
    pub fn modes(&self) -> Vec<Mode> {
        let choices = |side| match side {
            Side::Gpu => &[true][..],
            Side::Host => &[false],
            _ => &[true, false],
        };
        let placements = choices(self.gpu.map_or(Side::Host, |_| self.settings.mlx5_placement));
        let rings = choices(self.settings.mlx5_doorbell);
        let modes = |&in_gpu| rings.iter().map(move |&posters_ring| Mode { in_gpu, posters_ring });
        placements.iter().flat_map(modes).collect()
    }

    pub fn transport(&self) -> &'static str {
        if self.is_dc { "DC" } else { "RC" }
    }

    fn lane_length(&self) -> usize {
        if self.is_dc { 1 } else { self.job.ranks }
    }

    pub fn per_context(&self) -> usize {
        self.lanes * self.lane_length()
    }

    /// The index of the first context's queue to this rank itself on the NIC `nic`.
    pub fn loopback(&self, nic: usize) -> usize {
        nic * self.lane_length() + if self.is_dc { 0 } else { self.job.rank }
    }

    /// All queues, in the order in which kernels index them.
    pub fn seats(&self) -> Vec<Seat> {
        let mut taken = vec![0; self.adapters.len()];
        let seat = |index| {
            let nic = index / self.lane_length() % self.lanes % taken.len();
            taken[nic] += 1;
            let rank = (!self.is_dc).then_some(index % self.job.ranks);
            Seat { context: index / self.per_context(), nic, rank, pair: taken[nic] - 1 }
        };
        (0..self.job.contexts * self.per_context()).map(seat).collect()
    }

    pub fn shape(&self, mode: Mode, vector_segments: usize) -> Shape {
        let (settings, exclusive) = (&self.settings, self.settings.mlx5_exclusive_queues);
        let dumps = settings.mlx5_always_dump || self.gpu.is_some_and(|gpu| !gpu.orders_writes());
        let flags = [
            (!mode.in_gpu, Shape::IN_HOST),
            (dumps, Shape::DUMPS),
            (self.adapters[0].can.big_endian_fetches, Shape::BIG_ENDIAN_FETCHES),
        ];
        Shape {
            depth_log: settings.mlx5_depth.ilog2() as u8,
            chunk_log: settings.mlx5_chunk.ilog2() as u8,
            vector_segments: vector_segments as u8,
            nics: self.adapters.len() as u8,
            exclusive: exclusive as u8,
            shared: (self.lanes - exclusive) as u8,
            mapping: match settings.mlx5_mapping {
                Mapping::Sm => Shape::BY_SM,
                Mapping::Warp => Shape::BY_WARP,
                _ => Shape::BY_BLOCK,
            },
            flags: flags.iter().filter(|flag| flag.0).map(|flag| flag.1).sum(),
        }
    }
}
