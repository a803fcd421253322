//! The registration cache, and the limit on locked memory.

use std::process::Command;
use std::{fs, ptr, slice};

use halyard::one_sided::{AtomicDomain, Options};
use halyard::{Endpoint, ErrorKind, Selector};
use halyard_hal::{SendMode, Span};
use halyard_tests::{Run, again, refuse, role, staged};
use nix::sys::resource::{Resource, setrlimit};

use crate::fork::in_child;
use crate::rails::{Meter, count, need_guest, open, pair, try_open};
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

fn two_places() -> [*mut u8; 2] {
    [ptr::null_mut(); 2].map(map)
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
        let send = left.start_send_raw(peer, 1.into(), span(source), SendMode::Standard, 0, drop);
        (send.unwrap(), right.start_receive_raw(Selector::tag(1), span(target), 0, drop).unwrap())
    };
    finish(right, receive, &[left]);
    finish(left, send, &[right]);
    assert!(bytes(target) == bytes(source), "transfer {seed} used stale pages");
}

/// Transfers between the same addresses, and gives them other pages in between, in five ways.
fn transfer_across_changes(ends: &[Endpoint; 2]) {
    let (places, packets) = (two_places(), Meter::packets("rxe0"));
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
fn forked_child_does_not_trust_its_parents_regions() {
    need_guest!();
    let (parent, places) = (open("rxe0", &[]), two_places());
    let options = Options::default().atomic_domain(AtomicDomain::Nic);
    // SAFETY: the pages stay for as long as the region does.
    let region = unsafe { parent.domain().register(Span::new(places[0], LENGTH), options) };
    let region = region.unwrap();
    in_child(|| {
        drop(region);
        let ends = pair(&[]);
        (0..2).for_each(|seed| transfer(&ends, places.map(map), seed));
    });
}

/// This test again, without root's right to pass the limit on locked memory.
fn again_under_memlock() -> Command {
    let (mut confined, test) = (Command::new("setpriv"), again("confined"));
    confined.arg("--bounding-set=-ipc_lock").arg(test.get_program()).args(test.get_args());
    confined.envs(test.get_envs().flat_map(|it| Some((it.0, it.1?))));
    confined
}

#[test]
fn cache_that_fills_the_memlock_limit_makes_way_for_a_new_peer() {
    need_guest!();
    if role().is_none() {
        let shim = staged("../pinned_queues.so");
        return drop(again_under_memlock().env("LD_AUDIT", shim).run().succeeded());
    }
    let (ends, newcomer) = (pair(&[]), open("rxe1", &[]));
    transfer(&ends, two_places(), 0);
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let pinned = status.lines().find_map(|line| line.strip_prefix("VmPin:")?.strip_suffix("kB"));
    let pinned = pinned.unwrap().trim().parse::<u64>().unwrap() << 10;
    setrlimit(Resource::RLIMIT_MEMLOCK, pinned, pinned).unwrap();
    pass(&newcomer, &ends[0], 8);
}

#[test]
fn low_memlock_limit_is_named_with_the_need() {
    need_guest!();
    if role().is_none() {
        let output = again_under_memlock().run().succeeded();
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
