//! Each component serves the one build of Open MPI that it was made for.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use halyard_tests::{Mpi, Run, Scratch, Stats, halyard, repository, require, staged};

use super::{MPI, job};

const TOUR: &str = "tools/tour.c";
const REFUSAL: &str = "built for another Open MPI";

/// The directory of the staged component for [`MPI`], which is named by its build id.
fn component_directory() -> PathBuf {
    let mut env = halyard();
    env.args(["env", "--via", "pml", "--mpi"]).arg(MPI.tool("mpiexec"));
    let printed = env.run().succeeded().stdout;
    let builds = fs::read_dir(staged("lib/halyard/openmpi")).unwrap();
    let mut builds = builds.map(|entry| entry.unwrap().path());
    builds.find(|path| printed.contains(path.file_name().unwrap().to_str().unwrap())).unwrap()
}

/// The prefix of a second build of [`MPI`]: a copy of `libmpi` with another build id, and tools
/// that lead to it.
fn twin() -> Scratch {
    let id = component_directory().file_name().unwrap().to_str().unwrap().to_owned();
    let pairs = (0..id.len()).step_by(2);
    let id: Vec<_> = pairs.map(|at| u8::from_str_radix(&id[at..at + 2], 16).unwrap()).collect();
    let linked = Command::new("ldd").arg(MPI.compile(TOUR)).run().succeeded().stdout;
    let library = linked.split_whitespace().find(|word| word.contains("/libmpi.so")).unwrap();
    let mut bytes = fs::read(library).unwrap();
    let at = bytes.windows(id.len()).position(|window| window == id).unwrap();
    bytes[at] ^= 1;

    let (prefix, name) = (Scratch::new(), Path::new(library).file_name().unwrap());
    let (bin, lib) = (prefix.join("bin"), prefix.join("lib"));
    [&bin, &lib].map(fs::create_dir).into_iter().for_each(Result::unwrap);
    fs::write(lib.join(name), bytes).unwrap();
    symlink(name, lib.join("libmpi.so")).unwrap();
    let lib = lib.display();
    for (tool, first) in [
        ("mpicc", format!("[ \"$1\" != --showme:libdirs ] || exec echo {lib}")),
        ("ompi_info", format!("echo path:libdir:{lib}")),
        ("mpiexec", format!("export LD_LIBRARY_PATH={lib}")),
    ] {
        let script = format!("#!/bin/sh\n{first}\nexec {} \"$@\"\n", MPI.tool(tool).display());
        fs::write(bin.join(tool), script).unwrap();
        fs::set_permissions(bin.join(tool), fs::Permissions::from_mode(0o755)).unwrap();
    }
    prefix
}

/// Cargo's directory for the profile that was staged.
fn staged_profile() -> PathBuf {
    let command = fs::read(staged("bin/halyard")).unwrap();
    let mut profiles = fs::read_dir(staged("..")).unwrap().map(|entry| entry.unwrap().path());
    profiles.find(|built| fs::read(built.join("halyard")).is_ok_and(|own| own == command)).unwrap()
}

#[test]
fn components_for_two_builds_share_one_install() {
    require!(MPI);
    let (twin, tree, tour) = (twin(), Scratch::new(), MPI.compile(TOUR));
    let install = |goals: &[&str], open_mpi: &Path| {
        let places = [("PREFIX", &*tree), ("OPEN_MPI", open_mpi), ("BUILT", &staged_profile())];
        let mut make = Command::new("make");
        make.args(places.map(|(name, path)| format!("{name}={}", path.display())));
        make.current_dir(repository("")).args(goals).run().succeeded();
    };
    let launch = |launcher: &Path| {
        let (mut exec, stats) = (Command::new(tree.join("bin/halyard")), Scratch::new());
        exec.args(["exec", "--via", "pml", "--"]).arg(launcher).args([
            "--oversubscribe",
            "-n",
            "2",
        ]);
        let output = MPI.activate(&mut exec).env("HALYARD_STATS", &*stats).arg(&tour).run();
        (output, Stats::read(&stats))
    };
    let launchers = [MPI.tool("mpiexec"), twin.join("bin/mpiexec")];
    install(&["install-cli", "install-ompi"], &MPI.prefix());
    launch(&launchers[1]).0.failed_with("no pml component for this build");
    install(&["install-ompi"], &twin);
    for launcher in launchers {
        let (output, stats) = launch(&launcher);
        assert!(!output.succeeded().complaints().contains("halyard"));
        stats.assert_carried("shm", 600);
    }
}

#[test]
fn another_build_of_the_same_version_is_refused() {
    require!(MPI);
    let twin = twin();
    let job = job(1).options(&["-x", &format!("LD_LIBRARY_PATH={}/lib", twin.display())]);
    job.run(MPI.compile(TOUR), &[]).output.failed_with(REFUSAL);
}

#[test]
fn another_version_is_refused() {
    let other = Mpi::OpenMpi5;
    require!(MPI, other);
    let mut alone = Command::new(other.compile(TOUR));
    other.activate(&mut alone).env("OMPI_MCA_pml", "halyard");
    let (ours, own) = (component_directory(), other.prefix().join("lib/openmpi"));
    alone.env("OMPI_MCA_mca_base_component_path", format!("{}:{}", ours.display(), own.display()));
    alone.run().failed_with(REFUSAL);
}

#[test]
fn open_mpi_5_gets_no_component_and_is_told_of_the_provider() {
    require!(Mpi::OpenMpi5);
    let (mut build, output) =
        (Command::new(repository("mq/ompi/build-component.sh")), Scratch::new());
    let said = build.arg(Mpi::OpenMpi5.prefix()).arg("unused.a").arg(&*output).run().succeeded();
    assert!(said.stdout.is_empty() && said.stderr.contains("libfabric provider"), "{said}");
}

#[test]
fn component_exports_only_its_own_symbol() {
    require!(MPI);
    let symbols = crate::exported_symbols(&component_directory().join("mca_pml_halyard.so"));
    assert_eq!(symbols.trim(), "mca_pml_halyard_component");
}
