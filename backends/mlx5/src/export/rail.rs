//! A rank's queues on one NIC, made in one mode.

use std::sync::Arc;

use halyard_hal::{Error, Result, Rights};
use halyard_rdma::{Memory, PortAddress};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::plan::{Mode, Plan};
use super::ringer::Ringer;
use crate::bank::{Bank, Recipe};
use crate::buffer::Loan;
use crate::formats::direct::mlx5_wqe_av;
use crate::formats::firmware::EXTENDED_UD_AV;
use crate::target::Target;
use crate::uar::Uar;

/// Stores to one doorbell page queue up behind each other, but an adapter has few pages.
const MOST_UARS: usize = 64;

/// What peers need to reach a rail.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RailAddress {
    pub port: PortAddress,
    target: U32,
    key: U64,
}

pub struct Rail {
    ringer: Option<Ringer>,
    /// For the pairs in turn. There are none unless a GPU rings.
    doorbells: Vec<Loan>,
    pub bank: Arc<Bank>,
    target: Option<Target>,
    pub scratch: Memory,
    mode: Mode,
}

impl Rail {
    pub fn new(plan: &Plan, mode: Mode, nic: usize, count: usize) -> Result<Self> {
        let (adapter, ringing_gpu) = (&plan.adapters[nic], plan.gpu.filter(|_| mode.posters_ring));
        // SAFETY: the plan outlives its rails.
        let scratch = unsafe { adapter.nic.register(plan.scratch.span(), Rights::all()) }?;
        let target = plan.is_dc.then(|| Target::new(adapter, plan.job.rank as u16)).transpose()?;

        let allocate = || Uar::new(adapter, ringing_gpu.is_some());
        let mut uars = vec![allocate()?];
        if mode.posters_ring {
            uars.extend((1..count.min(MOST_UARS)).map_while(|_| allocate().ok()));
        }
        let map = |gpu| {
            // SAFETY: a UAR keeps its doorbell mapped.
            uars.iter().map(move |uar| unsafe {
                Loan::map(gpu, uar.doorbell().cast(), uar.length, true, uar)
            })
        };
        let doorbells =
            ringing_gpu.into_iter().flat_map(map).collect::<Result<_>>().map_err(unmappable)?;

        let recipe = Recipe {
            count,
            depth: plan.settings.mlx5_depth,
            is_dc: plan.is_dc,
            gpu: plan.gpu,
            work_in_gpu: mode.in_gpu,
            records_in_gpu: mode.in_gpu && mode.posters_ring,
        };
        let bank = Arc::new(Bank::new(adapter, recipe, &uars)?);
        let mut this = Self { ringer: None, doorbells, bank, target, scratch, mode };
        this.start_ringer(plan).map(|()| this)
    }

    fn start_ringer(&mut self, plan: &Plan) -> Result<()> {
        let start = || Ringer::start(self.bank.clone(), plan.settings.device_proxy_spin);
        self.ringer = (!self.mode.posters_ring).then(start).transpose()?;
        Ok(())
    }

    pub fn address(&self) -> RailAddress {
        let (target, key) = self.target.as_ref().map_or((0, 0), |it| (it.number, it.key));
        RailAddress { port: self.bank.adapter.port.address, target: target.into(), key: key.into() }
    }

    /// Where posters ring for the pair, or 0 if they leave that to the host.
    pub fn doorbell(&self, pair: usize) -> u64 {
        match pair.checked_rem(self.doorbells.len()) {
            Some(index) => self.doorbells[index].address,
            None if self.mode.posters_ring => self.bank.pairs[pair].uar.doorbell() as u64,
            None => 0,
        }
    }

    pub fn connect(&self, pair: usize, peer: &PortAddress, peer_number: u32) -> Result<()> {
        let adapter = &self.bank.adapter;
        self.bank.pairs[pair].connect(adapter, &adapter.route(peer)?, peer_number)
    }

    /// Makes a failed DC queue as good as new. That needs no help from any peer.
    pub fn revive(&mut self, plan: &Plan, pair: usize) -> Result<()> {
        let route = self.bank.adapter.route(&self.address().port)?;
        // It would take the wiped record for news.
        self.ringer = None;
        let renewed = self.bank.renew(pair, &route, 0);
        renewed.and(self.start_ringer(plan))
    }

    /// How many segments a request to `peer` needs for its address vector.
    pub fn vector_segments(&self, peer: &RailAddress) -> Result<usize> {
        let adapter = &self.bank.adapter;
        let is_compact =
            adapter.can.compact_vectors && adapter.route(&peer.port)?.path.is_global == 0;
        Ok(self.target.as_ref().map_or(0, |_| if is_compact { 1 } else { 3 }))
    }

    /// The address vector of `peer`, of which requests hold `segments`.
    pub fn vector(&self, peer: &RailAddress, segments: usize) -> Result<mlx5_wqe_av> {
        if segments == 0 {
            return Ok(mlx5_wqe_av::default());
        }
        let adapter = &self.bank.adapter;
        let form = if segments > 1 { EXTENDED_UD_AV } else { 0 };
        let (key, dqp_dct) = (peer.key.get().into(), (peer.target.get() & 0xff_ffff | form).into());
        Ok(mlx5_wqe_av { key, dqp_dct, ..adapter.vector(&adapter.route(&peer.port)?)? })
    }
}

fn unmappable(cause: Error) -> Error {
    let parameters = std::fs::read_to_string("/proc/driver/nvidia/params").unwrap_or_default();
    let advice = match parameters.contains("PeerMappingOverride=1") {
        true => "",
        false => "; load the nvidia module with NVreg_RegistryDwords=\"PeerMappingOverride=1;\"",
    };
    Error::new(cause.kind(), format_args!("the GPU cannot map the NIC's doorbell: {cause}{advice}"))
}
