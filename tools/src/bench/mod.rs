//! `halyard bench`: latency, rate and bandwidth between two ranks, through the safe Rust API.

mod gpu;
mod pair;
mod patterns;
mod show;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use halyard_bootstrap::{Job, launch};
use halyard_config::Settings;
use halyard_report::{bytes, parse_sizes, progress_bar};

use self::pair::Pair;
use crate::output::print;

const LONGEST: usize = 1 << 30;
const DEEPEST: usize = 1 << 22;

#[derive(clap::Args)]
pub struct Arguments {
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "latency,bandwidth", ignore_case = true)]
    tests: Vec<Test>,
    /// Message sizes, as in 8,1K or 1..64M, where a range doubles at each step
    #[arg(long, default_value = "8..4M")]
    sizes: String,
    /// Where the buffers are
    #[arg(long, default_value = "host", ignore_case = true)]
    memory: Memory,
    /// Queue depths for the tests of matching
    #[arg(long, default_value = "1000,100000")]
    depths: String,
    /// How long to measure each figure
    #[arg(long, default_value = "50")]
    milliseconds: u32,
    /// Print one JSON object instead of tables
    #[arg(long)]
    json: bool,
    /// Draw the results in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// This process is a rank that the command itself started
    #[arg(long, hide = true)]
    started: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Test {
    /// Half a round trip
    Latency,
    /// Messages and bytes a second, one way, with up to 64 in flight
    Bandwidth,
    /// Matching against a deep queue of posted receives
    Posted,
    /// Matching against a deep queue of unexpected messages
    Unexpected,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Memory {
    /// On the heap
    Host,
    /// On a GPU, as cudaMalloc makes them
    Cuda,
}

impl Test {
    fn is_matching(self) -> bool {
        matches!(self, Self::Posted | Self::Unexpected)
    }
}

/// One test's figures: each size or depth, with the seconds that one message took.
struct Series {
    test: Test,
    points: Vec<(usize, f64)>,
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let parse = |option, list| parse_sizes(list).map_err(anyhow::Error::msg).context(option);
    let (sizes, depths) =
        (parse("--sizes", &arguments.sizes)?, parse("--depths", &arguments.depths)?);
    ensure!(sizes.iter().all(|size| *size <= LONGEST), "--sizes: the most is {}", bytes(LONGEST));
    ensure!(depths.iter().all(|depth| *depth <= DEEPEST), "--depths: the most is {DEEPEST}");
    if let Some(path) = &arguments.plot {
        let is_svg = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("svg"));
        ensure!(is_svg, "--plot: the plot is SVG, so {path:?} should end in .svg");
    }
    Settings::load()?;
    let mut measure: fn(&Pair, Test, usize, Duration) -> Result<f64> = patterns::measure;
    if arguments.memory == Memory::Cuda {
        let matching = arguments.tests.iter().any(|test| test.is_matching());
        ensure!(!matching, "--memory cuda: the tests of matching use host memory");
        halyard_cuda::Driver::get().context("--memory cuda")?;
        measure = gpu::measure;
    }

    let job = Job::join()?;
    if job.size() == 1 && !arguments.started {
        drop(job);
        return start_two_ranks();
    }
    ensure!(job.size() == 2, "the benchmark takes 2 ranks, not {}", job.size());
    let pair = Pair::connect(&job)?;

    let steps = |test: Test| if test.is_matching() { &depths } else { &sizes };
    let count = arguments.tests.iter().map(|test| steps(*test).len()).sum();
    let bar = pair.leads.then(|| progress_bar("measuring", count));
    let budget = Duration::from_millis(arguments.milliseconds.into());
    let mut results = Vec::new();
    for &test in &arguments.tests {
        let mut points = Vec::new();
        for &step in steps(test) {
            points.push((step, measure(&pair, test, step, budget)?));
            bar.iter().for_each(|bar| bar.inc(1));
        }
        results.push(Series { test, points });
    }
    drop(bar);

    let (leads, backend) = (pair.leads, pair.backend());
    job.barrier()?;
    pair.endpoint.close()?;
    if leads {
        print(if arguments.json { show::json } else { show::tables }(&backend, &results));
        if let Some(path) = &arguments.plot {
            let drawn = halyard_report::plot(path, &show::panels(&backend, &results));
            drawn.with_context(|| format!("cannot write {path:?}"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs this same command line again, as two pinned ranks.
fn start_two_ranks() -> Result<ExitCode> {
    let mut command = vec![env::current_exe()?.into_os_string()];
    command.extend(env::args_os().skip(1).chain(["--started".into()]));
    let mut options = launch::Options::default();
    options.pin = true;
    Ok(launch::run(2, &command, &options)?.into())
}
