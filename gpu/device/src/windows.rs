//! A communicator's windows: made together, mapped into direct peers, and opened to the queued route.
//!
//! A rank has the same route in every window, which is what keeps a signal behind its data.

use std::sync::Arc;

use halyard::one_sided::Domain;
use halyard::{Error, ErrorKind, Peer, Result};

use crate::gpu::Gpu;
use crate::layout::{MAX_WINDOW_BYTES, Plan, WINDOWS};
use crate::memory::{self, Extent, Mapping, Owned};
use crate::proxy::Chores;
use crate::ranks::Ranks;
use crate::route::Nic;
use crate::{Route, Window, invalid};

/// Registered windows take the numbers from here on, so that all ranks agree on those below.
const FIRST_REGISTERED: usize = 48;

/// Where a window's memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// In the rank's GPU, or in host memory if the communicator has none.
    Gpu,
    /// In pinned host memory.
    Host,
}

struct Entry {
    window: Window,
    _mappings: Vec<Mapping>,
    _memory: Option<Owned>,
}

/// A window that the queued route and kernels do not know of yet.
pub struct Draft {
    pub extent: Extent,
    /// Each rank's part as mapped here, or 0.
    pub addresses: Vec<u64>,
    mappings: Vec<Mapping>,
    memory: Option<Owned>,
}

/// What it takes to make memory and map it.
pub struct Neighbours {
    pub gpu: Option<Arc<Gpu>>,
    pub domain: Domain,
    pub peers: Vec<Peer>,
    pub ranks: Ranks,
}

impl Neighbours {
    /// Collective. Maps the parts of the ranks that are `wanted`, and lists those that refused.
    pub fn draft(
        &self,
        size: usize,
        placement: Placement,
        wanted: impl Fn(usize) -> bool,
    ) -> Result<(Draft, Vec<Error>)> {
        let (gpu, shape) = (self.gpu.as_ref(), format!("{size} bytes in {placement:?} memory"));
        let memory = match size {
            1..=MAX_WINDOW_BYTES => {
                Owned::new(gpu, &self.domain, size, placement == Placement::Gpu)
            }
            _ => Err(invalid(format_args!("a window holds from 1 byte to 64 GiB, not {size}"))),
        };
        let shapes = self.ranks.all_gather(shape.as_bytes())?;
        if let Some(rank) = shapes.iter().position(|theirs| theirs != shape.as_bytes()) {
            let theirs = String::from_utf8_lossy(&shapes[rank]);
            return Err(invalid(format_args!("rank {rank} allocates {theirs}, not {shape}")));
        }
        let exports = self.ranks.share(memory.as_ref().map(Owned::export).map_err(Error::clone))?;
        let memory = memory?;
        let extent = memory.extent(size);
        let (mut addresses, mut mappings, mut refusals) = (vec![0; exports.len()], vec![], vec![]);
        for rank in (0..exports.len()).filter(|&rank| wanted(rank)) {
            if rank == self.ranks.rank {
                addresses[rank] = extent.address;
                continue;
            }
            match memory.map_like(gpu, &self.domain, self.peers[rank], &exports[rank], size) {
                Ok((mapping, address)) => {
                    mappings.push(mapping);
                    addresses[rank] = address;
                }
                Err(error) => refusals.push(Error::new(
                    error.kind(),
                    format_args!("cannot map the memory of rank {rank}: {error}"),
                )),
            }
        }
        Ok((Draft { extent, addresses, mappings, memory: Some(memory) }, refusals))
    }
}

/// The fields drop in the order in which they stop using memory.
pub struct Windows {
    pub nic: Option<Nic>,
    entries: Vec<Option<Entry>>,
    pub neighbours: Neighbours,
    chores: Chores,
    plan: Plan,
    /// The address of window 0.
    home: u64,
    routes: Routes,
}

/// How this rank reaches the others.
#[derive(Clone)]
pub struct Routes {
    pub by_rank: Vec<Route>,
    pub queued: Option<Route>,
    /// Whether every rank is direct to every other.
    pub all_direct: bool,
    pub one_processor: bool,
}

impl Routes {
    /// Atomics that GPUs make on host memory are not atomic with another GPU's.
    fn for_atomics(&self, in_gpu: bool) -> Option<Route> {
        let direct = self.all_direct && (in_gpu || self.one_processor);
        if direct { Some(Route::Direct) } else { self.queued }
    }
}

impl Windows {
    /// Collective. `home` becomes window 0.
    pub fn new(
        neighbours: Neighbours,
        chores: Chores,
        nic: Option<Nic>,
        routes: Routes,
        plan: Plan,
        home: Draft,
    ) -> Result<Self> {
        let entries = (0..WINDOWS).map(|_| None).collect();
        let mut windows =
            Self { nic, entries, neighbours, chores, plan, home: home.extent.address, routes };
        windows.open(0, home).map(|_| windows)
    }

    pub fn allocate(&mut self, size: usize, placement: Placement) -> Result<Window> {
        let index = self.vacancy(1..FIRST_REGISTERED, "allocated")?;
        let direct = |rank: usize| self.routes.by_rank[rank] == Route::Direct;
        let (draft, refusals) = self.neighbours.draft(size, placement, direct)?;
        self.neighbours.ranks.agree(refusals.into_iter().next().map_or(Ok(()), Err))?;
        self.open(index, draft)
    }

    pub fn register(&mut self, address: u64, length: usize) -> Result<Window> {
        let index = self.vacancy(FIRST_REGISTERED..WINDOWS, "registered")?;
        if address == 0 || !address.is_multiple_of(8) || !(1..=MAX_WINDOW_BYTES).contains(&length) {
            return Err(invalid(format_args!(
                "cannot register {length} bytes at {address:#x}: a window is aligned to 8, and \
                 holds from 1 byte to 64 GiB"
            )));
        }
        let gpu = self.neighbours.gpu.as_ref();
        gpu.map_or(Ok(()), |gpu| gpu.check_holds(address, length))?;
        let extent = Extent { address, length, in_gpu: gpu.is_some() };
        self.open(index, Draft { extent, addresses: vec![], mappings: vec![], memory: None })
    }

    pub fn free(&mut self, window: Window) -> Result<()> {
        let index = window.index as usize;
        let entry = self.entries.get(index).and_then(Option::as_ref);
        if index == 0 || entry.is_none_or(|entry| entry.window != window) {
            return Err(invalid("this window has been freed, or is another communicator's"));
        }
        if index >= FIRST_REGISTERED {
            self.entries[index] = None;
            return self.withdraw(index);
        }
        // While the driver's frees wait for a kernel, they hold up the copies that it may be waiting
        // for. So no rank, and there may be several in this process, runs one between the meetings.
        let gpu = self.neighbours.gpu.clone();
        let idle = gpu.as_ref().map_or(Ok(()), |gpu| gpu.synchronize());
        self.neighbours.ranks.meet_survivors()?;
        let withdrawn = idle.and_then(|()| self.withdraw(index));
        if withdrawn.is_ok() {
            self.entries[index] = None;
        }
        if gpu.is_some() {
            halyard_cuda::settle(self.neighbours.ranks.timeout);
        }
        self.neighbours.ranks.meet_survivors().and(withdrawn)
    }

    fn vacancy(&self, mut numbers: std::ops::Range<usize>, how: &str) -> Result<usize> {
        let message = format!("a communicator has at most {} {how} windows", numbers.len());
        let vacant = numbers.find(|&index| self.entries[index].is_none());
        vacant.ok_or_else(|| Error::new(ErrorKind::Limit, message))
    }

    fn open(&mut self, index: usize, draft: Draft) -> Result<Window> {
        let Draft { extent, addresses, mappings, memory } = draft;
        let shared = index < FIRST_REGISTERED;
        let window = Window {
            local: extent.address,
            size: extent.length as u64,
            peers: if shared { self.home + self.plan.peers(index) as u64 } else { 0 },
            index: index as u32,
            atomic_route: self.routes.for_atomics(extent.in_gpu).map_or(0, |route| route as u32),
        };
        let mut opened = self.expose(index, extent, shared);
        if shared {
            // After this, a peer's kernel may use the window.
            opened = self.neighbours.ranks.agree(opened.and(self.write_table(index, &addresses)));
        }
        if let Err(error) = opened {
            _ = self.withdraw(index);
            return Err(error);
        }
        self.entries[index] = Some(Entry { window, _mappings: mappings, _memory: memory });
        Ok(window)
    }

    fn expose(&mut self, index: usize, extent: Extent, shared: bool) -> Result<()> {
        if let Some(nic) = &mut self.nic {
            // SAFETY: `withdraw` and the order of the fields keep the memory for longer.
            let key = unsafe { nic.register(index, extent.span()) };
            if shared {
                nic.attach(index, &self.neighbours.ranks.share(key)?)?;
            } else {
                key?;
            }
        }
        self.chores.run(move |proxy| proxy.set_window(index, extent))?
    }

    /// A kernel that still has the window then finds no rank in it.
    fn withdraw(&mut self, index: usize) -> Result<()> {
        if let Some(nic) = &mut self.nic {
            nic.deregister(index);
        }
        self.chores.run(move |proxy| proxy.set_window(index, Extent::default()))??;
        self.write(self.plan.peers(index), &vec![[0; 2]; self.plan.ranks])
    }

    fn write_table(&self, index: usize, addresses: &[u64]) -> Result<()> {
        let rows =
            addresses.iter().zip(&self.routes.by_rank).map(|(&at, &route)| [at, route as u64]);
        self.write(self.plan.peers(index), &rows.collect::<Vec<_>>())
    }

    fn write(&self, offset: usize, rows: &[[u64; 2]]) -> Result<()> {
        let (gpu, to) = (self.neighbours.gpu.as_ref(), (self.home + offset as u64) as *mut u8);
        // SAFETY: the plan has room in window 0 for a row for each rank.
        unsafe { memory::copy(gpu, to, rows.as_ptr().cast(), size_of_val(rows)) }
    }
}
