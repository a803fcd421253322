//! Start-up: opens this PE's memory, and learns where the other PEs and theirs are.
//!
//! Each PE publishes one record: its endpoint's address, then the keys of its flags, its heap and
//! its static data. No connection is made here but to find who shares memory.

use std::error::Error;
use std::ffi::c_int;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use halyard::one_sided::{Domain, Key, Options, Region};
use halyard::{Address, Endpoint, Settings};
use halyard_bootstrap::Job;
use halyard_config::log::{self, Level};
use halyard_hal::{MemoryKind, Span, cpu};

use crate::allocator::Allocator;
use crate::call::Call;
use crate::members::Members;
use crate::program::{self, Statics};
use crate::segment::Segment;
use crate::team::{self, Team, TeamHandle};
use crate::world::World;
use crate::{environment, heap};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// What one PE published.
struct Record {
    address: Address,
    /// A hash of its machine's name.
    host: u64,
    keys: Vec<Key>,
}

impl Record {
    fn pack(&self) -> Vec<u8> {
        let head = self.address.to_bytes().into_iter().chain(self.host.to_le_bytes());
        head.chain(self.keys.iter().flat_map(Key::pack)).collect()
    }

    fn unpack(bytes: &[u8]) -> Result<Self> {
        const STRANGE: &str = "another rank of the job is not a PE of this version of Halyard";
        let (address, rest) = bytes.split_at_checked(Address::LENGTH).ok_or(STRANGE)?;
        let (host, keys) = rest.split_first_chunk().ok_or(STRANGE)?;
        let keys = keys.chunks(Key::PACKED_BYTES).map(Key::unpack);
        let keys = keys.collect::<halyard::Result<_>>()?;
        Ok(Self { address: Address::from_bytes(address)?, host: u64::from_le_bytes(*host), keys })
    }
}

/// Makes the library's state. `threads` is how many the program had before it joined `job`.
pub fn open(job: &Job, thread_level: c_int, threads: Option<usize>) -> Result<World> {
    let (me, size) = (job.rank(), job.size());
    let (mut builder, is_counting) = (Endpoint::builder(), Settings::load()?.stats.is_some());
    if environment::wants_debugging() && !log::enabled(Level::Debug) {
        // As a setting, it reaches plugins too.
        builder = builder.set("LOG", "debug");
    }
    let endpoint = builder.open()?;
    let heap_bytes = environment::heap_bytes()?.max(1).next_multiple_of(cpu::page_size());
    if me == 0 {
        environment::announce(heap_bytes);
    }

    let (domain, statics) = (endpoint.domain(), Statics::find());
    let heap = domain.allocate(heap_bytes, Options::default().alignment(heap::ALIGNMENT));
    let heap = heap.map_err(|error| format!("{error}; lower SHMEM_SYMMETRIC_SIZE"))?;
    let mut regions = vec![domain.allocate(team::SEGMENT_BYTES, Options::default())?, heap];
    for variables in statics.variables {
        regions.push(open_variables(&domain, variables, threads == Some(1))?);
    }

    let host = BuildHasherDefault::<DefaultHasher>::new().hash_one(log::host());
    let keys = regions.iter().map(Region::key).collect();
    let records = job.all_gather(&Record { address: endpoint.address(), host, keys }.pack())?;
    let records: Vec<_> = records.iter().map(|it| Record::unpack(it)).collect::<Result<_>>()?;
    let mut segments = regions.into_iter().enumerate().map(|(index, region)| {
        Segment::new(region, records.iter().map(|record| record.keys.get(index).copied()), me)
    });
    let (flags, segments): (_, Vec<_>) = (segments.next().ok_or("no flags")?, segments.collect());
    if let Some(pe) = (0..size).find(|&pe| !segments[0].is_at(pe)) {
        return Err(format!("SHMEM_SYMMETRIC_SIZE differs between this PE and PE {pe}").into());
    }
    halyard_config::info!("PE {me} of {size}, with a heap of {heap_bytes} bytes");

    let peers = records.iter().map(|record| endpoint.add_peer(&record.address));
    let our_threads =
        program::thread_count().zip(threads).map(|(now, then)| now.saturating_sub(then));
    Ok(World {
        me,
        size,
        thread_level,
        fewest_threads: 1 + our_threads.unwrap_or(0),
        process: std::process::id(),
        is_counting,
        peers: peers.collect::<halyard::Result<_>>()?,
        neighbours: (0..me).filter(|&pe| records[pe].host == host).collect(),
        endpoint: Mutex::new(Some(endpoint)),
        errands: Mutex::new(domain.context()),
        domain,
        segments,
        constants: statics.constants,
        flags,
        allocator: Mutex::new(Allocator::new(heap_bytes)),
        everyone: Arc::new(Team::predefined(TeamHandle::WORLD, Members::run(0, size), me)),
    })
}

/// Opens static data to the other PEs, and lets local ones map it unless moving it into shared
/// pages could lose another thread's store.
fn open_variables(domain: &Domain, variables: Range<usize>, is_alone: bool) -> Result<Region> {
    let start = std::ptr::with_exposed_provenance(variables.start);
    let span = Span::new(start, variables.len()).with_kind(MemoryKind::Host);
    let reason = if is_alone {
        // SAFETY: the program's data stays mapped, its one thread is here, and to call
        // `shmem_init` is to let other PEs write that data.
        match unsafe { domain.share(span, Options::default()) } {
            Ok(region) => return Ok(region),
            Err(error) => error.to_string(),
        }
    } else {
        "the program had started threads before shmem_init".to_owned()
    };
    halyard_config::info!("static data is reached more slowly than the heap: {reason}");
    // SAFETY: as above.
    Ok(unsafe { domain.register(span, Options::default()) }?)
}

/// The PEs that map each other's heaps, if they are evenly spaced, or else this one alone.
///
/// A machine's name is only a hint, so each PE tries, and names the first PE that it can map.
pub fn shared_members(call: Call, job: &Job, world: &'static World) -> Result<Members> {
    let is_mapped = |&&pe: &&usize| world.heap().remote(call, pe).pointer().is_some();
    let first = world.neighbours.iter().find(is_mapped).unwrap_or(&world.me).to_le_bytes();
    let firsts = job.all_gather(&first)?;
    let together: Vec<_> = (0..world.size).filter(|&pe| firsts[pe] == first).collect();
    Ok(Members::listed(&together).unwrap_or(Members::run(world.me, 1)))
}
