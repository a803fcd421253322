//! Domains: an endpoint's regions, and the source of its contexts.

use std::sync::Arc;
use std::time::Duration;

use halyard_config::Settings;
use halyard_hal::{MemoryKind, Peer, Result, Span};

use super::gpu::Gpu;
use super::nic::Nic;
use super::segment::Segment;
use super::server::Server;
use super::sharing::Sharing;
use super::table::{Memory, Table};
use super::tally::Tallies;
use super::{AnnouncedWait, AtomicDomain, Context, Path, Region, Rights, Traffic};
use crate::service::{self, Handle, Offering, Service};

/// How to make a region. By default peers have every right and name bytes by the owner's addresses.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub(super) rights: Rights,
    pub(super) id: Option<u64>,
    pub(super) zero_based: bool,
    pub(super) atomic_domain: AtomicDomain,
    alignment: usize,
}

impl Default for Options {
    fn default() -> Self {
        let atomic_domain = AtomicDomain::Cpu;
        Self { rights: Rights::all(), id: None, zero_based: false, atomic_domain, alignment: 1 }
    }
}

impl Options {
    /// Allows peers only this.
    pub fn rights(self, rights: Rights) -> Self {
        Self { rights, ..self }
    }

    /// Uses this bare key instead of a random one. If a region has it, the call fails as `Invalid`.
    #[doc(hidden)]
    pub fn id(self, id: u64) -> Self {
        Self { id: Some(id), ..self }
    }

    /// Makes [`Key::origin`](super::Key::origin) zero, so that bare addresses are offsets.
    #[doc(hidden)]
    pub fn zero_based(self) -> Self {
        Self { zero_based: true, ..self }
    }

    /// Says whose atomics act on the region. [`AtomicDomain::Nic`] needs an RDMA backend and a
    /// region of whole, aligned 64-bit words, and pins it at once.
    pub fn atomic_domain(self, atomic_domain: AtomicDomain) -> Self {
        Self { atomic_domain, ..self }
    }

    /// Aligns allocated memory to this power of two, if that is more than a page.
    pub fn alignment(self, alignment: usize) -> Self {
        Self { alignment, ..self }
    }
}

/// The one-sided half of an endpoint. Clones are the same domain, and any thread may use one.
#[derive(Clone, Debug)]
pub struct Domain(pub(super) Arc<Shared>);

#[derive(Debug)]
pub(super) struct Shared {
    pub table: Arc<Table>,
    pub tallies: Tallies,
    pub service: Handle,
    pub cross_memory: bool,
    pub close_timeout: Duration,
}

impl Domain {
    /// Starts an endpoint's service thread, and makes the domain that it serves.
    pub(crate) fn start(
        settings: &Settings,
        job: Option<[u8; 16]>,
        offerings: Vec<Offering>,
    ) -> Result<(Self, Service)> {
        let nic = Nic::new(settings, &offerings);
        let seed = u64::from_ne_bytes(service::random()?);
        let table = Arc::new(Table::new(settings.one_sided_map, nic, Gpu::new(settings), seed));
        let served = table.clone();
        let factory = Box::new(move |channel| Box::new(Server::new(served.clone(), channel)) as _);
        let service = Service::start(settings, job, offerings, factory)?;
        let shared = Shared {
            table,
            tallies: Tallies::default(),
            service: service.handle(),
            cross_memory: settings.shm_cma,
            close_timeout: settings.close_timeout,
        };
        Ok((Self(Arc::new(shared)), service))
    }

    /// A region of `length` zeroed bytes that local peers map. Pages cost memory once touched.
    pub fn allocate(&self, length: usize, options: Options) -> Result<Region> {
        let segment = Segment::allocate(length, options.alignment)?;
        Region::open(&self.0.table, segment.span(), Memory::Allocated(segment), options)
    }

    /// A region over the caller's memory: heap, stack, static data or a GPU's.
    ///
    /// A span from null, such as `Span::new(null(), usize::MAX)`, opens whatever is mapped in its
    /// range at the time of each operation.
    ///
    /// # Safety
    /// Until the region is dropped, peers may do to the memory what its rights allow, so no Rust
    /// reference may cover what they write, and what they are using must stay mapped.
    pub unsafe fn register(&self, span: Span, options: Options) -> Result<Region> {
        let span = self.gpu().inspect(span)?;
        let memory = if span.kind() == MemoryKind::Cuda { Memory::Gpu } else { Memory::Lent };
        Region::open(&self.0.table, span, memory, options)
    }

    pub(crate) fn gpu(&self) -> &Gpu {
        &self.0.table.gpu
    }

    /// Like [`register`](Self::register), but moves the pages under `span` into memory that local
    /// peers map, keeping their addresses and contents. It is meant for static data. A forked
    /// child still gets a copy of its own.
    ///
    /// If it fails nothing has changed, and `register` may still work.
    ///
    /// # Safety
    /// As for `register`. The pages that `span` touches are private, readable and writable, stay
    /// mapped for good, and hold no stack. No other thread writes them during this call. A peer
    /// that keeps the region's pointer can reach them even after the region is dropped.
    pub unsafe fn share(&self, span: Span, options: Options) -> Result<Region> {
        // SAFETY: the caller's promise.
        let sharing = unsafe { Sharing::begin(span) }?;
        Region::open(&self.0.table, span, Memory::Shared(sharing), options)
    }

    /// A new context. It connects to a peer when it first needs to.
    pub fn context(&self) -> Context {
        Context::new(self.clone())
    }

    /// Has `halyard inspect` and stall reports show that the caller waits in `what`, for `writer` or
    /// for anyone, until the result is dropped. It takes a lock, so call it once a wait has lasted.
    #[doc(hidden)]
    pub fn announce_wait(&self, what: &str, writer: Option<Peer>) -> AnnouncedWait {
        self.0.service.announce_wait(what.into(), writer)
    }

    /// What this domain's contexts have started on `path`.
    pub fn traffic(&self, path: Path) -> Traffic {
        self.0.tallies.total(path)
    }

    /// Adds accesses made through [`Remote::pointer`](super::Remote::pointer) to [`Path::Mapped`].
    #[doc(hidden)]
    pub fn count_mapped(&self, operations: u64, bytes: u64) {
        self.0.tallies.add(Path::Mapped, Traffic { operations, bytes });
    }
}
