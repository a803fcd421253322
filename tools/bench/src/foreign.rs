//! Benchmark programs that have their own command line, and start once for each measurement.

use std::fs;
use std::net::TcpListener;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use halyard_tests::{DEADLINE, Mpi, Report, Run, Scratch, halyard};
use serde_json::Value;

use crate::case::Case;
use crate::processors::processors;
use crate::runner::Runner;
use crate::stacks::Stack;

fn each_time(stack: &Stack, launch: fn(&Stack, &Case, Duration) -> f64) -> Box<dyn Runner> {
    let stack = stack.clone();
    Box::new(move |case: &Case, budget| launch(&stack, case, budget))
}

/// Round trips of this case that take some tens of milliseconds.
fn round_trips(case: &Case) -> String {
    ((100 << 20) / (case.size + 4096)).max(1).to_string()
}

/// The number in the given column of a line of numbers.
fn column(line: &str, column: usize) -> f64 {
    let number = line.split_whitespace().nth(column).and_then(|word| word.parse().ok());
    number.unwrap_or_else(|| panic!("no number in column {column} of {line:?}"))
}

fn checked(stack: &Stack, report: Report) -> Report {
    let report = report.succeeded();
    stack.backend().inspect(|backend| report.stats.assert_carried(backend, 10));
    report
}

/// The installed `halyard bench`.
pub fn halyard_bench(stack: &Stack) -> Box<dyn Runner> {
    each_time(stack, |stack, Case { pattern, size }, budget| {
        let test = if pattern == "rate" { "bandwidth" } else { pattern };
        let steps = if matches!(test, "posted" | "unexpected") { "--depths" } else { "--sizes" };
        let mut bench = halyard();
        bench.args(["bench", "--json", "--tests", test, steps, &size.to_string()]);
        bench.args(["--milliseconds", &budget.as_millis().to_string()]);
        let output = bench.envs(stack.environment.clone()).run().succeeded();
        let results: Value = serde_json::from_str(&output.stdout).unwrap();
        results[test][0]["seconds_per_message"].as_f64().unwrap()
    })
}

/// UCX's own benchmark, as a server and a client on loopback.
pub fn ucx_perftest(stack: &Stack) -> Box<dyn Runner> {
    each_time(stack, |stack, case, _| {
        let (test, count) = match &*case.pattern {
            "latency" => ("tag_lat", "100000"),
            _ => ("tag_bw", "500000"),
        };
        let port =
            TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr()).unwrap().port();
        let [mut client, mut server] = processors().map(|processor| {
            let mut command = Command::new(Mpi::OpenMpi5.tool("ucx_perftest"));
            command.args(["-t", test, "-n", count, "-f", "-v", "-s", &case.size.to_string()]);
            command.args(["-p", &port.to_string(), "-c", &processor.to_string()]);
            command.envs(stack.environment.clone());
            command
        });
        let (mut server, start) = (server.start(), Instant::now());
        let listening = format!(":{port:04X} 00000000:0000 0A");
        while !fs::read_to_string("/proc/net/tcp").unwrap().contains(&listening) {
            assert!(
                !server.has_ended() && start.elapsed() < DEADLINE,
                "ucx_perftest did not listen"
            );
            sleep(Duration::from_millis(2));
        }
        let output = client.arg("127.0.0.1").run().succeeded();
        server.finish_within(DEADLINE).succeeded();
        // The last column is messages a second over the whole run, which has the most digits.
        let last = output.stdout.lines().rfind(|line| line.contains(',')).unwrap_or_default();
        1.0 / column(last.rsplit(',').next().unwrap(), 0)
    })
}

/// NetPIPE's ping-pong. Open MPI 5 keeps the binary interface of 4.1, so one program serves both.
pub fn netpipe(stack: &Stack) -> Box<dyn Runner> {
    each_time(stack, |stack, case, _| {
        let (scratch, size, count) = (Scratch::new(), case.size.to_string(), round_trips(case));
        let arguments = ["-l", &size, "-u", &size, "-p", "0", "-n", &count];
        checked(stack, stack.job().in_directory(&scratch).run("NPopenmpi", &arguments));
        // Its column of times has too few digits, unlike its column of mebibits a second.
        let mebibits = column(&fs::read_to_string(scratch.join("np.out")).unwrap(), 1);
        case.size as f64 * 8.0 / (mebibits * f64::from(1 << 20))
    })
}

/// The Intel MPI Benchmarks' ping-pong.
pub fn imb(stack: &Stack) -> Box<dyn Runner> {
    each_time(stack, |stack, case, _| {
        let (scratch, size, count) = (Scratch::new(), case.size.to_string(), round_trips(case));
        fs::write(scratch.join("sizes"), format!("{size}\n")).unwrap();
        let arguments = ["PingPong", "-msglen", "sizes", "-iter", &count, "-iter_policy", "off"];
        let job = stack.job().in_directory(&scratch);
        let output = checked(stack, job.run(Mpi::Intel.tool("IMB-MPI1"), &arguments)).output;
        let row = output.stdout.lines().find(|line| line.split_whitespace().next() == Some(&size));
        case.size as f64 / (column(row.unwrap_or_default(), 3) * 1e6)
    })
}
