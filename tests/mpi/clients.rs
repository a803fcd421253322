//! The four MPIs over the libfabric provider, with other people's suites and programs of our own.

use halyard_tests::Mpi::{Intel, Mpich, OpenMpi4, OpenMpi5};
use halyard_tests::workloads::{hpcc, imb, mpi4py};
use halyard_tests::{Job, Mpi, Stats, Via, require};

fn job(mpi: Mpi) -> Job {
    mpi.job(Via::Ofi, 2)
}

/// Panics unless peers did at least `operations` on each other's memory through the provider.
#[track_caller]
fn assert_reached_memory(stats: &Stats, operations: u64) {
    let on = |path| stats.sum(&format!("/one_sided/{path}/operations"));
    assert!(on("cross_memory") + on("served") >= operations, "{stats:?}");
}

fn mpi4py_passes(mpi: Mpi, exclusions: &[&str]) {
    let arguments = Vec::from_iter(exclusions.iter().flat_map(|pattern| ["-x", pattern]));
    let stats = mpi4py(job(mpi), &arguments, 2023).stats;
    stats.assert_carried("shm", 100_000);
    assert_reached_memory(&stats, 1000);
}

#[test]
fn mpi4py_suite_passes_on_open_mpi_5() {
    require!(OpenMpi5);
    // This fails on libfabric's tcp provider too: the cm layer cannot revoke a communicator.
    mpi4py_passes(OpenMpi5, &["test_ulfm.*.testRevoke"]);
}

#[test]
fn mpi4py_suite_passes_on_mpich() {
    require!(Mpich);
    // All of these fail on libfabric's tcp provider too, if only now and then.
    let exclusions = [
        "*.testGetFortranInfo",
        // MPICH probes for any source and then receives from any source, and a rank's message to
        // itself can slip in between.
        "*.TestTopoWorld*.testDistgraphcomm",
        // mpi4py's mutex clears its link to the next waiter and joins the queue with no flush in
        // between. MPICH may clear it after that waiter has set it, and both then spin for ever.
        "*.TestMutex*World.*",
        "*.TestCondition*World.*",
        "*.TestSemaphoreWorld.*",
    ];
    mpi4py_passes(Mpich, &exclusions);
}

#[test]
fn hpcc_passes_on_open_mpi_4() {
    require!(OpenMpi4);
    hpcc(job(OpenMpi4), 1, 2).stats.assert_carried("shm", 10_000);
}

#[test]
fn imb_messages_and_collectives_run_on_intel_mpi() {
    require!(Intel);
    let stats = imb(job(Intel), "IMB-MPI1", &["-iter", "5", "-msglog", "20"], 19).stats;
    stats.assert_carried("shm", 5000);
    assert!(stats.sum("/rendezvous/messages") > 100, "{stats:?}");
}

#[test]
fn imb_one_sided_calls_run_on_intel_mpi() {
    require!(Intel);
    let stats = imb(job(Intel), "IMB-RMA", &["-iter", "3", "-msglog", "14:16"], 19).stats;
    stats.assert_carried("shm", 1000);
    assert_reached_memory(&stats, 200);
}

/// Runs one of our own programs on three ranks, which must be all that prints.
fn passes(mpi: Mpi, source: &str, arguments: &[&str], settings: &[(&str, &str)]) -> Stats {
    let unbound: &[&str] = if mpi.is_open_mpi() { &["--bind-to", "none"] } else { &[] };
    let job = mpi.job(Via::Ofi, 3).options(unbound);
    let job = settings.iter().fold(job, |job, (name, value)| job.env(name, value));
    let report = job.run(mpi.compile(source), arguments).succeeded();
    let output = report.output;
    assert!(output.stdout == "passed\n" && !output.complaints().contains("halyard"), "{output}");
    report.stats
}

#[test]
fn threads_share_the_provider_on_each_open_mpi() {
    require!(OpenMpi4, OpenMpi5);
    // Open MPI's own loops spin through whole time slices unless ranks outnumber cores.
    let yielding = [("OMPI_MCA_mpi_yield_when_idle", "1")];
    for mpi in [OpenMpi4, OpenMpi5] {
        passes(mpi, "tests/mpi/pml/threads.c", &[], &yielding).assert_carried("shm", 7200);
    }
}

#[test]
fn sites_own_choice_of_provider_gives_way() {
    require!(OpenMpi4, OpenMpi5, Intel);
    for (mpi, name) in [
        (OpenMpi4, "OMPI_MCA_mtl_ofi_provider_include"),
        (OpenMpi5, "OMPI_MCA_mtl_ofi_provider_include"),
        (Intel, "I_MPI_OFI_PROVIDER"),
    ] {
        passes(mpi, WINDOWS, &[], &[(name, "psm2")]).assert_carried("shm", 20);
    }
}

const WINDOWS: &str = "tests/mpi/clients/windows.c";

fn one_sided_calls_are_the_providers(mpi: Mpi) {
    require!(mpi);
    assert_reached_memory(&passes(mpi, WINDOWS, &["unattended"], &[]), 6);
    let stats = passes(mpi, WINDOWS, &["unattended"], &crate::OVER_TCP);
    stats.assert_carried("tcp", 20);
    assert_reached_memory(&stats, 6);
}

#[test]
fn one_sided_calls_work_on_open_mpi_4() {
    require!(OpenMpi4);
    passes(OpenMpi4, WINDOWS, &[], &[]).assert_carried("shm", 100);
}

#[test]
fn one_sided_calls_are_the_providers_on_open_mpi_5() {
    one_sided_calls_are_the_providers(OpenMpi5);
}

#[test]
fn one_sided_calls_are_the_providers_on_mpich() {
    one_sided_calls_are_the_providers(Mpich);
}

#[test]
fn one_sided_calls_are_the_providers_on_intel_mpi() {
    one_sided_calls_are_the_providers(Intel);
}
