//! Building from a git URL. What is built is the last commit, not the working tree.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use halyard_tests::{Run, Scratch, repository, skip};

use crate::{
    BUILD_TIME, assert_runs_mpi_without_the_checkout, building, namespace_obstacle, shell,
};

/// One place for these builds, so that they share their dependencies.
fn target() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("from-git")
}

/// The URL of a copy of the repository with one branch, at this commit. `None` outside git.
static URL: LazyLock<Option<String>> = LazyLock::new(|| {
    let origin = Path::new(env!("CARGO_TARGET_TMPDIR")).join("origin");
    repository(".git").exists().then(|| {
        _ = fs::remove_dir_all(&origin);
        fs::create_dir(&origin).unwrap();
        // An export, since Cargo cannot fetch from the shallow clone that CI may have.
        let export = format!("git -C '{}' archive HEAD | tar x", repository("").display());
        // The user's own settings may ignore files, run hooks or ask for a signature.
        let plain = "export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1";
        let commit = "git -c user.name=test -c user.email=test@localhost commit -qm Export";
        shell(&origin, &format!("{export} && {plain} && git init -q && git add -Af && {commit}"));
        format!("file://{}", origin.display())
    })
});

#[test]
fn fresh_clone_runs_and_installs() {
    let Some(url) = &*URL else { skip!("this is not a git checkout") };
    if let Some(obstacle) = namespace_obstacle() {
        skip!("{obstacle}");
    }
    let scratch = Scratch::new();
    shell(&scratch, &format!("git clone -q '{url}' clone"));
    let make = |goal: &str| {
        let mut make = building("make", &target());
        make.current_dir(scratch.join("clone")).arg(goal).env("PREFIX", scratch.join("prefix"));
        // These serve an MPI job. The source tarball's test builds the rest from the same files.
        make.arg("PARTS=cli ompi ofi").run_within(BUILD_TIME).succeeded()
    };
    let tour = make("run");
    assert!(tour.stderr.contains("shm carried"), "{tour}");
    make("install");
    fs::remove_dir_all(scratch.join("clone")).unwrap();
    assert_runs_mpi_without_the_checkout(&scratch.join("prefix"));
}

#[test]
fn crate_outside_the_workspace_depends_on_the_library() {
    let Some(url) = &*URL else { skip!("this is not a git checkout") };
    let project = Scratch::new();
    let manifest = format!(
        "[package]\nname = 'outside'\nedition = '2024'\n\n\
         [dependencies]\nhalyard-mq.git = '{url}'\nhalyard-bootstrap.git = '{url}'\n"
    );
    fs::write(project.join("Cargo.toml"), manifest).unwrap();
    fs::create_dir(project.join("src")).unwrap();
    fs::copy(repository("mq/core/examples/ring.rs"), project.join("src/main.rs")).unwrap();
    // The same versions, so that what the other tests built serves here too.
    fs::copy(repository("Cargo.lock"), project.join("Cargo.lock")).unwrap();
    let mut cargo = building(env!("CARGO"), &target());
    cargo.arg("build").current_dir(&*project).run_within(BUILD_TIME).succeeded();

    let mut ring = halyard_tests::halyard();
    let output =
        ring.args(["run", "-n", "3"]).arg(target().join("debug/outside")).run().succeeded();
    assert!(output.stdout.contains("hops among 3 ranks"), "{output}");
}

#[test]
fn cargo_install_gives_a_working_benchmark() {
    let Some(url) = &*URL else { skip!("this is not a git checkout") };
    let root = Scratch::new();
    let mut cargo = building(env!("CARGO"), &target());
    cargo.args(["install", "--debug", "--locked", "--git", url, "halyard-cli", "--root"]);
    cargo.arg(&*root).current_dir(&*root).run_within(BUILD_TIME).succeeded();

    let mut bench = Command::new(root.join("bin/halyard"));
    let output = bench.args(["bench", "--sizes", "8", "--tests", "latency"]).run().succeeded();
    assert!(output.stdout.contains("8 B") && output.stdout.contains(" us"), "{output}");
}
