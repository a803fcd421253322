//! The table of figures: what is compared with what, and the target.
//!
//! A ratio is always Halyard's speed over its rival's, so more is better.

use crate::case::{Case, case};
use crate::sweep;

const K: usize = 1 << 10;
const M: usize = 1 << 20;

/// The five peers. Some appear twice, since no one setting is their best at every size.
pub const PEERS: &[&str] =
    &["vader", "sm", "sm-copy", "ucx", "ucx-copy", "mpich", "mpich-copy", "intel"];
const COPIES: &[&str] = &["bare-attach", "bare-ring", "bare-streaming", "bare-string"];
const RINGS: &[&str] = COPIES.split_at(1).1;

#[rustfmt::skip]
pub fn groups() -> Vec<Group> {
    let group = |name, title, figures| Group { name, title, rounds: 15, milliseconds: 15, figures };
    let lead = |case, target| Figure::new("pml", case, PEERS, target);
    let sm = |case, target| Figure::new("ofi", case, &["sm", "sm-copy"], target);
    let mpich = |case, target| Figure::new("ofi-mpich", case, &["mpich", "mpich-copy"], target);
    let tcp = |case, target| Figure::new("pml-tcp", case, &["tcp", "tcp5"], target);
    let flat = |pattern| Figure::new("api", case(pattern, 100_000), &["api"], 0.25).rivals_at(1000);
    let oshmem = &["oshmem", "oshmem-basic", "oshmem-copy"];
    let shmem = |case, target| Figure::new("shmem", case, oshmem, target);
    let psm2 = |case, target| Figure::new("psm2", case, &["real-psm2", "real-psm2-copy"], target);
    let confirm = |subject, rivals| {
        [8, M].map(|size| Figure::new(subject, case("latency", size), rivals, 1.0))
    };
    vec![
        group("mpi", "Open MPI 4.1 over the pml component, against the best peer", vec![
            lead(case("latency", 8), 1.25),
            lead(case("latency", K), 1.1),
            lead(case("latency", 16 * K), 1.1),
            lead(case("latency", M), 1.3),
            Figure::new("pml", case("latency", M), RINGS, 0.9),
            lead(case("rate", 8), 1.6),
            lead(case("bandwidth", 64 * K), 1.2).or(COPIES, 0.9),
            lead(case("bandwidth", 4 * M), 1.3).or(COPIES, 0.9),
            lead(case("posted", 8192), 1.3),
            lead(case("unexpected", 8192), 1.3),
        ]),
        group("provider", "Each MPI over the provider, against its own shared memory", vec![
            sm(case("latency", 8), 1.0),
            sm(case("bandwidth", 4 * M), 1.4).or(COPIES, 0.9),
            sm(case("posted", 8192), 20.0),
            sm(case("unexpected", 8192), 20.0),
            mpich(case("latency", 8), 1.0),
            mpich(case("bandwidth", 4 * M), 1.4),
            Figure::new("ofi-intel", case("bandwidth", 4 * M), &["intel"], 1.2),
        ]),
        Group {
            rounds: 9,
            milliseconds: 50,
            ..group("api", "The Rust API, through halyard bench", vec![
                Figure::new("api", case("latency", 8), &["bare-two-lines"], 1.0 / 1.5),
                Figure::new("api", case("latency", 8), &["bare-one-line"], 1.0 / 1.5),
                Figure::new("api", case("latency", 8), &["perftest"], 1.0),
                Figure::new("api", case("rate", 8), &["perftest"], 1.5),
                flat("posted"),
                flat("unexpected"),
            ])
        },
        group("tcp", "TCP on loopback, and its cost to local peers", vec![
            tcp(case("latency", 8), 1.1),
            tcp(case("rate", 8), 3.0),
            tcp(case("bandwidth", 4 * M), 1.0),
            Figure::new("pml", case("latency", 8), &["pml-shm"], 0.95),
            Figure::new("pml", case("rate", 8), &["pml-shm"], 0.95),
            Figure::new("pml", case("bandwidth", 4 * M), &["pml-shm"], 0.95),
        ]),
        group("psm2", "One PSM2 program, against the real library", vec![
            psm2(case("latency", 8), 2.0),
            psm2(case("rate", 8), 2.0),
            psm2(case("bandwidth", 4 * M), 1.4),
            psm2(case("latency", 4 * M), 1.4),
        ]),
        group("shmem", "OpenSHMEM, against Open MPI 5's over UCX", vec![
            shmem(case("put", 8), 1.5),
            shmem(case("get", 8), 1.5),
            shmem(case("fetch-add", 8), 1.5),
            shmem(case("ping-pong", 8), 1.0),
            shmem(case("barrier", 8), 1.0),
            shmem(case("bandwidth", 4 * M), 1.0),
        ]),
        Group {
            rounds: 6,
            ..group("confirm", "Benchmarks that others wrote: NetPIPE and IMB", [
                confirm("netpipe-pml", &["netpipe-vader", "netpipe-ucx"]),
                confirm("imb-ofi", &["imb-intel"]),
            ].concat())
        },
        Group {
            rounds: 6,
            milliseconds: 4,
            ..group(sweep::GROUP, "Every size, against the best peer", sweep::figures())
        },
    ]
}

/// Figures that are measured together, in the same rounds.
pub struct Group {
    pub name: &'static str,
    pub title: &'static str,
    pub rounds: usize,
    /// The length of one stack's turn at one case.
    pub milliseconds: u32,
    pub figures: Vec<Figure>,
}

/// One stack at one case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Turn {
    pub stack: String,
    pub case: Case,
}

/// A ratio to reach against the best of some rivals.
#[derive(Clone)]
pub struct Goal {
    pub rivals: Vec<Turn>,
    pub target: f64,
}

/// One of Halyard's stacks at one case. Reaching any of its goals meets it.
#[derive(Clone)]
pub struct Figure {
    pub subject: Turn,
    pub goals: Vec<Goal>,
}

impl Figure {
    pub fn new(subject: &str, case: Case, rivals: &[&str], target: f64) -> Self {
        Self { subject: Turn { stack: subject.into(), case }, goals: Vec::new() }.or(rivals, target)
    }

    /// Adds another way to meet the figure.
    fn or(mut self, rivals: &[&str], target: f64) -> Self {
        let turn =
            |stack: &&str| Turn { stack: stack.to_string(), case: self.subject.case.clone() };
        self.goals.push(Goal { rivals: rivals.iter().map(turn).collect(), target });
        self
    }

    /// Has the rivals run at another size than the subject.
    fn rivals_at(mut self, size: usize) -> Self {
        let rivals = self.goals.iter_mut().flat_map(|goal| &mut goal.rivals);
        rivals.for_each(|rival| rival.case.size = size);
        self
    }

    pub fn turns(&self) -> impl Iterator<Item = &Turn> {
        [&self.subject].into_iter().chain(self.goals.iter().flat_map(|goal| &goal.rivals))
    }
}

impl Group {
    /// Every turn of one round, once, with those that are compared close together.
    pub fn turns(&self) -> Vec<Vec<Turn>> {
        let mut batches = Vec::<Vec<Turn>>::new();
        for turn in self.figures.iter().flat_map(Figure::turns) {
            match batches.iter_mut().find(|batch| batch[0].case == turn.case) {
                Some(batch) if batch.contains(turn) => {}
                Some(batch) => batch.push(turn.clone()),
                None => batches.push(vec![turn.clone()]),
            }
        }
        batches
    }

    pub fn keep_only(&mut self, stacks: &[String]) {
        for figure in &mut self.figures {
            let keep = |goal: &mut Goal| {
                goal.rivals.retain(|rival| stacks.contains(&rival.stack));
                !goal.rivals.is_empty()
            };
            figure.goals.retain_mut(keep);
        }
        self.figures.retain(|f| stacks.contains(&f.subject.stack) && !f.goals.is_empty());
    }
}
