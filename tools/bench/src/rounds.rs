//! Runs the rounds. In each, every stack takes its turn at a case before the next case begins, so
//! that both sides of a ratio see the machine in the same state.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use halyard_report::{progress_bar, table};
use serde_json::{Value, json};

use crate::figures::Turn;
use crate::runner::Runner;
use crate::stacks::{self, Stack};
use crate::statistics::{Estimate, median};

/// A process keeps its luck in where its pages fall, so stacks start afresh after this many rounds.
const ROUNDS_PER_START: usize = 5;

/// What to measure.
pub struct Plan {
    pub name: &'static str,
    /// One batch for each case.
    pub turns: Vec<Vec<Turn>>,
    pub rounds: usize,
    pub milliseconds: u32,
}

/// Each turn's time in each round. A stack that is missing or failed has none.
pub struct Samples {
    times: Vec<(Turn, Vec<f64>)>,
    pub any_failed: bool,
}

impl Samples {
    pub fn take(plan: &Plan) -> Self {
        let turns = || plan.turns.iter().flatten();
        let mut samples = Self {
            times: turns().map(|turn| (turn.clone(), Vec::new())).collect(),
            any_failed: false,
        };
        let mut stacks: BTreeMap<_, _> =
            turns().map(|turn| (&turn.stack, stacks::named(&turn.stack).unwrap())).collect();
        stacks.retain(|_, stack| is_installed(stack));

        let bar = progress_bar(plan.name, plan.rounds * plan.turns.len());
        let budget = Duration::from_millis(plan.milliseconds.into());
        for rounds in Vec::from_iter(0..plan.rounds).chunks(ROUNDS_PER_START) {
            let mut runners = start(stacks.values());
            for (round, batch) in rounds.iter().flat_map(|r| plan.turns.iter().map(move |b| (r, b)))
            {
                // No stack always follows the same other, or always comes first.
                let mut order: Vec<_> = batch.iter().collect();
                order.rotate_left(round % batch.len());
                if round % 2 == 1 {
                    order.reverse();
                }
                order.into_iter().for_each(|turn| samples.take_turn(turn, &mut runners, budget));
                bar.inc(1);
            }
            let ended = finish(runners);
            for (name, _) in stacks.extract_if(.., |name, _| !ended.contains(name)) {
                eprintln!("The stack {name} failed, so its figures are left out.");
                samples.times.retain(|(turn, _)| turn.stack != *name);
                samples.any_failed = true;
            }
        }
        samples.times.retain(|(_, times)| times.len() == plan.rounds);
        samples
    }

    fn take_turn(&mut self, turn: &Turn, runners: &mut Runners, budget: Duration) {
        let Some(runner) = runners.get_mut(&turn.stack) else { return };
        match catch_unwind(AssertUnwindSafe(|| runner.measure(&turn.case, budget))) {
            Ok(time) => self.times.iter_mut().find(|(own, _)| own == turn).unwrap().1.push(time),
            Err(_) => drop(runners.remove(&turn.stack)),
        }
    }

    fn of(&self, turn: &Turn) -> Option<&[f64]> {
        self.times.iter().find(|(own, _)| own == turn).map(|(_, times)| &**times)
    }

    pub fn median(&self, turn: &Turn) -> Option<f64> {
        self.of(turn).map(median)
    }

    /// How many times faster `subject` was than `rival`, round by round.
    pub fn ratio(&self, subject: &Turn, rival: &Turn) -> Option<Estimate> {
        let pairs = self.of(subject)?.iter().zip(self.of(rival)?);
        Some(Estimate::of(&Vec::from_iter(pairs.map(|(subject, rival)| rival / subject))))
    }

    /// A table of every stack's median at every case.
    pub fn medians(&self) -> String {
        let (mut stacks, mut cases) = (Vec::new(), Vec::new());
        for (Turn { stack, case }, _) in &self.times {
            stacks.extend(Some(stack.clone()).filter(|stack| !stacks.contains(stack)));
            cases.extend(Some(case).filter(|case| !cases.contains(case)));
        }
        let mut rows = vec![[&["case".into()], &stacks[..]].concat()];
        for case in cases {
            let cell = |stack: &String| {
                let time = self.median(&Turn { stack: stack.clone(), case: case.clone() });
                time.map(|time| case.show(time)).unwrap_or_default()
            };
            rows.push([case.to_string()].into_iter().chain(stacks.iter().map(cell)).collect());
        }
        table(&rows)
    }

    /// Every sample, for samples.json.
    pub fn records(&self, group: &str) -> impl Iterator<Item = Value> {
        self.times.iter().map(move |(Turn { stack, case }, times)| {
            let (pattern, size) = (&case.pattern, case.size);
            json!({ "group": group, "stack": stack, "pattern": pattern, "size": size, "seconds": times })
        })
    }
}

type Runners = BTreeMap<String, Box<dyn Runner>>;

fn is_installed(stack: &Stack) -> bool {
    let missing = stack.mpi.filter(|(mpi, _)| !mpi.is_installed());
    missing.inspect(|(mpi, _)| eprintln!("Skipped {}: {} is missing.", stack.name, mpi.name()));
    missing.is_none()
}

/// Starts the stacks side by side, since launchers mostly sleep, and returns those that came up.
fn start<'a>(stacks: impl Iterator<Item = &'a Stack>) -> Runners {
    let start = |stack: &Stack| {
        let stack = stack.clone();
        thread::spawn(move || (stack.name.clone(), (stack.start)(&stack)))
    };
    Vec::from_iter(stacks.map(start)).into_iter().flat_map(|started| started.join()).collect()
}

/// Ends the stacks, and returns the names of those that ended well.
fn finish(runners: Runners) -> Vec<String> {
    let finish = |(name, runner): (String, Box<dyn Runner>)| {
        thread::spawn(move || {
            runner.finish();
            name
        })
    };
    Vec::from_iter(runners.into_iter().map(finish)).into_iter().flat_map(|end| end.join()).collect()
}
