//! Installed programs and libraries. The guest cannot write to the tree, so `make` compiles the jobs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use halyard_tests::{Mpi, Run, Scratch, Stats, Via, halyard, staged};

use crate::rails::{Meter, need_guest};

const SETTINGS: [(&str, &str); 4] = [
    ("HALYARD_BACKENDS", "self,verbs"),
    ("HALYARD_TCP_INTERFACES", "lo"),
    ("HALYARD_RDMA_DEVICES", "rxe0,rxe1"),
    ("HALYARD_RDMA_RANK_MAP", "rxe1,rxe0"),
];

#[test]
fn mpi_job_has_a_device_for_each_rank() {
    need_guest!();
    let packets = ["rxe0", "rxe1"].map(Meter::packets);
    let job = SETTINGS.iter().fold(Mpi::OpenMpi4.job(Via::Pml, 2), |job, it| job.env(it.0, it.1));
    // Open MPI's own transports would spend seconds on probing the devices.
    let job = job.options(&[
        "--mca",
        "btl",
        "self",
        "--mca",
        "mtl",
        "^ofi,psm,psm2",
        "--mca",
        "osc",
        "^ucx",
    ]);
    let report = job.run(staged("../tour"), &[]).succeeded();
    report.stats.assert_carried("verbs", 600);
    assert_eq!(report.stats.sum("/rendezvous/bytes_streamed"), 0);
    packets.iter().for_each(|packets| packets.assert_carried(20 << 20));
}

#[test]
fn openshmem_job_puts_and_gets_natively() {
    need_guest!();
    let (packets, stats, mut job) = (Meter::packets("rxe0"), Scratch::new(), halyard());
    job.args(["run", "-n", "2"]).arg(staged("../shmem-transfers")).envs(SETTINGS);
    job.env("HALYARD_STATS", &*stats).env("SHMEM_SYMMETRIC_SIZE", "32M").run().succeeded();
    let stats = Stats::read(&stats);
    assert!(stats.sum("/one_sided/native/operations") >= 200, "{stats:?}");
    packets.assert_reached(100);
}

fn libraries(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let is_library = |path: &PathBuf| path.file_name().unwrap().to_string_lossy().contains(".so");
    paths
        .flat_map(|it| if it.is_dir() { libraries(&it) } else { vec![it] })
        .filter(is_library)
        .collect()
}

#[test]
fn nothing_installed_needs_an_rdma_library_to_load() {
    let files = libraries(&staged("lib"));
    assert!(files.iter().any(|file| file.ends_with("libhalyard_backend_verbs.so")));
    let listing = Command::new("readelf")
        .arg("--dynamic")
        .args(files)
        .arg(staged("bin/halyard"))
        .run()
        .succeeded();
    let needed: Vec<_> = listing.stdout.lines().filter(|line| line.contains("(NEEDED)")).collect();
    let is_rdma =
        |line: &&str| ["ibverbs", "rdmacm", "mlx5"].iter().any(|name| line.contains(name));
    assert!(!needed.is_empty() && !needed.iter().any(is_rdma), "{listing}");
}

/// `tests/cuda/main.c` says what the words mean.
#[test]
fn gpu_buffers_go_through_the_nic_or_else_fall_to_bounce_buffers() {
    need_guest!();
    let run = |words: &str, audit: Option<PathBuf>| {
        let search = std::env::join_paths([staged("../cuda"), staged("lib")]).unwrap();
        let mut job = halyard();
        job.args(["run", "-n", "2"]).arg(staged("../cuda/transfers")).args(words.split(' '));
        job.envs(SETTINGS).env("LD_LIBRARY_PATH", search).envs(audit.map(|it| ("LD_AUDIT", it)));
        job.run().succeeded()
    };
    run("few_pairs +rdma_bytes -rdma_refused atomics", Some(staged("../dma_buf.so")));
    let output = run("few_pairs +rdma_refused -rdma_bytes atomics", None);
    assert!(output.stderr.contains("GPUDirect RDMA failed"), "{output}");
}
