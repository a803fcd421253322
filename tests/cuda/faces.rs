//! GPU buffers through MPI and libfabric.

use std::process::Command;

use halyard_tests::{Mpi, Run, Stats, Via, compile, repository, require, staged, standin};

use crate::cuda_flags;

fn run_mpi(mpi: Mpi, via: Via, arguments: &[&str]) -> Stats {
    let flags = cuda_flags();
    let program = mpi.compile_with("tests/cuda/mpi.c", &flags.each_ref().map(String::as_str));
    let mut search = vec![standin::cuda().to_path_buf()];
    search.extend((mpi != Mpi::OpenMpi4).then(|| mpi.prefix().join("lib")));
    let job = mpi.job(via, 2).env("LD_LIBRARY_PATH", std::env::join_paths(search).unwrap());
    let aware = if mpi == Mpi::OpenMpi5 { "1" } else { "0" };
    job.env("OMPI_MCA_opal_cuda_support", aware).run(program, arguments).succeeded().stats
}

/// An MPI that is offered no `FI_HMEM` copies GPU buffers to the host by itself, and still passes.
fn assert_took_gpu_buffers(stats: &Stats) {
    assert!(stats.sum("/cuda/ipc_bytes") > 10 << 20, "{stats:?}");
    assert!(stats.sum("/cuda/bounce_bytes") > 10 << 20, "{stats:?}");
}

#[test]
fn open_mpi_5_passes_gpu_buffers_to_the_provider() {
    require!(Mpi::OpenMpi5);
    assert_took_gpu_buffers(&run_mpi(Mpi::OpenMpi5, Via::Ofi, &["aware"]));
}

#[test]
fn pml_takes_gpu_buffers_from_an_open_mpi_that_knows_nothing_of_them() {
    require!(Mpi::OpenMpi4);
    assert_took_gpu_buffers(&run_mpi(Mpi::OpenMpi4, Via::Pml, &[]));
}

#[test]
fn provider_takes_gpu_buffers_with_and_without_descriptors() {
    let own = [repository("tests/cuda/provider.c").display().to_string(), "-lfabric".into()];
    let flags = [&own[..], &cuda_flags()].concat();
    let mut rig = Command::new(compile(Command::new("cc"), "tests/mpi/provider/rig.c", &flags));
    rig.env("FI_PROVIDER_PATH", staged("lib/halyard/libfabric")).env("FI_PROVIDER", "halyard");
    let output = rig.env("LD_LIBRARY_PATH", standin::cuda()).run().succeeded();
    assert_eq!(output.stdout.matches("passed: ").count(), 3, "{output}");
}
