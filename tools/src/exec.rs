//! `halyard exec`: runs an unmodified launcher so that its MPI uses Halyard, and checks that it did.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::{Context, Result};
use halyard_config::{Settings, warn};
use nix::libc::SI_KERNEL;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpid, getsid};

use crate::adapter;
use crate::mpi::{Family, Mpi, is_launcher};
use crate::output::remark;
use crate::route::{Choice, Route, Via};
use crate::traffic::{Ledger, Sent};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    choice: Choice,
    /// When the job ends, say what carried its messages
    #[arg(long)]
    report: bool,
    /// The launcher and its arguments, as in: mpirun -n 4 ./app
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(Arguments { choice, report, mut command }: Arguments) -> Result<ExitCode> {
    // A bad setting fails here once, instead of on every rank.
    let is_psm2 = choice.via == Some(Via::Psm2);
    let settings = if is_psm2 { Settings::load_for_psm2() } else { Settings::load() }?;
    // The launcher may stand behind a wrapper such as `time`.
    let launcher = command.iter().position(|word| is_launcher(Path::new(word)));
    let mut route = choice.route(launcher.map(|at| Path::new(&command[at])))?;
    if is_psm2 {
        show_adapter(&mut route)?;
    }
    let ledger = Ledger::open(settings.stats)?;
    route.variables.push(("HALYARD_STATS", ledger.setting()?));
    if let (Some(Mpi { family: Family::OpenMpi { .. }, .. }), Some(at)) = (&route.mpi, launcher) {
        let rest = command.split_off(at + 1);
        command.extend(with_exports(&route, rest));
    }

    let status = supervise(Command::new(&command[0]).args(&command[1..]).envs(route.variables))
        .with_context(|| format!("cannot run {}", command[0].display()))?;

    let (totals, through) = (ledger.totals(), route.through);
    let mpi = route.mpi.map_or_else(|| command[0].display().to_string(), |mpi| mpi.name);
    if totals.is_empty() && status.success() {
        warn!(
            "no message went through Halyard, as far as {} shows. The job sent none, ran on \
             machines that do not share that directory, or has options that make {mpi} pass over \
             Halyard's {through}",
            ledger.directory.display()
        );
    } else if report && !totals.is_empty() {
        remark(format_args!("{mpi} ran over Halyard's {through}."));
        for (backend, Sent { messages, bytes }) in totals {
            remark(format_args!("  {backend} carried {messages} messages, {bytes} bytes"));
        }
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(ExitCode::from(code.unwrap_or(1) as u8))
}

/// Gives the job a placeholder adapter: here, and through Open MPI's daemons on other machines.
fn show_adapter(route: &mut Route) -> Result<()> {
    match adapter::pretend() {
        // A program that calls PSM2 itself does not look.
        Err(cause) if route.mpi.is_none() => warn!("{cause:#}"),
        outcome => outcome?,
    }
    let agent = "OMPI_MCA_orte_launch_agent";
    let daemon = env::var(agent).unwrap_or("orted".into());
    let program = escape(&env::current_exe()?.to_string_lossy());
    route.variables.push((agent, format!("{program} with-adapter -- {daemon}")));
    Ok(())
}

/// `path` for another machine's shell. Quotes would not do, as Open MPI squeezes runs of spaces.
fn escape(path: &str) -> String {
    let backslash = |c| " \t\\'\"`$&|;<>()[]{}*?".contains(c).then_some('\\');
    path.chars().flat_map(|c| backslash(c).into_iter().chain([c])).collect()
}

/// Open MPI's `arguments` with `-x NAME` for each variable that remote ranks need, in each of the
/// parts that `:` separates. By itself it passes on only the `OMPI_*` ones.
fn with_exports(route: &Route, arguments: Vec<OsString>) -> Vec<OsString> {
    // Open MPI refuses `-x` beside this list, so a user who has one keeps it complete.
    let listed = "mca_base_env_list";
    if env::var_os(format!("OMPI_MCA_{listed}")).is_some() || arguments.contains(&listed.into()) {
        return arguments;
    }
    let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let is_setting = |name: &String| name.starts_with("HALYARD_") || name.starts_with("PSM2_");
    let mut names: Vec<_> = inherited.filter(is_setting).collect();
    names.extend(route.variables.iter().map(|(name, _)| name.to_string()));
    names.retain(|name| !name.starts_with("OMPI_"));
    names.sort();
    names.dedup();
    let exports: Vec<OsString> = names.iter().flat_map(|name| ["-x".into(), name.into()]).collect();
    let parts = arguments.split(|word| word == ":").map(|part| [&exports, part].concat());
    parts.collect::<Vec<_>>().join(&OsString::from(":"))
}

/// Runs `command` to its end, and passes on the signals that were meant for it.
fn supervise(command: &mut Command) -> Result<ExitStatus> {
    use Signal::{SIGCHLD, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    // They stay blocked, so that a last line which nobody reads does not replace the job's status.
    let watched =
        SigSet::from_iter([SIGCHLD, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]);
    watched.thread_block()?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC)?;
    // SAFETY: both calls are plain system calls, which are safe between fork and exec.
    unsafe { command.pre_exec(move || Ok(watched.thread_unblock().and(set_pdeathsig(SIGTERM))?)) };
    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let Some(arrived) = signals.read_signal()? else { continue };
        let signal = Signal::try_from(arrived.ssi_signo as i32)?;
        // The terminal signals the launcher too, and a second interrupt makes it skip its cleanup.
        // But of a hang-up it tells only the session's leader.
        let is_only_ours = signal == SIGHUP && getsid(None) == Ok(getpid());
        if signal != SIGCHLD && (arrived.ssi_code != SI_KERNEL || is_only_ours) {
            kill(Pid::from_raw(child.id() as i32), signal)?;
        }
    }
}
