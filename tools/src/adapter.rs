//! A placeholder Omni-Path adapter, without which Open MPI and libfabric will not try PSM2.
//!
//! They look for its files and open none. The files exist only in a private mount namespace, where
//! every real device stays in its place.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result};
use nix::NixPath;
use nix::errno::Errno;
use nix::libc::{self, MS_BIND, MS_MOVE, MS_NOSUID, MS_REC, MS_SLAVE, c_ulong};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid, mkdtemp};

const DEVICE: &str = "/dev/hfi1_0";
const CLASS: &str = "/sys/class/infiniband";
const STATE: &str = "hfi1_0/ports/1/state";

#[derive(clap::Args)]
pub struct Arguments {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(Arguments { command }: Arguments) -> Result<ExitCode> {
    pretend()?;
    let cause = Command::new(&command[0]).args(&command[1..]).exec();
    Err(cause).with_context(|| format!("cannot run {}", command[0].display()))
}

/// Shows an active adapter to this process, which has one thread, and to its descendants.
pub fn pretend() -> Result<()> {
    let state = Path::new(CLASS).join(STATE);
    let active = fs::read_to_string(&state).is_ok_and(|state| state.contains("ACTIVE"));
    if active && Path::new(DEVICE).exists() {
        return Ok(());
    }
    enter_namespace().context(
        "Open MPI and libfabric use PSM2 only if they see an Omni-Path adapter, and the private \
         mount namespace for a placeholder was refused. Run as root, allow user namespaces, or \
         give an MPI --via pml or --via ofi",
    )?;
    let place = || -> Result<()> {
        cover(Path::new("/dev"))?;
        fs::write(DEVICE, "")?;
        let class = Path::new(CLASS);
        cover(if class.exists() { class } else { Path::new("/sys/class") })?;
        fs::create_dir_all(state.parent().unwrap_or(class))?;
        Ok(fs::write(&state, "4: ACTIVE\n")?)
    };
    place().context("cannot place the placeholder Omni-Path adapter in its mount namespace")
}

fn enter_namespace() -> Result<()> {
    if unshare(CloneFlags::CLONE_NEWNS).is_err() {
        let (user, group) = (geteuid(), getegid());
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    // Our mounts stay in, and the machine's, such as an automounter's, still come through.
    mount(Path::new("none"), Path::new("/"), MS_REC | MS_SLAVE)
}

/// Lays a writable directory over `directory`, with all its entries but an adapter that is down.
fn cover(directory: &Path) -> Result<()> {
    let draft = mkdtemp(&env::temp_dir().join("halyard-XXXXXX"))?;
    mount(Path::new("tmpfs"), &draft, MS_NOSUID)?;
    for entry in fs::read_dir(directory)? {
        let name = entry?.file_name();
        let source = directory.join(&name);
        if name != "hfi1_0" {
            keep(&source, &draft.join(name))
                .with_context(|| format!("cannot keep {}", source.display()))?;
        }
    }
    mount(&draft, directory, MS_MOVE)?;
    Ok(fs::remove_dir(draft)?)
}

/// Makes `target` lead to what `source` does.
fn keep(source: &Path, target: &Path) -> Result<()> {
    if source.is_symlink() {
        return Ok(symlink(fs::read_link(source)?, target)?);
    }
    if source == Path::new("/dev/ptmx") {
        // The kernel looks for `pts` beside it, and finds none beside a bound file.
        keep(Path::new("/dev"), &target.with_file_name(".machine"))?;
        return Ok(symlink(".machine/ptmx", target)?);
    }
    if source.is_dir() { fs::create_dir(target) } else { fs::write(target, "") }?;
    mount(source, target, MS_BIND | MS_REC)
}

/// Mounts a tmpfs, unless `flags` ask for a binding, a move or a change of propagation.
fn mount(source: &Path, target: &Path, flags: c_ulong) -> Result<()> {
    let (kind, options) = (c"tmpfs".as_ptr(), c"mode=755".as_ptr().cast());
    let status = source.with_nix_path(|source| {
        // SAFETY: each pointer is to a string that outlives the call.
        target.with_nix_path(|it| unsafe {
            libc::mount(source.as_ptr(), it.as_ptr(), kind, flags, options)
        })
    })??;
    Ok(Errno::result(status).map(drop)?)
}
