//! The libfabric provider, called directly on each libfabric that the MPIs bring.

use std::fs;
use std::path::Path;
use std::process::Command;

use halyard_tests::{Mpi, Run, Scratch, Stats, compile, repository, require, staged};

const GROUPS: [&str; 5] = ["objects", "messages", "memory", "waits", "faults"];

/// Runs every test of these `groups` on the libfabric in `libraries`, or else the system's.
fn pass(groups: &[&str], libraries: Option<&Path>, settings: &[(&str, &str)]) -> Stats {
    let source = |group| repository(&format!("tests/mpi/provider/{group}.c"));
    let sources: Vec<_> = groups.iter().map(source).collect();
    let text: String = sources.iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    let flags = [sources, vec!["-lfabric".into()]].concat();
    let mut rig = Command::new(compile(Command::new("cc"), "tests/mpi/provider/rig.c", &flags));
    let stats = Scratch::new();
    rig.env("FI_PROVIDER_PATH", staged("lib/halyard/libfabric")).env("FI_PROVIDER", "halyard");
    rig.envs(libraries.map(|path| ("LD_LIBRARY_PATH", path))).envs(settings.iter().copied());
    let output = rig.env("HALYARD_STATS", &*stats).run().succeeded();
    assert_eq!(output.stdout.matches("passed: ").count(), text.matches("\nTEST(").count());
    Stats::read(&stats)
}

#[test]
fn calls_and_faults_behave_on_the_systems_libfabric() {
    pass(&GROUPS, None, &[]).assert_carried("shm", 1_000_000);
}

#[test]
fn calls_behave_on_libfabric_2() {
    require!(Mpi::OpenMpi5);
    pass(&GROUPS[..4], Some(&Mpi::OpenMpi5.prefix().join("lib")), &[]).assert_carried("shm", 100);
}

#[test]
fn calls_behave_without_cross_memory_attach() {
    let stats = pass(&GROUPS[1..4], None, &[("HALYARD_SHM_CMA", "no")]);
    assert_eq!(stats.sum("/one_sided/cross_memory/operations"), 0);
    assert!(stats.sum("/rendezvous/bytes_streamed") > 0, "{stats:?}");
}

#[test]
fn calls_behave_over_tcp() {
    pass(&GROUPS[1..4], None, &crate::OVER_TCP).assert_carried("tcp", 100);
}

#[test]
fn library_exports_only_its_entry_point() {
    let library = staged("lib/halyard/libfabric/libhalyard-fi.so");
    assert_eq!(crate::exported_symbols(&library), "fi_prov_ini\n");
}
