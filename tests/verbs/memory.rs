//! The registration cache, the limit on locked memory, and GPU memory.

use std::process::Command;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use halyard::{Endpoint, ErrorKind, Selector};
use halyard_hal::gpu::{self, GpuMemory, Services};
use halyard_hal::plugin::Fault;
use halyard_hal::{
    Endpoint as _, Error, MemoryKind, Operation, Peer, Rights, SendMode, Span, Transfer,
};
use halyard_tests::conformance::Network;
use halyard_tests::{Run, again, refuse, role};
use nix::sys::resource::{Resource, setrlimit};

use crate::rails::{Meter, count, need_guest, open, pair, plugin, try_open};
use crate::talk::{finish, pass, pattern};

const LENGTH: usize = 128 << 10;

/// New private pages, at `address` unless that is null.
fn map(address: *mut u8) -> *mut u8 {
    let flags = libc::MAP_PRIVATE
        | libc::MAP_ANONYMOUS
        | if address.is_null() { 0 } else { libc::MAP_FIXED };
    // SAFETY: the tests replace only what they have mapped.
    unsafe { libc::mmap(address.cast(), LENGTH, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) }
        .cast()
}

fn bytes<'a>(pages: *mut u8) -> &'a mut [u8] {
    // SAFETY: each use ends before the pages are next changed.
    unsafe { slice::from_raw_parts_mut(pages, LENGTH) }
}

/// Sends a new pattern from the first pages to the second, and checks it.
fn transfer([left, right]: &[Endpoint; 2], [source, target]: [*mut u8; 2], seed: usize) {
    let (peer, span) =
        (left.add_peer(&right.address()).unwrap(), |pages| Span::new(pages, LENGTH).into());
    bytes(source).copy_from_slice(&pattern(LENGTH, seed));
    // SAFETY: both are waited for below.
    let (send, receive) = unsafe {
        let send = left.start_send_raw(peer, 1.into(), span(source), SendMode::Standard, 0);
        (send.unwrap(), right.start_receive_raw(Selector::tag(1), span(target), 0).unwrap())
    };
    finish(right, receive, &[left]);
    finish(left, send, &[right]);
    assert!(bytes(target) == bytes(source), "transfer {seed} used stale pages");
}

/// Transfers between the same addresses, and gives them other pages in between, in five ways.
fn transfer_across_changes(ends: &[Endpoint; 2]) {
    let (places, packets) = ([map(ptr::null_mut()), map(ptr::null_mut())], Meter::packets("rxe0"));
    for round in 0..15 {
        transfer(ends, places, 2 * round);
        transfer(ends, places, 2 * round + 1);
        for place in places {
            let moving = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            // SAFETY: the pages are the test's, and only this thread maps any meanwhile.
            unsafe {
                match round % 5 {
                    0 => _ = (libc::munmap(place.cast(), LENGTH), map(place)),
                    1 => _ = (libc::syscall(libc::SYS_munmap, place, LENGTH), map(place)),
                    2 => _ = map(place),
                    3 => _ = libc::madvise(place.add(8192).cast(), 4096, libc::MADV_DONTNEED),
                    _ => {
                        _ = libc::mremap(map(ptr::null_mut()).cast(), LENGTH, LENGTH, moving, place)
                    }
                }
            }
        }
    }
    assert_eq!(ends[1].statistics().get("rendezvous.bytes_read"), 30 * LENGTH as u64);
    packets.assert_carried(30 * LENGTH);
}

#[test]
fn cache_is_used_and_never_stale() {
    need_guest!();
    let ends = pair(&[]);
    let hits = count(&ends[0], "registration_hits");
    transfer_across_changes(&ends);
    assert!(count(&ends[0], "registration_hits") >= hits + 30);
}

#[test]
fn nothing_is_cached_where_userfaultfd_is_refused() {
    need_guest!();
    if role().is_none() {
        let output = again("confined").run().succeeded();
        return assert_eq!(
            output.stderr.matches("userfaultfd cannot watch").count(),
            1,
            "{output}"
        );
    }
    refuse(&[libc::SYS_userfaultfd]);
    let ends = pair(&[]);
    transfer_across_changes(&ends);
    assert_eq!(
        ["registration_hits", "registrations_uncached"].map(|it| count(&ends[0], it)),
        [0, 60]
    );
}

#[test]
fn low_memlock_limit_is_named_with_the_need() {
    need_guest!();
    if role().is_none() {
        let mut confined = Command::new("setpriv");
        let test = again("confined");
        confined.arg("--bounding-set=-ipc_lock").arg(test.get_program()).args(test.get_args());
        let output =
            confined.envs(test.get_envs().flat_map(|it| Some((it.0, it.1?)))).run().succeeded();
        let lines: Vec<_> = output.stderr.lines().collect();
        let explains = |line: &str| line.contains("register 3") && line.contains("limit is 2M");
        return assert!(matches!(lines[..], [line] if explains(line)), "{output}");
    }
    setrlimit(Resource::RLIMIT_MEMLOCK, 64 << 10, 2 << 20).unwrap();
    let error = try_open("rxe0", &[]).err().unwrap();
    let text = error.to_string();
    assert!(
        error.kind() == ErrorKind::Limit
            && text.contains("register 258K")
            && text.contains("limit is 64K"),
        "{text}"
    );
    // Local peers go on in silence.
    let [left, right] = pair(&[("BACKENDS", "all")]);
    assert_eq!(left.backend_of(pass(&left, &right, 8)).unwrap(), "shm");
    // A message that cannot be pinned is copied, with one warning.
    setrlimit(Resource::RLIMIT_MEMLOCK, 2 << 20, 2 << 20).unwrap();
    let ([left, right], packets) =
        (["rxe0", "rxe1"].map(|it| open(it, &[])), Meter::packets("rxe0"));
    pass(&left, &right, 3 << 20);
    assert_eq!(right.statistics().get("rendezvous.bytes_streamed"), 3 << 20);
    packets.assert_carried(3 << 20);
}

/// Where the pretended GPU has its two allocations, and how often they have been made anew.
static GPU: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
static GENERATION: AtomicU64 = AtomicU64::new(0);

extern "C" fn inspect(address: u64, memory: &mut GpuMemory) -> bool {
    let mut bases = GPU.iter().map(|base| base.load(Relaxed));
    let base = bases.find(|&base| (base..base + LENGTH as u64).contains(&address));
    let describe = |base| GpuMemory::new(base, LENGTH, base + GENERATION.load(Relaxed), "none");
    base.map(|base| *memory = describe(base)).is_some()
}

extern "C" fn no_dma_buf(_: u64, _: usize, fault: &mut Fault) -> libc::c_int {
    *fault = Error::new(ErrorKind::Unsupported, "this GPU makes none").into();
    -1
}

/// Soft-RoCE has no dma-buf. Host pages that the hook calls a GPU's stand in for peer memory.
#[test]
fn gpu_memory_falls_to_peer_memory_and_is_checked_by_buffer_id() {
    need_guest!();
    if role().is_none() {
        return drop(again("with a GPU").run().succeeded());
    }
    gpu::install(&Services { inspect, dma_buf: no_dma_buf });
    let (places, packets) = ([map(ptr::null_mut()), map(ptr::null_mut())], Meter::packets("rxe0"));
    GPU.iter().zip(places).for_each(|(base, place)| base.store(place as u64, Relaxed));
    let mut network = Network::new(&|| plugin(1 << 30), 1);
    for (round, length) in [100_000, 50, 100_000, 50].into_iter().enumerate() {
        if round == 2 {
            places.into_iter().for_each(|place| _ = map(place));
            GENERATION.fetch_add(1, Relaxed);
        }
        bytes(places[0]).copy_from_slice(&pattern(LENGTH, round));
        let [theirs, local] =
            places.map(|it| Span::new(it, LENGTH).with_kind(MemoryKind::Cuda).part(round, length));
        // SAFETY: the pages stay until the get has finished.
        let registration = unsafe { network.nodes[1].register(theirs, Rights::READ) }.unwrap();
        let (address, key, operation) = (theirs.address() as u64, registration.key, Operation::Get);
        let get = Transfer { ticket: 0, local, address, key, operands: [0; 2], operation };
        // SAFETY: as above.
        network.until("room", |it| unsafe { it.nodes[0].start(Peer::from_number(1), &get) });
        network.until("the get", |it| it.finished.pop().inspect(|end| assert!(end.1)).is_some());
        network.nodes[1].deregister(registration);
        assert!(bytes(places[1])[round..][..length] == bytes(places[0])[round..][..length]);
    }
    let mut counters = std::collections::HashMap::new();
    network.nodes[0].counters(&mut |name, value| _ = counters.insert(name.to_owned(), value));
    let names = [
        "registrations_by_peer_memory",
        "registration_hits",
        "registrations_invalidated",
        "bytes_copied",
    ];
    assert_eq!(names.map(|name| counters[name]), [4, 4, 2, 0]);
    packets.assert_carried(200_000);
}
