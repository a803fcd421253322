//! Takes one measurement from a stack, and talks to the programs built on harness.h.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use halyard_tests::{Run, Running, Scratch, Stats};

use crate::case::Case;
use crate::processors::processors;
use crate::stacks::Stack;

const PATIENCE: Duration = Duration::from_secs(30);

/// A started stack. It panics if the stack fails.
pub trait Runner: Send {
    /// The seconds that one message of `case` takes, measured for about `budget`.
    fn measure(&mut self, case: &Case, budget: Duration) -> f64;

    /// Ends the stack in good order.
    fn finish(self: Box<Self>) {}
}

/// A program that starts afresh for each measurement.
impl<Launch: FnMut(&Case, Duration) -> f64 + Send> Runner for Launch {
    fn measure(&mut self, case: &Case, budget: Duration) -> f64 {
        self(case, budget)
    }
}

/// Two ranks that stay up, and sleep until they are given a case.
pub struct Served {
    running: Option<Running>,
    /// In the order of their ranks.
    ranks: Vec<BufReader<UnixStream>>,
    /// Holds the socket and Halyard's counters.
    scratch: Scratch,
    backend: Option<&'static str>,
}

impl Served {
    /// Starts `program` under the stack's MPI.
    pub fn on_mpi(stack: &Stack, program: &Path) -> Box<dyn Runner> {
        let mut command = stack.job().into_command();
        Self::start(command.arg(program), stack.backend())
    }

    /// Starts a `command` that makes its own two ranks.
    pub fn alone(command: &mut Command) -> Box<dyn Runner> {
        Self::start(command, None)
    }

    /// The same, and checks at the end that Halyard's `backend` carried messages.
    pub fn start(command: &mut Command, backend: Option<&'static str>) -> Box<dyn Runner> {
        let scratch = Scratch::new();
        let socket = scratch.join("orders");
        let listener = UnixListener::bind(&socket).unwrap();
        listener.set_nonblocking(true).unwrap();
        command.envs(backend.map(|_| ("HALYARD_STATS", &*scratch)));
        let running = command.arg("--serve").arg(socket).start();
        let mut served = Self { running: Some(running), ranks: Vec::new(), scratch, backend };

        let start = Instant::now();
        while served.ranks.len() < 2 {
            if let Ok((stream, _)) = listener.accept() {
                stream.set_read_timeout(Some(PATIENCE)).unwrap();
                served.ranks.push(BufReader::new(stream));
            } else if served.running.as_mut().unwrap().has_ended() || start.elapsed() > PATIENCE {
                served.give_up();
            } else {
                thread::sleep(Duration::from_millis(2));
            }
        }
        if served.answers()[0] != 0.0 {
            served.ranks.reverse();
        }
        served.tell(processors().map(|processor| processor.to_string()));
        Box::new(served)
    }

    fn tell(&mut self, lines: [String; 2]) {
        for (rank, line) in self.ranks.iter_mut().zip(lines) {
            // A rank that has gone shows when its answer is read.
            let _ = rank.get_mut().write_all(format!("{line}\n").as_bytes());
        }
    }

    fn answers(&mut self) -> Vec<f64> {
        let answer = |rank: &mut BufReader<_>| rank.lines().next()?.ok()?.parse().ok();
        self.ranks.iter_mut().map(answer).collect::<Option<_>>().unwrap_or_else(|| self.give_up())
    }

    fn give_up(&mut self) -> ! {
        let output = self.running.take().unwrap().finish_within(Duration::from_secs(3));
        panic!("the benchmark ended early: {output}");
    }
}

impl Runner for Served {
    fn measure(&mut self, case: &Case, budget: Duration) -> f64 {
        let order = format!("{} {} {}", case.pattern, case.size, budget.as_secs_f64());
        self.tell([order.clone(), order]);
        self.answers()[0]
    }

    fn finish(mut self: Box<Self>) {
        self.ranks.clear();
        self.running.take().unwrap().finish_within(PATIENCE).succeeded();
        if let Some(backend) = self.backend {
            Stats::read(&self.scratch).assert_carried(backend, 10);
        }
    }
}
