//! What takes separate processes: refusals, deaths, floods, huge messages, and the use of cores.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::mpsc;
use std::{fs, thread};

use halyard::{Address, Deadline, ErrorKind, Selector};
use halyard_tests::{Output, Run, Running, again, refuse, role, skip};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;

use super::*;

/// An endpoint, and the one at the other end of its test.
struct End {
    endpoint: Endpoint,
    peer: Peer,
}

impl End {
    /// In a child: connects to the parent, which gave it this address.
    fn of_child(address: &str, changes: Changes) -> Self {
        let endpoint = builder(changes).open().unwrap();
        let peer = endpoint.add_peer(&address.parse().unwrap()).unwrap();
        endpoint.send(peer, u64::MAX, &[]).unwrap();
        Self { endpoint, peer }
    }

    fn send(&self, bytes: &[u8]) {
        self.endpoint.send(self.peer, 0, bytes).unwrap();
    }

    fn receive(&self, bytes: &mut [u8]) -> usize {
        self.endpoint
            .receive(Selector::tag(0).from(self.peer), bytes, Deadline::NEVER)
            .unwrap()
            .length
    }
}

fn start_child(endpoint: &Endpoint) -> (Running, Peer) {
    let child = again(endpoint.address()).start();
    (child, endpoint.receive(Selector::tag(u64::MAX), &mut [], DEADLINE).unwrap().peer)
}

/// Runs `parent` here and `child` in a new process, and returns what that printed.
fn two_processes(changes: Changes, parent: fn(End), child: fn(End)) -> Option<Output> {
    if let Some(address) = role() {
        child(End::of_child(&address, changes));
        return None;
    }
    let endpoint = builder(changes).open().unwrap();
    let (running, peer) = start_child(&endpoint);
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        in_time(move || parent(End { endpoint, peer }))
    }));
    let output = running.finish_within(DEADLINE).succeeded();
    assert!(outcome.is_ok(), "{output}");
    Some(output)
}

/// The number that follows `name` in a file of `/proc`.
fn figure(file: &str, name: &str) -> usize {
    let text = fs::read_to_string(file).unwrap();
    text.split_once(name).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

/// The most memory that this program has held. `getrusage` would count its parent's too.
fn peak_kibibytes() -> usize {
    figure("/proc/self/status", "VmHWM:")
}

fn processor_time() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
    Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64)
}

fn refuse_cross_memory_attach() {
    refuse(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]);
}

/// Where the sender of [`send_slowly`] hears that it may go on, since its endpoint must stay idle.
fn pause_address(sender: Address) -> SocketAddr {
    let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(sender.to_bytes());
    SocketAddr::from_abstract_name(format!("halyard-test-{digest:x}")).unwrap()
}

/// Sends three messages of 4 MiB. After each offer it makes no calls until the receiver has tried to
/// read the message.
fn send_slowly(end: End) {
    let pause = UnixDatagram::bind_addr(&pause_address(end.endpoint.address())).unwrap();
    pause.set_read_timeout(Some(DEADLINE)).unwrap();
    end.endpoint.connect(end.peer, DEADLINE).unwrap();
    for seed in 0..3 {
        let send = end.endpoint.start_send(end.peer, 0, pattern(seed, 4 << 20)).unwrap();
        pause.recv(&mut [0]).unwrap();
        assert!(matches!(end.endpoint.wait(send, DEADLINE).unwrap().outcome, Outcome::Done));
    }
}

fn receive_with_refusal_from(end: End, first_refused: usize) {
    for seed in 0..3 {
        if seed == first_refused {
            refuse_cross_memory_attach();
        }
        end.endpoint.probe(Selector::tag(0), DEADLINE).unwrap();
        let receive = end.endpoint.start_receive(Selector::tag(0), vec![0; 4 << 20]).unwrap();
        let refusals = || end.endpoint.statistics().get("rendezvous.reads_refused");
        let (start, mut early) = (Instant::now(), None);
        while early.is_none() && refusals() == 0 {
            assert!(start.elapsed() < DEADLINE, "it never tried to read");
            early = end.endpoint.test(receive).unwrap();
        }
        let pause = pause_address(end.endpoint.address_of(end.peer).unwrap());
        UnixDatagram::unbound().unwrap().send_to_addr(&[0], &pause).unwrap();
        let done = early.unwrap_or_else(|| end.endpoint.wait(receive, DEADLINE).unwrap());
        assert_holds(&done, &pattern(seed, 4 << 20));
    }
    let counted = end.endpoint.statistics();
    assert_eq!(counted.get("rendezvous.reads_refused"), 1);
    assert!(counted.get("rendezvous.bytes_streamed") >= (3 - first_refused as u64) * (4 << 20));
}

#[track_caller]
fn assert_one_notice(output: Option<Output>) {
    if let Some(output) = output {
        assert_eq!(output.stderr.matches("cross-memory attach is refused").count(), 1, "{output}");
    }
}

#[test]
fn long_messages_arrive_where_cross_memory_attach_was_never_allowed() {
    if role().is_some() {
        refuse_cross_memory_attach();
    }
    assert_one_notice(two_processes(&[], send_slowly, |end| receive_with_refusal_from(end, 0)));
}

#[test]
fn long_messages_arrive_after_cross_memory_attach_is_withdrawn() {
    assert_one_notice(two_processes(&[], send_slowly, |end| receive_with_refusal_from(end, 1)));
}

/// Halyard's files in `/dev/shm`, and the System V segments that `processes` have made. The rest
/// belongs to whatever else the machine runs.
fn named_memory(processes: &[Pid]) -> BTreeSet<String> {
    let files = fs::read_dir("/dev/shm").into_iter().flatten().flatten();
    let names = files.map(|file| file.file_name().to_string_lossy().into_owned());
    let table = fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
    let segments = table.lines().filter_map(|line| {
        let fields = Vec::from_iter(line.split_whitespace());
        let (id, maker) = (fields[1], Pid::from_raw(fields[4].parse().ok()?));
        processes.contains(&maker).then(|| format!("segment {id}"))
    });
    names.filter(|name| name.contains("halyard")).chain(segments).collect()
}

#[test]
fn killed_peers_fail_their_operations_and_leave_nothing_behind() {
    if let Some(address) = role() {
        let end = End::of_child(&address, &[]);
        let bytes = pattern(0, 1 << 20);
        loop {
            LENGTHS[..15].iter().for_each(|&length| end.send(&bytes[..length]));
        }
    }
    in_time(|| {
        let mut processes = vec![Pid::this()];
        let before = named_memory(&processes);
        let endpoint = builder(&[("SHM_RINGS", "1")]).open().unwrap();
        let (expected, mut bytes) = (pattern(0, 1 << 20), vec![0; 1 << 20]);
        for round in 0..24 {
            // One dies while it starts, or connects.
            let starting = again(builder(&[]).open().unwrap().address()).start();
            thread::sleep(Duration::from_micros(round * 500));
            processes.push(starting.pid());
            drop(starting);

            let (child, peer) = start_child(&endpoint);
            processes.push(child.pid());
            let maps = fs::read_to_string(format!("/proc/{}/maps", child.pid())).unwrap();
            let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
            assert!(
                !shared.is_empty() && shared.iter().all(|line| line.contains("/memfd:")),
                "{maps}"
            );
            let unmatched = endpoint.start_send_synchronous(peer, 5, vec![]).unwrap();
            let mut lengths = LENGTHS[..15].iter().cycle().zip(0..);
            let error = lengths.find_map(|(&length, n)| {
                if n == round * 7 {
                    kill(child.pid(), Signal::SIGKILL).unwrap();
                }
                let received = endpoint.receive(Selector::ANY.from(peer), &mut bytes, DEADLINE);
                received.map(|it| assert!(bytes[..it.length] == expected[..length])).err()
            });
            for error in [error.unwrap(), failure(endpoint.wait(unmatched, DEADLINE).unwrap())] {
                assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
                assert!(error.to_string().contains(&child.pid().to_string()), "{error}");
            }
            endpoint.remove_peer(peer).unwrap();
        }
        let after = named_memory(&processes);
        assert!(after.is_subset(&before), "{after:?}");
    });
}

#[test]
fn forked_child_neither_disturbs_its_parent_nor_hides_its_death() {
    if let Some(address) = role() {
        let end = End::of_child(&address, &[]);
        for stays in [false, true] {
            // SAFETY: the child only sleeps, or drops the endpoint with glibc's fork-safe allocator.
            if unsafe { nix::unistd::fork() }.unwrap().is_child() {
                if stays {
                    thread::sleep(2 * DEADLINE)
                } else {
                    drop(end)
                }
                // SAFETY: it ends the process.
                unsafe { libc::_exit(0) };
            } else if !stays {
                nix::sys::wait::wait().unwrap();
            }
        }
        end.send(b"alive");
        return thread::sleep(DEADLINE);
    }
    in_time(|| {
        let endpoint = builder(&[]).open().unwrap();
        let (child, peer) = start_child(&endpoint);
        let receive = || endpoint.receive(Selector::ANY.from(peer), &mut [0; 5], Deadline::NEVER);
        assert_eq!(receive().unwrap().length, 5);
        kill(child.pid(), Signal::SIGKILL).unwrap();
        assert_eq!(receive().unwrap_err().kind(), ErrorKind::PeerLost);
    });
}

#[test]
fn flood_of_ten_million_is_held_back_and_then_arrives_in_order() {
    hold_back_a_flood::<10_000_000>(&[]);
}

#[test]
fn flood_over_tcp_is_held_back_and_then_arrives_in_order() {
    hold_back_a_flood::<500_000>(TCP);
}

fn hold_back_a_flood<const COUNT: u64>(changes: Changes) {
    fn length(n: u64) -> usize {
        if n < 200_000 { 1000 } else { 8 }
    }
    let flood = |end: End| {
        let (bytes, (echo, echoes)) = ([0; 1000], mpsc::channel());
        end.endpoint.on_active(0, move |_, _| echo.send(()).unwrap());
        for n in 0..COUNT {
            // While the receiver has no core, sockets can take in all of the flood. No budget covers
            // what is under way, so an echo, which passes any hold, keeps that within bounds.
            if n % 10_000 == 0 {
                end.endpoint.send_active(end.peer, 0, &[]).unwrap();
                while echoes.try_recv().is_err() {
                    end.endpoint.progress();
                }
            }
            while !end.endpoint.inject(end.peer, n, &bytes[..length(n)]).unwrap() {
                end.endpoint.progress();
            }
        }
        end.endpoint.flush(DEADLINE).unwrap();
    };
    let absorb = |end: End| {
        end.endpoint.on_active(0, |this, call| this.send_active(call.source, 0, &[]).unwrap());
        let before = peak_kibibytes();
        let count = |name| end.endpoint.statistics().get(name);
        while count("flow.senders_held") == 0 {
            end.endpoint.wait_any(&mut Vec::new(), Duration::from_millis(10));
        }
        end.endpoint.wait_any(&mut Vec::new(), Duration::from_millis(300));
        assert!(count("matching.unexpected") < 300_000);
        for n in 0..COUNT {
            let message = end.endpoint.receive(Selector::ANY, &mut [0; 1000], DEADLINE).unwrap();
            assert_eq!((message.tag, message.length), (n.into(), length(n)));
        }
        let grown = peak_kibibytes() - before;
        assert!(grown <= 128 << 10, "it took {grown} KiB");
    };
    two_processes(changes, flood, absorb);
}

/// The bytes that the machine has available, or the container's limit if that is less.
fn spare_memory() -> usize {
    let limit = fs::read_to_string("/sys/fs/cgroup/memory.max").unwrap_or_default();
    (figure("/proc/meminfo", "MemAvailable:") << 10).min(limit.trim().parse().unwrap_or(usize::MAX))
}

#[test]
fn messages_go_past_2_and_4_gib() {
    const HUGE: [usize; 3] = [(1 << 31) - 1, (1 << 31) + 1, (1 << 32) + 1];
    /// Pages between marks are never written by the sender, and so cost it nothing.
    fn marks(length: usize) -> impl Iterator<Item = (usize, u8)> {
        let offsets = (0..length).step_by(1_000_003).chain(HUGE.map(|length| length - 1));
        offsets.filter(move |&at| at < length).map(|at| (at, (at % 255) as u8 + 1))
    }
    if spare_memory() < 5 << 30 {
        skip!("it needs 5 GiB of memory");
    }
    in_time(|| {
        let (mut outgoing, mut incoming) = (vec![0u8; HUGE[2]], vec![0u8; HUGE[2]]);
        let advise = |bytes: &mut [u8], advice| {
            let pages = bytes.as_mut_ptr().map_addr(|address| address.next_multiple_of(2 << 20));
            // SAFETY: the advice changes no byte.
            unsafe { libc::madvise(pages.cast(), bytes.len() - (4 << 20), advice) };
        };
        // Where huge pages are the default, the marks would otherwise take another 4 GiB.
        advise(&mut outgoing, libc::MADV_NOHUGEPAGE);
        // A million page faults would take longer than all the copying.
        advise(&mut incoming, libc::MADV_HUGEPAGE);
        marks(HUGE[2]).for_each(|(at, mark)| outgoing[at] = mark);
        let mut check = |receiver: &Endpoint, length| {
            assert_eq!(
                receiver.receive(Selector::ANY, &mut incoming, DEADLINE).unwrap().length,
                length
            );
            assert!(marks(length).all(|(at, mark)| incoming[at] == mark));
            marks(length).for_each(|(at, _)| incoming[at] = 0);
            let zeros = [0; 1 << 16];
            assert!(incoming.chunks(zeros.len()).all(|chunk| *chunk == zeros[..chunk.len()]));
        };
        // Streamed, then streamed and read at once, then by TCP, then to itself.
        for (changes, lengths) in
            [(VARIANTS[2], &HUGE[2..]), (VARIANTS[0], &HUGE[..]), (TCP, &HUGE[2..])]
        {
            let (Pair { sender, receiver, to, .. }, outgoing) = (Pair::new(changes), &outgoing);
            thread::scope(|scope| {
                scope.spawn(move || {
                    lengths.iter().for_each(|&it| sender.send(to, 0, &outgoing[..it]).unwrap())
                });
                lengths.iter().for_each(|&length| check(&receiver, length));
            });
        }
        let alone = builder(&[]).open().unwrap();
        alone.start_send(alone.add_peer(&alone.address()).unwrap(), 0, outgoing).unwrap();
        check(&alone, HUGE[2]);
    });
}

#[test]
fn blocked_wait_leaves_its_core_idle() {
    block_and_stay_idle(&[]);
}

#[test]
fn blocked_wait_over_tcp_leaves_its_core_idle() {
    block_and_stay_idle(TCP);
}

fn block_and_stay_idle(changes: Changes) {
    const BLOCKED: Duration = Duration::from_secs(5);
    let dawdle = |end: End| {
        thread::sleep(BLOCKED);
        end.send(&[]);
    };
    let block = |end: End| {
        let before = processor_time();
        end.receive(&mut []);
        let used = processor_time() - before;
        assert!(used < BLOCKED / 50, "it used {used:?}");
    };
    two_processes(changes, dawdle, block);
}

/// Each receive races its sleep against the send that ends it.
fn race_sleep_against_wake(end: End, first: bool, races: u32) {
    for round in 0..races / 2 {
        if first {
            end.send(&[]);
        }
        let receive = end.endpoint.start_receive(Selector::tag(0), vec![]).unwrap();
        (0..round % 200).for_each(|_| std::hint::spin_loop());
        while end.endpoint.test(receive).unwrap().is_none() {
            if end.endpoint.arm() {
                let mut watched = [nix::poll::PollFd::new(
                    std::os::fd::AsFd::as_fd(&end.endpoint),
                    nix::poll::PollFlags::POLLIN,
                )];
                assert_eq!(nix::poll::poll(&mut watched, 60_000u16), Ok(1), "a wake-up was lost");
            }
        }
        if !first {
            end.send(&[]);
        }
    }
}

#[test]
fn no_wake_up_is_lost() {
    two_processes(
        &[],
        |end| race_sleep_against_wake(end, true, 100_000),
        |end| race_sleep_against_wake(end, false, 100_000),
    );
}

#[test]
fn no_wake_up_is_lost_over_tcp() {
    two_processes(
        TCP,
        |end| race_sleep_against_wake(end, true, 20_000),
        |end| race_sleep_against_wake(end, false, 20_000),
    );
}

#[test]
fn no_wake_up_is_lost_where_membarrier_is_refused() {
    if role().is_some() {
        refuse(&[libc::SYS_membarrier]);
    }
    two_processes(
        &[],
        |end| race_sleep_against_wake(end, true, 20_000),
        |end| race_sleep_against_wake(end, false, 20_000),
    );
}
