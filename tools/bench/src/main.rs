//! `make bench`: Halyard beside its peers, interleaved, judged against its targets.
//!
//! A new comparison is a row in [`stacks`] for each library and a row in [`figures`] for each
//! target. docs/performance.md has the method.

mod case;
mod figures;
mod foreign;
mod judge;
mod processors;
mod rounds;
mod runner;
mod stacks;
mod statistics;
mod sweep;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::error::ErrorKind::InvalidValue;
use clap::{CommandFactory, Parser};

use crate::case::Case;
use crate::figures::{Figure, Group};
use crate::rounds::{Plan, Samples};

/// Measures Halyard beside its peers. It uses the tree that `make stage` installs.
#[derive(Parser)]
#[command(after_help = "\
Examples:
  halyard-compare mpi provider
  halyard-compare latency:8,1K --stacks pml,ucx
  halyard-compare bandwidth:64K..4M --stacks pml,pml+SHM_CMA=no,bare-attach,bare-ring")]
struct Arguments {
    /// Groups of figures (see --list), or cases as PATTERN:SIZES [default: every group].
    /// The patterns are latency, rate, bandwidth, both, posted and unexpected; for OpenSHMEM
    /// they are put, get, fetch-add, ping-pong, barrier and bandwidth
    what: Vec<String>,
    /// Only these stacks. For cases, the first is compared with the others, and NAME+SETTING=VALUE
    /// changes a Halyard setting or a peer's variable
    #[arg(long, value_delimiter = ',')]
    stacks: Vec<String>,
    /// Rounds; an interval takes 6 or more [default: each group's own]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// Milliseconds for each stack's turn at a case [default: each group's own]
    #[arg(long)]
    milliseconds: Option<u32>,
    /// Also print every stack's median for each case
    #[arg(long)]
    all: bool,
    /// Write results.md, samples.json and sweep.svg here
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// List the groups and the stacks
    #[arg(long)]
    list: bool,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if arguments.list {
        figures::groups()
            .iter()
            .for_each(|group| println!("group {:16}{}", group.name, group.title));
        stacks::all().iter().for_each(|stack| println!("stack {:16}{}", stack.name, stack.title));
        return ExitCode::SUCCESS;
    }
    let usage = |problem: String| Arguments::command().error(InvalidValue, problem).exit();
    let groups = chosen_groups(&arguments).unwrap_or_else(usage);
    let (mut page, mut records, mut complete) = (String::new(), Vec::new(), true);
    if let Some(directory) = &arguments.output {
        fs::create_dir_all(directory).expect("cannot make the output directory");
    }
    for group in groups {
        let samples = Samples::take(&Plan {
            name: group.name,
            turns: group.turns(),
            rounds: arguments.rounds.map_or(group.rounds, usize::from),
            milliseconds: arguments.milliseconds.unwrap_or(group.milliseconds),
        });
        let mut section = format!("\n### {}\n\n{}", group.title, judge::table(&group, &samples));
        if group.name == sweep::GROUP {
            section += &sweep::cliffs(&group, &samples);
        }
        if arguments.all || group.name == "cases" {
            section += &format!("\n{}", samples.medians());
        }
        print!("{section}");
        page += &section;
        records.extend(samples.records(group.name));
        complete &= !samples.any_failed;
        if let Some(directory) = &arguments.output {
            if group.name == sweep::GROUP {
                let panels = sweep::panels(&group, &samples);
                halyard_report::plot(&directory.join("sweep.svg"), &panels).unwrap();
            }
            fs::write(directory.join("results.md"), &page).unwrap();
            fs::write(directory.join("samples.json"), serde_json::to_vec(&records).unwrap())
                .unwrap();
        }
    }
    if let Some(directory) = &arguments.output {
        println!("\nThe results are in {}.", directory.display());
    }
    // A missed target is a result. Only a stack that broke is a failure.
    if complete { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn chosen_groups(arguments: &Arguments) -> Result<Vec<Group>, String> {
    let stacks = &arguments.stacks;
    stacks.iter().try_for_each(|name| stacks::named(name).map(drop))?;
    let (cases, names): (Vec<_>, Vec<_>) = arguments.what.iter().partition(|w| w.contains(':'));
    let mut groups = figures::groups();
    if let Some(name) = names.iter().find(|name| !groups.iter().any(|group| group.name == **name)) {
        return Err(format!("no group {name:?}; --list shows them"));
    }
    groups.retain(|group| arguments.what.is_empty() || names.iter().any(|n| *n == group.name));
    if !stacks.is_empty() {
        groups.iter_mut().for_each(|group| group.keep_only(stacks));
    }
    if !cases.is_empty() {
        let usual = [&["pml"], figures::PEERS].concat();
        let stacks = if stacks.is_empty() { usual } else { stacks.iter().map(|s| &**s).collect() };
        let mut figures = Vec::new();
        for text in cases {
            let compare = |case| Figure::new(stacks[0], case, &stacks[1..], 1.0);
            figures.extend(Case::parse(text)?.into_iter().map(compare));
        }
        groups.push(Group { name: "cases", title: "Cases", rounds: 10, milliseconds: 15, figures });
    }
    groups.retain(|group| !group.figures.is_empty());
    if groups.is_empty() { Err("no figure has those stacks".into()) } else { Ok(groups) }
}
