//! `halyard exec` and `halyard env`, in an install tree and with launchers that the tests make up.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use halyard_tests::{DEADLINE, Run, Scratch, skip};
use nix::libc;
use nix::sys::signal::{SigHandler, Signal, kill, signal};

use crate::{HALYARD, with_unread_stderr};

const OPEN_MPI: &str = "mpirun (Open MPI) 5.0.11";
const MPICH: &str = "HYDRA build details: Version: 5.0.2";
const INTEL: &str = "Intel(R) MPI Library for Linux* OS, Version 2021.18.1 Build 20260626";

/// A prefix that needs quoting.
const PREFIX: &str = "my $tools [\"1\"]";

/// An installed Halyard with only the provider, beside an `mpiexec` that gives its version as
/// `banner` and otherwise runs `script`.
struct Site(Scratch);

impl Site {
    fn new(banner: &str, script: &str) -> Self {
        let site = Scratch::new();
        let text =
            format!("#!/bin/sh\n[ \"$1\" != --version ] || exec echo '{banner}'\n{script}\n");
        fs::write(site.join("draft"), text).unwrap();
        fs::set_permissions(site.join("draft"), Permissions::from_mode(0o755)).unwrap();
        // Copied by another process: a file that this one has open for writing while another test
        // forks could not be run.
        let lay = "mkdir -p bin \"$1/bin\" \"$1/lib/halyard/libfabric\" && cp draft bin/mpiexec \
            && cp \"$2\" \"$1/bin\" && touch \"$1/lib/halyard/libfabric/libhalyard-fi.so\"";
        let mut shell = Command::new("sh");
        shell.args(["-c", lay, "sh", PREFIX, HALYARD]).current_dir(&*site).run().succeeded();
        Self(site)
    }

    fn halyard(&self, arguments: &str) -> Command {
        let mut command = Command::new(self.0.join(PREFIX).join("bin/halyard"));
        command.args(arguments.split(' ')).current_dir(&*self.0);
        command.env("PATH", format!("{}/bin:/usr/bin:/bin", self.0.display()));
        command
    }
}

/// Has `command` start with `action`, which is no handler, for the signal `kind`.
fn inheriting(command: &mut Command, kind: Signal, action: SigHandler) -> &mut Command {
    // SAFETY: one system call, which installs no code.
    unsafe { command.pre_exec(move || Ok(signal(kind, action).map(drop)?)) }
}

#[test]
fn each_family_gets_what_keeps_it_from_bypassing_halyard() {
    let families = [
        (OPEN_MPI, "OMPI_MCA_mtl=ofi"),
        ("mpiexec (OpenRTE) 4.1.4", "OMPI_MCA_pml=cm"),
        (MPICH, "MPIR_CVAR_NOLOCAL=1"),
        (INTEL, "I_MPI_FABRICS=ofi"),
    ];
    for (banner, variable) in families {
        // `nice` stands for any wrapper before the launcher.
        let output = Site::new(banner, "env").halyard("exec -- nice mpiexec app").run().succeeded();
        for wanted in [variable, "FI_PROVIDER=halyard"] {
            assert!(output.stdout.lines().any(|line| line == wanted), "{output}");
        }
    }
}

#[test]
fn open_mpi_is_told_to_export_settings_in_each_part_of_a_job() {
    let site = Site::new(OPEN_MPI, "echo \"$@\"");
    let output = site.halyard("exec mpiexec one : two").env("HALYARD_SHM_RINGS", "2").run();
    let parts: Vec<_> = output.stdout.trim().split(" : ").collect();
    for (part, program) in parts.iter().zip(["one", "two"]) {
        let exported = ["-x FI_PROVIDER ", "-x HALYARD_SHM_RINGS "].map(|x| part.contains(x));
        assert!(parts.len() == 2 && exported == [true; 2] && part.ends_with(program), "{output}");
    }
}

#[test]
fn warning_counts_only_this_job_s_messages() {
    let counters = r#"{"backends": {"shm": {"messages_sent": 5, "bytes_sent": 40}}}"#;
    let script = format!("[ \"$1\" = idle ] || echo '{counters}' > \"$HALYARD_STATS/$$.json\"");
    let site = Site::new(MPICH, &script);
    let run =
        |arguments| site.halyard(arguments).env("HALYARD_STATS", ".").run().succeeded().stderr;
    assert_eq!(run("exec mpiexec busy"), "");
    assert!(run("exec --report mpiexec busy").contains("shm carried 5 messages, 40 bytes"));
    assert!(run("exec mpiexec idle").contains("no message went through Halyard"));
}

#[test]
fn rank_that_lacks_the_temporary_directory_does_not_make_it() {
    // Another machine is one where the directory is not.
    let script = format!(
        "set -e; rmdir \"${{HALYARD_STATS%/.}}\"; '{HALYARD}' bench --milliseconds 1 \
         --tests latency --sizes 1; [ ! -e \"$HALYARD_STATS\" ]"
    );
    let stderr = Site::new(MPICH, &script).halyard("exec mpiexec app").run().succeeded().stderr;
    assert!(!stderr.contains("cannot write"), "{stderr}");
}

#[test]
fn launcher_gets_our_signals_and_we_get_its_status() {
    let site = Site::new(MPICH, "trap 'exit 42' TERM; echo ready; while :; do sleep 0.05; done");
    let mut running = site.halyard("exec mpiexec app").start();
    running.wait_for_line("ready");
    kill(running.pid(), Signal::SIGTERM).unwrap();
    assert_eq!(running.finish_within(DEADLINE).status.code(), Some(42));
}

#[test]
fn status_comes_back_under_a_parent_that_ignores_its_children() {
    let site = Site::new(MPICH, "exit 42");
    let mut exec = site.halyard("exec mpiexec app");
    let output = inheriting(&mut exec, Signal::SIGCHLD, SigHandler::SigIgn).run();
    assert_eq!(output.status.code(), Some(42), "{output}");
}

/// As under `ssh -t`, where the kernel tells only the session's leader.
#[test]
fn launcher_hears_that_the_terminal_has_hung_up() {
    let mut options = File::options();
    let Ok(terminal) = options.read(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx") else {
        skip!("this machine has no pseudo-terminals");
    };
    let (descriptor, mut number) = (terminal.as_raw_fd(), 0u32);
    // SAFETY: the descriptor is open, and the request writes one word.
    let status = unsafe {
        libc::unlockpt(descriptor) | libc::ioctl(descriptor, libc::TIOCGPTN, &mut number)
    };
    assert_eq!(status, 0);
    let site = Site::new(MPICH, "trap 'exit 42' HUP; echo ready; while :; do sleep 0.05; done");
    let script = format!("setsid --ctty --wait \"$0\" exec bin/mpiexec app <>/dev/pts/{number}");
    let mut shell = Command::new("sh");
    shell.args(["-c", &script]).arg(site.halyard("").get_program()).current_dir(&*site.0);
    let mut running = inheriting(&mut shell, Signal::SIGHUP, SigHandler::SigDfl).start();
    running.wait_for_line("ready");
    drop(terminal);
    assert_eq!(running.finish_within(DEADLINE).status.code(), Some(42));
}

#[test]
fn report_that_nobody_reads_leaves_the_status_alone() {
    let counters = r#"{"backends": {"shm": {"messages_sent": 5}}}"#;
    let site = Site::new(MPICH, &format!("echo '{counters}' > \"$HALYARD_STATS/$$.json\""));
    with_unread_stderr(&mut site.halyard("exec --report mpiexec app")).run().succeeded();
}

#[test]
fn folder_with_the_launcher_s_name_is_not_taken_for_a_prefix() {
    let site = Site::new(MPICH, "echo ran");
    fs::create_dir(site.0.join("mpiexec")).unwrap();
    assert_eq!(site.halyard("exec mpiexec app").run().succeeded().stdout, "ran\n");
}

#[test]
fn path_that_a_variable_cannot_carry_is_refused() {
    let (site, latin) = (Site::new(MPICH, ""), OsStr::from_bytes(b"caf\xe9"));
    site.halyard("env").env("FI_PROVIDER_PATH", latin).run().failed_with("FI_PROVIDER_PATH: ");
    fs::create_dir(site.0.join(latin)).unwrap();
    let mut exec = site.halyard("exec mpiexec app");
    exec.env("TMPDIR", site.0.join(latin)).run().failed_with("is not UTF-8 text");
    // This fails if anything was left there.
    fs::remove_dir(site.0.join(latin)).unwrap();
    let mut prefix = site.0.join(PREFIX);
    for moved in [site.0.join(latin), site.0.join("12:30")] {
        fs::rename(&prefix, &moved).unwrap();
        let mut env = Command::new(moved.join("bin/halyard"));
        env.args(["env", "--mpi"]).arg(&*site.0).run().failed_with("move Halyard");
        prefix = moved;
    }
}

#[test]
fn module_file_adds_to_its_user_s_search_path_and_holds_none_of_its_author_s() {
    let site = Site::new(INTEL, "");
    for (format, line) in
        [("lua", "prepend_path(\"FI_PROVIDER_PATH\", "), ("tcl", "prepend-path FI_PROVIDER_PATH ")]
    {
        let mut env = site.halyard(&format!("env --format {format}"));
        let output = env.env("FI_PROVIDER_PATH", "/author/own").run().succeeded();
        assert!(output.stdout.contains(line) && !output.stdout.contains("/author/"), "{output}");
    }
}

#[test]
fn what_cannot_work_is_refused_with_the_cause() {
    let refused = |banner, arguments, cause| {
        Site::new(banner, "").halyard(arguments).run().failed_with(cause);
    };
    refused("SuperMPI 1.0", "exec mpiexec app", "it said \"SuperMPI 1.0\"");
    refused(MPICH, "exec --via pml mpiexec app", "MPICH 5.0.2 takes no pml component");
    refused(OPEN_MPI, "env --via pml", "no pml component for this build of Open MPI 5.0.11");
    refused(INTEL, "env --mpi /no/such/mpi", "no mpiexec or mpirun at /no/such/mpi");
    refused(INTEL, "exec no-such-launcher", "cannot run no-such-launcher");
}

#[test]
fn env_quotes_its_paths_for_each_language() {
    let site = Site::new(INTEL, "");
    let print = |format| site.halyard(&format!("env --mpi . --format {format}")).run().succeeded();
    let script = print("sh").stdout + "printenv FI_PROVIDER_PATH";
    let path = Command::new("sh").args(["-c", &script]).run().succeeded().stdout;
    assert!(path.ends_with(&format!("/{PREFIX}/lib/halyard/libfabric\n")), "{path}");
    assert!(print("lua").stdout.contains(r#"/my $tools [\"1\"]/lib/halyard/libfabric")"#));
    assert!(print("tcl").stdout.contains(r#"/my \$tools \[\"1\"\]/lib/halyard/libfabric""#));
}
