//! Opens a communicator: the ranks meet, compare what they have, and choose their routes.
//!
//! A rank that fails still takes part in the step at hand, so that the others fail with it.

use std::fs;
use std::sync::Arc;

use halyard::raw::Engine;
use halyard::{Address, Error, ErrorKind, Result, Settings};
use halyard_bootstrap::Job;
use halyard_hal::plugin::queues;

use crate::gpu::Gpu;
use crate::layout::{GPU_SCOPE, MAX_RANKS, Plan, SYSTEM_SCOPE, VERSION};
use crate::memory::Pinned;
use crate::ranks::Ranks;
use crate::route::{self, Nic};
use crate::windows::{Draft, Neighbours, Routes, Windows};
use crate::{Communicator, Fault, Handle, Placement, Route, Team, invalid, proxy};

/// How to open a [`Communicator`]. By default: GPU 0, 4 contexts, 256 signals and 64 counters.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    endpoint: halyard::Builder,
    processor: Processor,
    pub(crate) contexts: usize,
    pub(crate) signals: usize,
    pub(crate) counters: usize,
}

#[derive(Clone, Copy, Debug)]
enum Processor {
    Cpu,
    Gpu(usize),
    GpuByRank,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            endpoint: <_>::default(),
            processor: Processor::Gpu(0),
            contexts: 4,
            signals: 256,
            counters: 64,
        }
    }
}

impl Builder {
    /// Uses the primary context of the GPU with this ordinal.
    pub fn gpu(self, ordinal: usize) -> Self {
        Self { processor: Processor::Gpu(ordinal), ..self }
    }

    /// Has a machine's ranks take the GPUs that they see by turns. [`Communicator::gpu`] says which.
    pub fn gpu_by_rank(self) -> Self {
        Self { processor: Processor::GpuByRank, ..self }
    }

    /// Uses no GPU: CPU threads make the calls, and every window is host memory.
    pub fn cpu(self) -> Self {
        Self { processor: Processor::Cpu, ..self }
    }

    /// How many independent queues each rank has, from 1 to 1024.
    pub fn contexts(self, contexts: usize) -> Self {
        Self { contexts, ..self }
    }

    /// How many indexed signals each rank has, up to 2^24.
    pub fn signals(self, signals: usize) -> Self {
        Self { signals, ..self }
    }

    /// How many completion counters each rank has, up to 2^24.
    pub fn counters(self, counters: usize) -> Self {
        Self { counters, ..self }
    }

    /// Overrides a setting, named and written as in the environment.
    pub fn set(self, name: impl Into<String>, value: impl ToString) -> Self {
        Self { endpoint: self.endpoint.set(name, value), ..self }
    }

    /// Collective. Joins the job that launched this process, and opens a communicator of its ranks.
    ///
    /// A process joins once. For more communicators, give [`Job::all_gather`] to [`Builder::open`].
    pub fn join(&self) -> Result<Communicator> {
        let job = Job::join()?;
        let mut communicator = self.open(job.rank(), job.size(), |mine| job.all_gather(mine))?;
        communicator.job = Some(job);
        Ok(communicator)
    }

    /// Collective. `all_gather` is called once: it gives this rank's bytes to all ranks, and returns
    /// what each gave, in rank order. All give the same number.
    pub fn open(
        &self,
        rank: usize,
        ranks: usize,
        all_gather: impl FnOnce(&[u8]) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Communicator> {
        if rank >= ranks || ranks > MAX_RANKS {
            return Err(invalid(format_args!("there is no rank {rank} of {ranks}")));
        }
        let engine = self.endpoint.open_engine();
        let mine =
            engine.as_ref().map_or([0; Address::LENGTH], |engine| engine.address().to_bytes());
        let addresses = all_gather(&mine);
        let (mut engine, addresses) = (engine?, addresses?);
        if addresses.len() != ranks || addresses[rank] != mine {
            return Err(invalid(format_args!(
                "the all-gather did not return {ranks} parts with this rank's at place {rank}"
            )));
        }
        let peers = add_peers(&mut engine, &addresses)?;
        let (settings, domain) = (engine.settings().clone(), engine.domain());
        let (thread, inboxes) = proxy::Thread::start(engine, rank, peers.clone())?;
        let timeout = settings.connect_timeout.max(settings.device_timeout);
        let others = Ranks::new(rank, thread.chores(), inboxes, timeout);

        let Self { signals, counters, contexts, .. } = *self;
        let plan = Plan { signals, counters, contexts, ranks };
        let hosts = others.all_gather(host().as_bytes())?;
        let place = hosts[..rank].iter().filter(|&host| *host == hosts[rank]).count();
        let (gpu, allowed) = others.agree(self.prepare(&settings, place))?;
        let _current = gpu.as_ref().map(|gpu| gpu.enter()).transpose()?;
        let cards = Card::swap(&others, &plan, gpu.as_deref(), allowed, &settings)?;
        if gpu.as_ref().is_some_and(|gpu| !gpu.under_mps())
            && cards.iter().any(|card| card.is_rival_of(&cards[rank]))
        {
            halyard_config::warn_once!(
                "processes share a GPU without MPS, so their kernels run by turns and each exchange \
                 takes milliseconds; start nvidia-cuda-mps-control -d, or give each its own GPU"
            );
        }
        let neighbours = Neighbours { gpu: gpu.clone(), domain, peers, ranks: others };
        let (home, refusals) = neighbours.draft(plan.bytes(), Placement::Gpu, |other| {
            hosts[other] == hosts[rank] && cards[rank].may_map(&cards[other], gpu.as_deref())
        })?;
        if let Some(refusal) = refusals.first() {
            halyard_config::warn_once!("kernels take a slower route: {refusal}");
        }
        let (routes, nic) = self.choose_routes(&neighbours, &settings, &cards, &home)?;

        let rings = (routes.queued == Some(Route::Proxy)).then_some(settings.device_ring_slots);
        let own_gpu = gpu.clone();
        let started = thread.chores().run(move |proxy| proxy.attend(own_gpu, plan, rings))?;
        let record = Pinned::new(gpu.as_ref(), size_of::<Fault>());
        let (rings, record) = neighbours.ranks.agree(started.and_then(|at| Ok((at, record?))))?;
        let [route_state, route_word] = nic.as_ref().map_or(rings, |nic| nic.state());
        let (node, rail) = Team::node_and_rail(rank, &hosts);
        let narrow = routes.queued.is_none() && routes.one_processor;
        let narrow = narrow && !cards.iter().any(|card| card.system_scope);
        let at = |offset: usize| home.extent.address + offset as u64;
        let handle = Handle {
            version: VERSION,
            rank: rank as u32,
            ranks: ranks as u32,
            contexts: contexts as u32,
            signals: signals as u32,
            counters: counters as u32,
            node,
            rail,
            queued_route: routes.queued.map_or(0, |route| route as u32),
            scope: if narrow { GPU_SCOPE } else { SYSTEM_SCOPE },
            peers: at(plan.peers(0)),
            cells: at(0),
            queues: at(plan.queue(0)),
            state: at(plan.state()),
            fault: record.pointer() as u64,
            route_state,
            route_word,
        };
        let by_rank = routes.by_rank.clone();
        let windows = Windows::new(neighbours, thread.chores(), nic, routes, plan, home)?;
        let mut opened =
            Communicator::new(thread, windows, record, handle, plan, by_rank, &settings)?;
        opened.ranks_on_gpu =
            cards.iter().filter(|it| it.processor == cards[rank].processor).count();
        Ok(opened)
    }

    /// `place` is this rank's among those of its machine.
    fn prepare(&self, settings: &Settings, place: usize) -> Result<(Option<Arc<Gpu>>, u32)> {
        let Self { signals, counters, contexts, .. } = *self;
        if !(1..=1024).contains(&contexts) || signals.max(counters) > 1 << 24 {
            return Err(invalid(format_args!(
                "a communicator has 1 to 1024 contexts and up to 2^24 signals and counters, not \
                 {contexts}, {signals} and {counters}"
            )));
        }
        let ordinal = match self.processor {
            Processor::Cpu => None,
            Processor::Gpu(ordinal) => Some(ordinal),
            Processor::GpuByRank => Some(place % halyard_cuda::Gpu::all()?.len().max(1)),
        };
        Ok((ordinal.map(Gpu::open).transpose()?, route::allowed(settings)?))
    }

    /// Collective. A rank is direct if its part of window 0 was mapped.
    fn choose_routes(
        &self,
        Neighbours { ranks, gpu, .. }: &Neighbours,
        settings: &Settings,
        cards: &[Card],
        home: &Draft,
    ) -> Result<(Routes, Option<Nic>)> {
        let mapped = ranks.all_gather(&[!home.addresses.contains(&0) as u8])?;
        let short = mapped.iter().position(|all| all != &[1]);
        let one_processor = cards.iter().all(|card| card.processor == cards[0].processor);
        let allowed = cards.iter().fold(!0, |mask, card| mask & card.allowed);
        let (gpu, &Self { contexts, counters, .. }) = (gpu.as_deref().map(Gpu::ordinal), self);
        let job = queues::Job { rank: ranks.rank, ranks: cards.len(), contexts, counters };
        let open = |_| route::open_nic(settings, job, gpu, ranks, allowed);
        let nic = short.map(open).transpose()?.flatten();
        let wants_proxy = (short.is_some() || !one_processor) && allowed & Route::Proxy as u32 != 0;
        let queued = nic.as_ref().map(|_| Route::Mlx5).or(wants_proxy.then_some(Route::Proxy));
        if let (Some(rank), None) = (short, queued) {
            return Err(Error::new(
                ErrorKind::Unreachable,
                format_args!(
                    "rank {rank} cannot map every rank; add proxy to HALYARD_DEVICE_ROUTES on all"
                ),
            ));
        }
        let route = |&address: &u64| queued.filter(|_| address == 0).unwrap_or(Route::Direct);
        let by_rank: Vec<_> = home.addresses.iter().map(route).collect();
        halyard_config::info!("the routes from kernels to each rank are {by_rank:?}");
        Ok((Routes { by_rank, queued, all_direct: short.is_none(), one_processor }, nic))
    }
}

/// What names this machine, the same in all its containers.
fn host() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    boot.unwrap_or_else(|_| halyard_config::log::host().into())
}

fn add_peers(engine: &mut Engine, addresses: &[Vec<u8>]) -> Result<Vec<halyard::Peer>> {
    let add = |(rank, bytes): (usize, &Vec<u8>)| {
        if bytes.iter().all(|&byte| byte == 0) {
            let message = format_args!("rank {rank} could not open an endpoint");
            return Err(Error::new(ErrorKind::Unreachable, message));
        }
        engine.add_peer(&Address::from_bytes(bytes)?)
    };
    addresses.iter().enumerate().map(add).collect()
}

/// What a rank tells the others of itself.
struct Card {
    /// The GPU's UUID, or `cpu`.
    processor: String,
    allowed: u32,
    system_scope: bool,
    process: String,
}

impl Card {
    /// Collective. It fails if the ranks' plans differ.
    fn swap(
        ranks: &Ranks,
        plan: &Plan,
        gpu: Option<&Gpu>,
        allowed: u32,
        settings: &Settings,
    ) -> Result<Vec<Self>> {
        let Plan { signals, counters, contexts, .. } = plan;
        let kind = if gpu.is_some() { "GPU" } else { "CPU" };
        let shape = format!(
            "{contexts} contexts, {signals} signals and {counters} counters on a {kind}, in version \
             {VERSION}"
        );
        let (processor, scope) = (gpu.map_or("cpu", Gpu::uuid), settings.device_system_scope);
        let mine = format!("{shape}\n{processor}\n{allowed}\n{scope}\n{}", std::process::id());
        let read = |(rank, bytes): (usize, Vec<u8>)| {
            let text = String::from_utf8_lossy(&bytes);
            match text.lines().collect::<Vec<_>>()[..] {
                [theirs, processor, allowed, scope, process] if theirs == shape => Ok(Self {
                    processor: processor.into(),
                    allowed: allowed.parse().unwrap_or(0),
                    system_scope: scope == "true",
                    process: process.into(),
                }),
                _ => {
                    let theirs = text.lines().next().unwrap_or_default();
                    Err(invalid(format_args!("rank {rank} opens {theirs}, and this one {shape}")))
                }
            }
        };
        ranks.all_gather(mine.as_bytes())?.into_iter().enumerate().map(read).collect()
    }

    fn is_rival_of(&self, other: &Self) -> bool {
        self.processor == other.processor && self.process != other.process
    }

    fn may_map(&self, other: &Self, gpu: Option<&Gpu>) -> bool {
        self.allowed & other.allowed & Route::Direct as u32 != 0
            && gpu.is_none_or(|gpu| gpu.has_atomics_on(&other.processor))
    }
}
