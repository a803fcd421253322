//! Programs that others built against the real library.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use halyard_tests::Mpi::{Intel, OpenMpi4};
use halyard_tests::workloads::{imb, mpi4py};
use halyard_tests::{Run, Via, refuse, require, skip, staged};
use nix::unistd::geteuid;

use crate::{program, require_psm2, run};

/// The names that start with `psm2_` in one of a file's dynamic symbol tables, with their versions.
fn symbols(file: &Path, which: &str) -> BTreeSet<String> {
    let listing = Command::new("nm").args(["-D", "-j", which]).arg(file).run().succeeded().stdout;
    let names = listing.lines().filter(|name| name.starts_with("psm2_"));
    names.map(|name| name.replace("@@", "@")).collect()
}

fn exported() -> BTreeSet<String> {
    symbols(&staged("lib/halyard/psm2/libpsm2.so.2"), "--defined-only")
}

#[test]
fn library_exports_exactly_what_the_headers_declare() {
    require_psm2!();
    let mut preprocess = Command::new("cc");
    preprocess.args("-E -P -include psm2_mq.h /usr/include/psm2_am.h".split(' '));
    let text = preprocess.run().succeeded().stdout;
    let before_parenthesis =
        text.split('(').filter_map(|part| part.rsplit([' ', '\n', '*']).next());
    let functions =
        before_parenthesis.filter(|name| name.starts_with("psm2_") && !name.ends_with("_t"));
    assert_eq!(
        functions.map(|name| format!("{name}@PSM2_1.0")).collect::<BTreeSet<_>>(),
        exported()
    );
}

#[test]
fn library_has_all_that_its_three_clients_import() {
    require_psm2!();
    require!(OpenMpi4, Intel);
    let system = Path::new("/usr/lib/x86_64-linux-gnu");
    for client in [
        system.join("openmpi/lib/openmpi3/mca_mtl_psm2.so"),
        system.join("libfabric.so.1"),
        Intel.prefix().join("lib/libpsmx2-fi.so"),
    ] {
        let imported = symbols(&client, "--undefined-only");
        assert!(imported.len() > 20 && imported.is_subset(&exported()), "{client:?}: {imported:?}");
    }
}

#[test]
fn mpi4py_suite_passes_on_open_mpi() {
    require_psm2!();
    require!(OpenMpi4);
    // These fail on the real library too, in Open MPI's own layers.
    let exclusions = ["-x", "*Bottom*", "-x", "*.testTestSomeRecv"];
    // Open MPI's launcher hangs now and then among that module's hundred spawns, on ob1 too.
    let arguments = [&exclusions[..], &["-e", "test_spawn"]].concat();
    mpi4py(OpenMpi4.job(Via::Psm2, 2), &arguments, 1950).stats.assert_carried("shm", 50_000);
}

#[test]
fn imb_runs_on_intel_mpi() {
    require_psm2!();
    require!(Intel);
    let report = imb(Intel.job(Via::Psm2, 2), "IMB-MPI1", &["-iter", "3", "-msglog", "17:18"], 19);
    report.stats.assert_carried("shm", 500);
}

#[test]
fn fi_pingpong_runs_on_the_psm2_provider() {
    require_psm2!();
    // In a network of its own, where its fixed port is free.
    let script = "ip link set lo up; \"$@\" & until ss -ltn | grep -q 47592; do sleep 0.05; done
        \"$@\" 127.0.0.1 && wait $!";
    for (mode, size) in [("msg", "64"), ("tagged", "200000")] {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net"]).arg(staged("bin/halyard"));
        command.args(["exec", "--via", "psm2", "--", "sh", "-c", script, "sh", "fi_pingpong"]);
        command.args(["-p", "psm2", "-e", "rdm", "-c", "-I", "20", "-m", mode, "-S", size]);
        run(command.env("FI_PSM2_NAME_SERVER", "0")).succeeded().stats.assert_carried("shm", 40);
    }
}

#[test]
fn job_keeps_the_real_devices_and_the_machine_gets_no_adapter() {
    require_psm2!();
    if fs::exists("/dev/hfi1_0").unwrap() {
        skip!("this machine has a real adapter");
    }
    let script =
        "stat -Lc '%n %F %t %T' /dev/* /sys/class/*/ /sys/class/net/*/mtu | grep -v /dev/std
        script -qc 'echo a terminal' /dev/null; id -u";
    let outside = Command::new("sh").args(["-c", script]).run().succeeded().stdout;
    // Without root's right to mount, so that it takes a user namespace.
    let mut inside = Command::new("setpriv");
    inside.args(geteuid().is_root().then_some("--bounding-set=-sys_admin"));
    inside.arg(staged("bin/halyard")).args(["with-adapter", "sh", "-c", script]);
    let inside = inside.run().succeeded().stdout;
    let added: Vec<_> = inside.lines().filter(|line| !outside.contains(line)).collect();
    let lost: Vec<_> = outside.lines().filter(|line| !inside.contains(line)).collect();
    assert!(lost.is_empty(), "{lost:?}");
    assert!(added[0].starts_with("/dev/hfi1_0") && added.len() <= 2, "{added:?}");
    assert!(outside.contains("a terminal") && !fs::exists("/dev/hfi1_0").unwrap());
}

#[test]
fn refused_namespace_stops_an_mpi_but_not_a_plain_program() {
    require_psm2!();
    require!(OpenMpi4);
    let life = program("life");
    refuse(&[libc::SYS_unshare]);
    let refusal = "namespace for a placeholder was refused";
    OpenMpi4.job(Via::Psm2, 2).run("true", &[]).output.failed_with(refusal);
    let report = run(crate::on_halyard().arg(life).arg("reconnection")).succeeded();
    assert!(report.output.stderr.contains(refusal), "{}", report.output);
    report.stats.assert_carried("shm", 4);
}
