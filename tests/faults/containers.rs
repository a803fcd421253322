//! What containers and batch systems take away. A job works without it, or names the limit.

use std::fs;
use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use halyard_tests::{DEADLINE, Report, Run, Scratch, Stats, again, halyard, role, skip, staged};
use nix::unistd::{Uid, geteuid, setuid};

use crate::talk::{pass, refusal};
use crate::{ALL_TO_ALL, BACKENDS, open};

/// Past the eager limit of each backend.
const LONG: usize = 200_000;
/// A user that owns nothing.
const STRANGER: u32 = 54321;

/// Runs the all-to-all, with each rank started by the shell words `wrapper`.
pub fn all_to_all(ranks: usize, length: usize, backend: &str, wrapper: &str) -> Report {
    let (mut command, stats) = (halyard(), Scratch::new());
    command.args([
        "run",
        "-n",
        &ranks.to_string(),
        "bash",
        "-c",
        &format!("{wrapper} \"$0\" {length}"),
    ]);
    command.arg(&*ALL_TO_ALL).env("HALYARD_BACKENDS", format!("self,{backend}"));
    command.env("HALYARD_TCP_INTERFACES", "lo").env("HALYARD_STATS", &*stats);
    Report { output: command.run_within(DEADLINE), stats: Stats::read(&stats) }
}

/// Panics unless every rank passed and sent to every other by `backend`.
#[track_caller]
pub fn assert_passed(report: &Report, ranks: usize, backend: &str) {
    let Report { output, stats } = report;
    assert!(output.status.success() && output.stdout == "passed\n".repeat(ranks), "{output}");
    assert_eq!(stats.messages_sent(backend), (ranks * (ranks - 1)) as u64);
}

macro_rules! require_namespaces {
    () => {
        let trial =
            Command::new("unshare").args("-r --pid --fork --net --mount true".split(' ')).run();
        if !trial.status.success() {
            skip!("cannot make namespaces here: {}", trial.stderr.trim());
        }
    };
}

macro_rules! require_root {
    () => {
        if !geteuid().is_root() {
            skip!("only root can act as another user");
        }
    };
}

#[test]
fn ranks_in_namespaces_of_their_own_use_shm_and_never_a_foreign_process_id() {
    require_namespaces!();
    let sockets = Scratch::new();
    // Each rank is process 1, so a process id that was taken on trust would lead to itself.
    let wrapper = format!(
        "HALYARD_SOCKET_DIR={} exec unshare -r --pid --fork --net --ipc",
        sockets.display()
    );
    let report = all_to_all(4, LONG, "shm", &wrapper);
    assert_passed(&report, 4, "shm");
    assert_eq!(
        report.stats.sum("/rendezvous/bytes_streamed") + report.stats.sum("/rendezvous/bytes_read"),
        16 * LONG as u64
    );
    assert!(report.stats.sum("/rendezvous/bytes_streamed") >= 12 * LONG as u64);
    assert_eq!(report.stats.sum("/one_sided/cross_memory/operations"), 0);
    assert_eq!(report.stats.sum("/one_sided/mapped/operations"), 4);
    assert!(report.output.stderr.contains("another PID namespace"), "{}", report.output);
    assert_eq!(sockets.read_dir().unwrap().count(), 0);

    let output = all_to_all(2, LONG, "shm", "exec unshare -r --net").output;
    output.failed_with("HALYARD_SOCKET_DIR");
}

#[test]
fn dev_shm_may_be_tiny_read_only_or_missing() {
    require_namespaces!();
    for (ranks, mount) in [(32, "-o size=1m /dev/shm"), (3, "-o ro /dev/shm"), (3, "/dev")] {
        let wrapper = format!(
            "exec unshare -r --mount sh -c 'mount -t tmpfs none {mount} && exec \"$0\" $1'"
        );
        let report = all_to_all(ranks, 20_000, "shm", &wrapper);
        assert_passed(&report, ranks, "shm");
        // Between user namespaces, that is refused.
        let is_expected = |line: &str| line.contains("cross-memory attach");
        assert!(report.output.stderr.lines().all(is_expected), "{}", report.output);
    }
}

#[test]
fn job_runs_silently_with_no_memory_to_lock() {
    for backend in BACKENDS {
        let report = all_to_all(3, LONG, backend, "ulimit -l 0; exec");
        assert_passed(&report, 3, backend);
        assert_eq!(report.output.complaints(), "");
    }
}

/// Raises a limit by these steps until the job passes. Each failure before that must name it.
fn assert_named_until_enough(option: &str, steps: impl Iterator<Item = usize> + Clone) {
    for backend in BACKENDS {
        let mut failures = 0;
        let passed = steps.clone().any(|limit| {
            let start = Instant::now();
            let report = all_to_all(4, LONG, backend, &format!("ulimit {option} {limit}; exec"));
            let Report { output, .. } = &report;
            assert!(start.elapsed() < Duration::from_secs(50), "a timeout told of it: {output}");
            if output.status.success() {
                assert_eq!(output.stdout, "passed\n".repeat(4), "{output}");
                return true;
            }
            assert!(output.stderr.contains(&format!("ulimit {option}")), "{output}");
            assert_eq!(output.status.code(), Some(1), "{output}");
            failures += 1;
            false
        });
        assert!(passed && failures > 0, "{backend} failed {failures} times");
    }
}

#[test]
fn too_few_descriptors_are_named_wherever_they_run_out() {
    assert_named_until_enough("-n", 6..64);
}

#[test]
fn limit_on_file_size_is_named_and_raises_no_signal() {
    assert_named_until_enough("-f", (0..12).map(|power| 4 << power));
}

#[test]
fn ordinary_user_runs_a_job_and_a_limit_on_its_threads_is_named() {
    require_root!();
    // The sources may lie where that user cannot read.
    let home = Scratch::new();
    fs::set_permissions(&*home, fs::Permissions::from_mode(0o777)).unwrap();
    for file in [&staged("bin/halyard"), &staged("lib/libhalyard.so.0"), &*ALL_TO_ALL] {
        let copy = home.join(file.file_name().unwrap());
        fs::copy(file, &copy).unwrap();
        fs::set_permissions(copy, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let run = |script: &str| {
        let mut command = Command::new("bash");
        command.args(["-c", script]).uid(STRANGER).gid(STRANGER).current_dir(&*home);
        command.env("LD_LIBRARY_PATH", &*home).env("HALYARD_STATS", &*home);
        command.env("HALYARD_BACKENDS", "self,shm").run()
    };
    let output = run(&format!("ulimit -l 64; ./halyard run -n 4 ./all_to_all {LONG}"));
    assert_passed(&Report { output, stats: Stats::read(&home) }, 4, "shm");
    run("ulimit -u 1; exec ./all_to_all 1").failed_with("ulimit -u");
}

#[test]
fn another_user_cannot_attach_or_inspect_even_with_the_address() {
    if let Some(address) = role() {
        let address: halyard::Address = address.parse().unwrap();
        setuid(Uid::from_raw(STRANGER)).unwrap();
        let why = refusal(&open("shm", &[]), &address);
        assert!(why.contains("it belongs to user 0"), "{why}");
        // The owner's end refuses too, and does not count on the caller's manners.
        let name = format!("halyard-{:016x}", address.short());
        let place = SocketAddr::from_abstract_name(name).unwrap();
        let mut stream = UnixStream::connect_addr(&place).unwrap();
        _ = stream.write_all(halyard::INQUIRY);
        return assert_eq!(stream.read(&mut [0]).unwrap_or(0), 0);
    }
    require_root!();
    let owner = open("shm", &[]);
    assert!(again(owner.address()).run().succeeded().stdout.contains("1 passed"));
    assert_eq!(pass(&owner, &open("shm", &[]), LONG).number(), 1, "the stranger got a number");
}
