//! `halyard exec` and `halyard env` with each real MPI.

use halyard_tests::{Mpi, Via, require};

#[test]
fn exec_warns_when_the_job_bypasses_halyard() {
    require!(Mpi::OpenMpi4);
    let job = Mpi::OpenMpi4.job(Via::Best, 2);
    let job = job.options(&["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]);
    let output = job.run(Mpi::OpenMpi4.compile("tools/tour.c"), &[]).succeeded().output;
    assert!(output.stderr.contains("no message went through Halyard"), "{output}");
}
