//! Gets reports: from the Unix sockets on which a process's endpoints listen, or from files.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use serde_json::Value;

/// How long a process may take to answer. Its service thread needs a second at most, if it runs.
const PATIENCE: Duration = Duration::from_secs(10);

/// The process that `target` names, unless it is a path.
pub fn process(target: &Path) -> Option<u32> {
    target.to_str()?.parse().ok()
}

pub fn all(targets: &[PathBuf]) -> Result<Vec<Value>> {
    let (mut reports, mut asked) = (Vec::new(), Vec::new());
    // All are asked before any is heard, so that their answers are of one moment.
    for target in targets {
        match process(target) {
            Some(process) => asked.extend(ask(process)?.into_iter().map(|it| (process, it))),
            None => reports.extend(read(target)?),
        }
    }
    for (process, mut stream) in asked {
        let mut bytes = Vec::new();
        let report = stream.read_to_end(&mut bytes).ok().and_then(|_| parse(&bytes));
        reports.push(report.with_context(|| {
            format!("process {process} gave no answer; it may be stopped, or have just closed")
        })?);
    }
    Ok(reports)
}

fn parse(bytes: &[u8]) -> Option<Value> {
    serde_json::from_slice(bytes).ok().filter(|it: &Value| it["pending"].is_array())
}

fn read(directory: &Path) -> Result<Vec<Value>> {
    let shown = directory.display();
    let entries = fs::read_dir(directory).with_context(|| format!("cannot read {shown}"))?;
    let paths = entries.flatten().map(|entry| entry.path());
    let files = paths.filter(|path| path.extension().is_some_and(|end| end == "json"));
    // A file goes when its stall ends, and the directory may hold counters too.
    let reports: Vec<_> = files.filter_map(|path| parse(&fs::read(path).ok()?)).collect();
    ensure!(
        !reports.is_empty(),
        "{shown} holds no stall report; run the job with HALYARD_STALL_REPORT=60s, and give the \
         directory that HALYARD_STALL_DIR names"
    );
    Ok(reports)
}

/// Puts the question to each endpoint of `process`.
fn ask(process: u32) -> Result<Vec<UnixStream>> {
    let endpoints = listeners(process).map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound if Path::new(&process.to_string()).is_dir() => {
            anyhow!("there is no process {process}; for the directory, give ./{process}")
        }
        io::ErrorKind::NotFound => anyhow!("there is no process {process} on this machine"),
        _ => anyhow!("cannot look into process {process}: {cause}; run this as its user"),
    })?;
    ensure!(
        !endpoints.is_empty(),
        "process {process} has no Halyard endpoint open; give the id of a rank, not of its launcher"
    );
    let ask_one = |addresses: &Vec<SocketAddr>| {
        let Some(mut stream) = addresses.iter().find_map(|it| UnixStream::connect_addr(it).ok())
        else {
            bail!(
                "process {process} is in another network namespace; try: \
                 nsenter --target {process} --net halyard inspect {process}"
            );
        };
        let owner = getsockopt(&stream, PeerCredentials)?.uid();
        ensure!(
            owner == nix::unistd::geteuid().as_raw(),
            "process {process} answers only its own user, {owner}; run this as that user"
        );
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(halyard::INQUIRY)?;
        Ok(stream)
    };
    endpoints.values().map(ask_one).collect()
}

/// The addresses on which `process` listens, by endpoint.
fn listeners(process: u32) -> io::Result<BTreeMap<String, Vec<SocketAddr>>> {
    const LISTENING: &str = "00010000";
    let links = fs::read_dir(format!("/proc/{process}/fd"))?.flatten();
    let held: HashSet<_> = links.filter_map(|link| fs::read_link(link.path()).ok()).collect();
    let table = fs::read(format!("/proc/{process}/net/unix"))?;
    let mut endpoints = BTreeMap::<_, Vec<_>>::new();
    for line in String::from_utf8_lossy(&table).lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [_, _, _, LISTENING, _, _, inode, ref place @ ..] = fields[..] else { continue };
        let place = place.join(" ");
        let name = place.rsplit(['@', '/']).next().unwrap_or_default();
        let is_ours = name.strip_prefix("halyard-").is_some_and(|id| id.len() == 16);
        if is_ours && held.contains(Path::new(&format!("socket:[{inode}]"))) {
            let address = match place.strip_prefix('@') {
                Some(name) => SocketAddr::from_abstract_name(name),
                None => SocketAddr::from_pathname(format!("/proc/{process}/root/{place}")),
            };
            endpoints.entry(name.to_owned()).or_default().extend(address);
        }
    }
    Ok(endpoints)
}
