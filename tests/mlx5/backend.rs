//! The plugin as a backend, and its way out of failures half way.

use std::thread;
use std::time::Instant;

use halyard_config::Settings;
use halyard_hal::plugin::Plugin;
use halyard_hal::plugin::queues::{ExportedQueues, Job};
use halyard_hal::{Endpoint, Header, Operation, Peer, Rights, Span, Transfer};
use halyard_tests::conformance::{Fixture, Network};
use halyard_tests::connectx::Fabric;
use halyard_tests::{
    DEADLINE, Mpi, Run, Via, again, conformance, in_time, require, role, staged, standin,
};
use libloading::Library;
use nix::sys::resource::{Resource, setrlimit};

use crate::loaded::Model;

struct OnModel(Model);

impl Fixture for OnModel {
    type Endpoint = Plugin;

    fn open(&self) -> Plugin {
        let file = staged("lib/halyard/backends/libhalyard_backend_mlx5.so");
        halyard_select::load_plugin(&file, &self.0.settings()).unwrap()
    }
}

conformance!(contract, OnModel(Model::take()));

#[test]
fn puts_and_atomics_work_in_both_byte_orders() {
    let fixture = OnModel(Model::take());
    for big_endian in [1, 0] {
        fixture.0.set("big_endian", big_endian);
        let (mut word, mut local) = (Box::new(0u64), Box::new(0u64));
        let span = |word: &mut u64| Span::new(std::ptr::from_mut(word).cast(), 8);
        let mut network = Network::new(&fixture, 1);
        // SAFETY: both words outlive the network.
        let key = unsafe { network.nodes[1].register(span(&mut word), Rights::all()) }.unwrap().key;
        for (operation, operands, fetched, left) in [
            (Operation::Put, [0, 0], 40, 40),
            (Operation::FetchAdd, [2, 0], 40, 42),
            (Operation::CompareSwap, [7, 41], 42, 42),
            (Operation::CompareSwap, [7, 42], 42, 7),
        ] {
            *local = if operation == Operation::Put { 40 } else { 0 };
            let address = span(&mut word).address() as u64;
            let transfer =
                Transfer { ticket: 1, local: span(&mut local), address, key, operands, operation };
            // SAFETY: as above.
            network
                .until("room", |it| unsafe { it.nodes[0].start(Peer::from_number(1), &transfer) });
            network
                .until("the end", |it| it.finished.pop().inspect(|end| assert!(end.1)).is_some());
            assert_eq!((*local, *word), (fetched, left), "{operation:?}");
        }
    }
}

/// Starts a get by `node` from the other one.
fn start_get(network: &mut Network<Plugin>, node: usize, into: Span, from: Span, key: u64) {
    let (address, operation) = (from.address() as u64, Operation::Get);
    let get =
        Transfer { ticket: node as u64, local: into, address, key, operands: [0; 2], operation };
    let other = Peer::from_number(1 - node as u32);
    // SAFETY: each test keeps its memory for longer than its network.
    network.until("room", |it| unsafe { it.nodes[node].start(other, &get) });
}

#[test]
fn refused_get_fails_neither_later_ones_nor_the_peers() {
    let (fixture, source) = (OnModel(Model::take()), [7u8; 64]);
    let (mut copies, from) = ([[0u8; 64]; 2], Span::of(&source));
    let mut network = Network::new(&fixture, 1);
    // SAFETY: the source outlives the network.
    let keys =
        [1, 0].map(|it| unsafe { network.nodes[it].register(from, Rights::READ) }.unwrap().key);
    for works in [[false, true], [true, false], [false, false], [false, true], [true, true]] {
        for (node, copy) in copies.iter_mut().enumerate() {
            let key = keys[node] + u64::from(!works[node]);
            copy.fill(0);
            start_get(&mut network, node, Span::of_mut(copy), from, key);
        }
        network.until("both gets", |it| it.finished.len() == 2);
        network.finished.sort();
        assert_eq!(std::mem::take(&mut network.finished), [(0, works[0]), (1, works[1])]);
        assert_eq!(copies.map(|copy| copy == source), works);
    }
}

/// The registration cache, which `verbs` shares, is what holds this.
#[test]
fn key_ends_with_its_region_even_under_a_transfer_of_the_owners() {
    let fixture = OnModel(Model::take());
    let (mut theirs, mut ours) = (vec![1u8; 1 << 16], vec![2u8; 1 << 16]);
    let spans = [&mut ours, &mut theirs].map(|memory| Span::of_mut(memory));
    let mut network = Network::new(&fixture, 1);
    // SAFETY: both vectors outlive the network.
    let register =
        |node: usize| unsafe { network.nodes[node].register(spans[node], Rights::all()) };
    let regions = [0, 1].map(register).map(Result::unwrap);
    let get = |network: &mut Network<Plugin>, node: usize, offset: usize| {
        let [into, from] = [node, 1 - node].map(|it| spans[it].part(offset, 64));
        start_get(network, node, into, from, regions[1 - node].key);
    };
    get(&mut network, 0, 0);
    network.until("the first get", |it| it.finished.pop() == Some((0, true)));
    // Another place in the region needs no further registration.
    let objects = fixture.0.get("objects");
    get(&mut network, 0, 40_000);
    assert_eq!(fixture.0.get("objects"), objects);

    network.nodes[0].deregister(regions[0]);
    get(&mut network, 1, 20_000);
    // A poll of the owner would end its own transfer.
    let start = Instant::now();
    while network.finished.is_empty() && start.elapsed() < DEADLINE {
        network.poll(1);
    }
    network.until("the owner's get", |it| it.finished.len() == 2);
    assert_eq!(network.finished, [(1, false), (0, true)]);
}

/// Runs `test` with over 8 MiB pinned, of which 4 are idle in the cache.
fn with_a_full_cache(test: impl FnOnce(&OnModel)) {
    if role().is_none() {
        return drop(again("confined").run().succeeded());
    }
    // A refusal is blamed on the limit only if the process has one.
    setrlimit(Resource::RLIMIT_MEMLOCK, 0, 0).unwrap();
    let (fixture, mut memory) = (OnModel(Model::take()), vec![0u8; 4 << 20]);
    let (span, mut network) = (Span::of_mut(&mut memory), Network::new(&fixture, 1));
    // SAFETY: the memory outlives the network.
    let key = unsafe { network.nodes[1].register(span, Rights::READ) }.unwrap().key;
    // This leaves a second registration of it all in the cache.
    start_get(&mut network, 0, span.part(0, 64), span.part(64, 64), key);
    network.until("the get", |it| it.finished.pop() == Some((0, true)));
    test(&fixture);
}

#[test]
fn cache_that_fills_the_memlock_limit_makes_way_for_a_new_peer() {
    with_a_full_cache(|fixture| {
        fixture.0.set("memlock", 8 << 20);
        let mut newcomers = Network::new(fixture, 1);
        newcomers.send(0, 1, (Header { words: [1, 2], kind: 0 }, vec![3]));
        newcomers.settle();
    });
}

/// The queues of a rank that is alone.
pub fn open_queues(settings: &Settings, contexts: usize, gpu: Option<usize>) -> ExportedQueues {
    let job = Job { rank: 0, ranks: 1, contexts, counters: 0 };
    halyard_select::open_queues("mlx5", settings, job, gpu, &|own| Ok(vec![own.into()])).unwrap()
}

#[test]
fn cache_that_fills_the_memlock_limit_makes_way_for_kernels_queues() {
    with_a_full_cache(|OnModel(model)| {
        model.set("memlock", 10 << 20);
        // They take over 2 MiB.
        open_queues(&model.settings(), 32, None);
    });
}

#[test]
fn forked_child_that_drops_an_endpoint_keeps_its_own_memory() {
    if role().is_none() {
        return drop(again("alone").run().succeeded());
    }
    let fixture = OnModel(Model::take());
    crate::fork::assert_child_keeps_its_memory(Network::new(&fixture, 1));
}

/// The driver lets go of host memory only when no kernel runs.
#[test]
fn doorbells_stay_mapped_until_the_gpu_has_let_go_of_them() {
    if role().is_none() {
        return drop(
            again("beside CUDA").env("LD_LIBRARY_PATH", standin::cuda()).run().succeeded(),
        );
    }
    in_time(|| {
        // SAFETY: it is the stand-in.
        let (model, cuda) = (Model::take(), unsafe { Library::new("libcuda.so.1") }.unwrap());
        // SAFETY: `standin.h` declares it so.
        let run_kernel = unsafe { cuda.get::<extern "C" fn(bool)>(b"standin_run_kernel") }.unwrap();
        let queues = open_queues(&model.settings(), 2, Some(0));
        run_kernel(true);
        drop(queues);
        // A doorbell page for each queue, and their adapter's protection domain.
        assert_eq!(model.get("objects"), 3);
        run_kernel(false);
        while model.get("objects") > 0 {
            thread::yield_now();
        }
    });
}

/// The model aborts if an object goes before one that uses it.
#[test]
fn failure_of_any_call_leaves_nothing_behind() {
    let model = Model::take();
    for transport in ["rc", "dc"] {
        let mut settings = model.settings();
        settings
            .set("MLX5_TRANSPORT", transport)
            .and(settings.set("MLX5_DOORBELL", "gpu"))
            .unwrap();
        let mut refusals = 0;
        for call in 1.. {
            model.set("fail_call", call);
            let found = halyard_select::examine_queues("mlx5", &settings, None, false).unwrap();
            assert_eq!(model.get("objects"), 0, "after call {call}: {found:?}");
            refusals += usize::from(!found[0].works);
            if model.get("fail_call") > 0 {
                assert!(found[0].works && refusals >= 8, "{refusals} refusals, then {found:?}");
                break;
            }
        }
        model.set("fail_call", 0);
    }
}

#[test]
fn mpi_job_runs_over_infiniband_and_roce() {
    require!(Mpi::OpenMpi4);
    let program = Mpi::OpenMpi4.compile("tools/tour.c");
    for switches in ["", "roce,no_dedicated_uar"] {
        let (fabric, job) = (Fabric::new(switches), Mpi::OpenMpi4.job(Via::Pml, 2));
        // Open MPI's own components would want the real libibverbs.
        let job =
            job.options(&["--mca", "btl", "self", "--mca", "mtl", "^ofi", "--mca", "osc", "^ucx"]);
        let job = fabric.variables().iter().fold(job, |job, (name, value)| job.env(name, value));
        let job = job.env("HALYARD_BACKENDS", "self,mlx5").env("HALYARD_TCP_INTERFACES", "lo");
        let stats = job.run(&program, &[]).succeeded().stats;
        stats.assert_carried("mlx5", 100);
        assert!(fabric.count("requests") >= stats.messages_sent("mlx5"), "{stats:?}");
    }
}
