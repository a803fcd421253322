//! The plugin as a backend, and its way out of failures half way.

use halyard_hal::plugin::Plugin;
use halyard_hal::{Endpoint, Operation, Peer, Rights, Span, Transfer};
use halyard_tests::conformance::{Fixture, Network};
use halyard_tests::connectx::Fabric;
use halyard_tests::{Mpi, Via, conformance, require, staged};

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
