//! `halyard info`: which backends work here, and how each sends a message of each size.
//!
//! It learns both by sending messages and reading the counters, so it cannot drift from the engine.

use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use halyard::{Endpoint, Outcome, Peer, Selector, Settings};
use halyard_report::bytes;
use halyard_select::Backends;
use serde_json::{Value, json};

use crate::gpus;
use crate::kernels::Kernels;
use crate::output::say;

/// No protocol changes above this size.
const LONGEST: usize = 16 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Protocol {
    Eager,
    Read,
    Stream,
}

impl Protocol {
    fn name_and_meaning(self) -> (&'static str, &'static str) {
        match self {
            Self::Eager => ("eager", "sent at once"),
            Self::Read => ("read", "once matched, the receiver copies it from the sender's memory"),
            Self::Stream => ("stream", "once matched, it is sent in pieces while both ends copy"),
        }
    }
}

/// Each protocol with the shortest message that takes it, from 0 upwards.
type Ladder = Vec<(usize, Protocol)>;

/// Two endpoints of this process, connected by one backend.
struct Probe {
    sender: Endpoint,
    /// `None` where the sender sends to itself.
    receiver: Option<Endpoint>,
    peer: Peer,
    patience: Duration,
}

impl Probe {
    fn open(backend: &str, settings: &Settings) -> Result<Self> {
        let is_asked_for = backend != "mlx5" || settings.backends.names(backend);
        ensure!(is_asked_for, "it carries host traffic only if HALYARD_BACKENDS names it");
        let builder = Endpoint::builder().set("BACKENDS", backend);
        let sender = builder.open()?;
        let receiver = (backend != "self").then(|| builder.open()).transpose()?;
        let peer = sender.add_peer(&receiver.as_ref().unwrap_or(&sender).address())?;
        Ok(Self { sender, receiver, peer, patience: settings.connect_timeout })
    }

    fn hosts(&self) -> Vec<IpAddr> {
        self.sender.address().listeners().map(|listener| listener.ip()).collect()
    }

    /// Sends `length` bytes, and says how they went.
    fn protocol(&self, length: usize) -> Result<Protocol> {
        let (sender, receiver) = (&self.sender, self.receiver.as_ref().unwrap_or(&self.sender));
        let (before, start) = (receiver.statistics(), Instant::now());
        let receive = receiver.start_receive(Selector::ANY, vec![0; length])?;
        let send = sender.start_send(self.peer, 0, vec![1; length])?;
        let mut pending = vec![(sender, send), (receiver, receive)];
        while let Some((endpoint, request)) = pending.pop() {
            ensure!(
                start.elapsed() < self.patience,
                "a message of {} did not come within HALYARD_CONNECT_TIMEOUT",
                bytes(length)
            );
            let Some(completed) = endpoint.test(request)? else {
                // A finished side may still have frames to push out.
                sender.progress();
                receiver.progress();
                pending.insert(0, (endpoint, request));
                continue;
            };
            if let Outcome::Failed(error) = completed.outcome {
                bail!(error);
            }
            ensure!(completed.bytes() == vec![1; length], "a message arrived with the wrong bytes");
        }
        let after = receiver.statistics();
        let rose = |counter| after.get(counter) > before.get(counter);
        Ok(match (rose("rendezvous.messages"), rose("rendezvous.bytes_streamed")) {
            (false, _) => Protocol::Eager,
            (true, false) => Protocol::Read,
            (true, true) => Protocol::Stream,
        })
    }

    /// Doubles the length until the protocol changes, then bisects for the place.
    fn ladder(&self) -> Result<Ladder> {
        let (mut low, mut current) = (0, self.protocol(0)?);
        let mut ladder = vec![(low, current)];
        while low < LONGEST {
            let mut high = (2 * low).max(1);
            if self.protocol(high)? != current {
                while high - low > 1 {
                    let middle = low.midpoint(high);
                    *if self.protocol(middle)? == current { &mut low } else { &mut high } = middle;
                }
                current = self.protocol(high)?;
                ladder.push((high, current));
            }
            low = high;
        }
        Ok(ladder)
    }
}

/// Sends messages of every protocol over one backend.
pub fn try_backend(name: &str, settings: &Settings) -> Result<()> {
    Probe::open(name, settings)?.ladder().map(drop)
}

/// What is known of one backend.
struct Finding {
    name: String,
    /// Whether `HALYARD_BACKENDS` lets jobs use it.
    allowed: bool,
    /// Its file, if it is a plugin.
    plugin: Option<PathBuf>,
    /// Where peers on other machines would make first contact, best first.
    hosts: Vec<IpAddr>,
    ladder: Result<Ladder>,
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let settings = Settings::load()?;
    let mut names = Backends::names(&settings);
    let allowed = settings.backends.resolve(&Vec::from_iter(names.iter().map(String::as_str)))?;
    names.sort_by_key(|name| allowed.iter().position(|own| own == name).unwrap_or(usize::MAX));
    let examine = |name: String| {
        let allowed = allowed.contains(&name);
        // A backend that is ruled out stays shut: opening `tcp` would listen on a port.
        let probe = match allowed {
            true => Probe::open(&name, &settings),
            false => Err(anyhow::anyhow!("HALYARD_BACKENDS leaves it out")),
        };
        let hosts = probe.as_ref().map(Probe::hosts).unwrap_or_default();
        let plugin = Backends::plugin_file(&name, &settings);
        Finding { name, allowed, plugin, hosts, ladder: probe.and_then(|probe| probe.ladder()) }
    };
    let kernels = names.iter().any(|name| name == "mlx5").then(|| Kernels::examine(&settings));
    let findings = Vec::from_iter(names.into_iter().map(examine));
    let is_rdma = |it: &&Finding| it.ladder.is_ok() && !["self", "shm", "tcp"].contains(&&*it.name);
    let gpus = gpus::survey(&settings, findings.iter().find(is_rdma).map(|it| it.name.as_str()));
    if arguments.json {
        let backends = Value::from_iter(findings.iter().map(Finding::to_json));
        let mut all = json!({ "version": env!("CARGO_PKG_VERSION"), "backends": backends });
        all["cuda"] = gpus::to_json(&gpus);
        kernels.inspect(|kernels| all["mlx5_from_kernels"] = kernels.to_json());
        say!("{all:#}");
    } else {
        say!("Halyard {}. Its backends, in order of preference:", env!("CARGO_PKG_VERSION"));
        findings.iter().for_each(Finding::print);
        kernels.inspect(Kernels::print);
        gpus::print(&gpus);
    }
    Ok(ExitCode::SUCCESS)
}

impl Finding {
    fn to_json(&self) -> Value {
        let mut about =
            json!({ "name": self.name, "allowed": self.allowed, "usable": self.ladder.is_ok() });
        let step = |&(from, protocol): &(usize, Protocol)| {
            let (name, _) = protocol.name_and_meaning();
            json!({ "from_bytes": from, "protocol": name })
        };
        match &self.ladder {
            Ok(ladder) => about["protocols"] = ladder.iter().map(step).collect(),
            Err(reason) => about["reason"] = reason.to_string().into(),
        }
        if let Some(file) = &self.plugin {
            about["plugin"] = file.to_string_lossy().into();
        }
        if !self.hosts.is_empty() {
            about["listens_at"] = self.hosts.iter().map(IpAddr::to_string).collect();
        }
        about
    }

    fn print(&self) {
        say!("\n{}: {}", self.name, if self.ladder.is_ok() { "usable" } else { "not usable" });
        if let Some(file) = &self.plugin {
            say!("  {:16}{}", "plugin", file.display());
        }
        let ladder = match &self.ladder {
            Ok(ladder) => ladder,
            Err(reason) => return say!("  {reason}"),
        };
        if !self.hosts.is_empty() {
            let hosts = Vec::from_iter(self.hosts.iter().map(IpAddr::to_string));
            say!("  {:16}{}", "listens at", hosts.join(", "));
        }
        for (index, &(from, protocol)) in ladder.iter().enumerate() {
            let sizes = match (ladder.get(index + 1), from) {
                (Some((next, _)), _) => format!("up to {}", bytes(next - 1)),
                (None, 0) => "any size".into(),
                (None, _) => format!("above {}", bytes(from - 1)),
            };
            let (name, meaning) = protocol.name_and_meaning();
            say!("  {sizes:16}{name}: {meaning}");
        }
    }
}
