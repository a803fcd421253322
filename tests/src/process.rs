//! Runs commands under a deadline, and leaves none of their processes behind.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::Scratch;

/// How long a command may take, unless its test says otherwise.
pub const DEADLINE: Duration = Duration::from_secs(180);

/// Ways to run a [`Command`] that cannot hang a test.
pub trait Run {
    /// Starts it in a process group of its own, with no input and its output kept.
    fn start(&mut self) -> Running;

    /// Runs it to its end, and panics if that takes longer than [`DEADLINE`].
    fn run(&mut self) -> Output {
        self.run_within(DEADLINE)
    }

    /// Runs it to its end, and panics if that takes longer than `limit`.
    fn run_within(&mut self, limit: Duration) -> Output {
        self.start().finish_within(limit)
    }
}

impl Run for Command {
    fn start(&mut self) -> Running {
        // Files, because a pipe that nobody drains would stall the command.
        let scratch = Scratch::new();
        let file = |name| File::create(scratch.join(name)).unwrap();
        self.stdin(Stdio::null()).stdout(file("stdout")).stderr(file("stderr")).process_group(0);
        let child = self.spawn().unwrap_or_else(|cause| panic!("cannot start {self:?}: {cause}"));
        Running { child, command: format!("{self:?}"), scratch }
    }
}

/// A started command. Dropping it kills the command and its descendants.
#[derive(Debug)]
pub struct Running {
    child: Child,
    command: String,
    scratch: Scratch,
}

impl Running {
    /// The process, and its group.
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// Whether the command has exited.
    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits until standard output has a whole line that holds `text`, and returns that line.
    pub fn wait_for_line(&mut self, text: &str) -> String {
        self.poll(DEADLINE, |running| {
            let ended = running.child.try_wait().unwrap();
            let stdout = running.read("stdout");
            let mut lines = stdout.split_inclusive('\n');
            match (lines.find(|line| line.ends_with('\n') && line.contains(text)), ended) {
                (None, Some(status)) => panic!("no {text:?} from {}", running.output(status)),
                (line, _) => line.map(|line| line.trim_end().to_owned()),
            }
        })
    }

    /// Waits for the end, and panics if that takes longer than `limit`.
    pub fn finish_within(mut self, limit: Duration) -> Output {
        let status = self.poll(limit, |running| running.child.try_wait().unwrap());
        self.output(status)
    }

    fn poll<T>(&mut self, limit: Duration, mut ready: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(value) = ready(self) {
                return value;
            }
            if start.elapsed() > limit {
                let status = self.stop();
                panic!("timed out after {limit:?}: {}", self.output(status));
            }
            // Seldom, once it is clear that the command is slow: it may be a benchmark.
            thread::sleep((start.elapsed() / 8).min(Duration::from_millis(25)));
        }
    }

    fn stop(&mut self) -> ExitStatus {
        if !self.has_ended() {
            // MPI launchers put their ranks in groups of their own.
            for process in family(self.pid()) {
                let _ = kill(process, Signal::SIGKILL);
            }
        }
        let _ = killpg(self.pid(), Signal::SIGKILL);
        self.child.wait().unwrap()
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.scratch.join(name)).unwrap()).into_owned()
    }

    fn output(&self, status: ExitStatus) -> Output {
        let (stdout, stderr) = (self.read("stdout"), self.read("stderr"));
        Output { status, stdout, stderr, command: self.command.clone() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop();
    }
}

/// `root` and all its descendants.
fn family(root: Pid) -> Vec<Pid> {
    let parent_of = |pid: i32| -> Option<(Pid, Pid)> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        Some((Pid::from_raw(pid), Pid::from_raw(parent.trim().parse().ok()?)))
    };
    let processes: Vec<_> = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| parent_of(entry.ok()?.file_name().to_str()?.parse().ok()?))
        .collect();
    let (mut family, mut searched) = (vec![root], 0);
    while let Some(&member) = family.get(searched) {
        family.extend(processes.iter().filter(|(_, parent)| *parent == member).map(|pair| pair.0));
        searched += 1;
    }
    family
}

/// How a command ended, and what it printed. It displays as a report for a failed assertion.
#[derive(Debug)]
pub struct Output {
    /// Its exit status.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    command: String,
}

impl Output {
    /// Panics unless the command succeeded.
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.status.success(), "{self}");
        self
    }

    /// Panics unless the command failed with `text` on standard error.
    #[track_caller]
    pub fn failed_with(self, text: &str) -> Self {
        assert!(!self.status.success() && self.stderr.contains(text), "wanted {text:?} of {self}");
        self
    }
}

impl fmt::Display for Output {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LAST_LINES: usize = 120;
        writeln!(formatter, "{}\n{}", self.command, self.status)?;
        for (name, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            let mut tail = text.lines().skip(text.lines().count().saturating_sub(LAST_LINES));
            tail.try_for_each(|line| writeln!(formatter, "{name}| {line}"))?;
        }
        Ok(())
    }
}
