//! `make install`, and the three files of `make dist`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use halyard_tests::{Run, Scratch, repository, skip, staged};

use crate::{
    BUILD_TIME, assert_runs_mpi_without_the_checkout, building, namespace_obstacle, shell,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What `make dist` makes of the staged tree.
static DIST: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dist");
    _ = fs::remove_dir_all(&folder);
    let mut dist = Command::new(repository("tools/dist.sh"));
    dist.arg(staged("")).arg(&folder).run_within(BUILD_TIME).succeeded();
    folder
});

#[test]
fn binary_tarball_runs_an_mpi_job_and_links_a_c_program() {
    if let Some(obstacle) = namespace_obstacle() {
        skip!("{obstacle}");
    }
    let (scratch, name) =
        (Scratch::new(), format!("halyard-{VERSION}-linux-{}", env::consts::ARCH));
    shell(&scratch, &format!("tar xzf '{}/{name}.tar.gz'", DIST.display()));
    let prefix = scratch.join(name);
    assert_runs_mpi_without_the_checkout(&prefix);

    fs::copy(repository("mq/capi/examples/ring.c"), prefix.join("ring.c")).unwrap();
    let script = "export PKG_CONFIG_PATH=$PWD/lib/pkgconfig LD_LIBRARY_PATH=$PWD/lib && \
        cc ring.c $(pkg-config --cflags --libs halyard) -o ring && bin/halyard run -n 2 ./ring";
    assert!(shell(&prefix, script).stdout.contains("rank 0 of 2 got \"hello from 1\""));
}

#[test]
fn debian_package_installs_runs_an_mpi_job_and_goes_without_a_trace() {
    if let Some(obstacle) = namespace_obstacle() {
        skip!("{obstacle}");
    }
    if !Path::new("/usr/bin/dpkg").exists() {
        skip!("this system has no dpkg");
    }
    let root = Scratch::new();
    // The root is empty, so libc is not known there.
    let dpkg =
        "PATH=$PATH:/usr/sbin:/sbin dpkg --root=. --log=log --force-not-root --force-depends";
    shell(&root, "mkdir -p var/lib/dpkg/updates var/lib/dpkg/info && touch var/lib/dpkg/status");
    shell(&root, &format!("{dpkg} --install '{}'/halyard_{VERSION}_*.deb", DIST.display()));
    assert_runs_mpi_without_the_checkout(&root.join("usr"));
    shell(&root, &format!("{dpkg} --purge halyard"));
    assert!(!root.join("usr").exists());
}

#[test]
fn packages_of_a_private_tree_are_open_to_every_user() {
    let script = format!(
        "umask 077 && chmod g+s . && mkdir -p tree/bin && \
         echo 'echo halyard 1' >tree/bin/halyard && chmod u+x tree/bin/halyard && \
         CARGO=true '{}' tree . >/dev/null && \
         tar tvzf halyard-1-linux-*.tar.gz && \
         if command -v dpkg-deb >/dev/null; then dpkg-deb --contents *.deb; fi",
        repository("tools/dist.sh").display()
    );
    let listing = shell(&Scratch::new(), &script).stdout;
    assert!(listing.contains("bin/halyard"), "{listing}");
    for line in listing.lines() {
        assert!(["rwxr-xr-x", "rw-r--r--"].contains(&&line[1..10]), "{line}");
    }
}

#[test]
fn source_tarball_builds_offline_without_root_and_honours_destdir() {
    if let Some(obstacle) = namespace_obstacle() {
        skip!("{obstacle}");
    }
    let scratch = Scratch::new();
    shell(&scratch, &format!("tar xzf '{}/halyard-{VERSION}.tar.gz'", DIST.display()));
    let (sources, toolchain) =
        (scratch.join(format!("halyard-{VERSION}")), Path::new(env!("CARGO")).parent().unwrap());
    let mut make = building("unshare", &sources.join("target"));
    make.args(["--map-user=1000", "--map-group=1000", "--net", "make", "install"]);
    make.arg("PREFIX=/opt/halyard").arg(format!("DESTDIR={}/package", scratch.display()));
    make.env("PATH", format!("{}:{}", toolchain.display(), env::var("PATH").unwrap()));
    make.env("CARGO_HOME", scratch.join("no-registry")).current_dir(&sources);
    make.run_within(BUILD_TIME).succeeded();

    fs::remove_dir_all(sources).unwrap();
    let prefix = scratch.join("package/opt/halyard");
    let listing = |tree: &Path| shell(tree, "find . ! -type d | sort").stdout;
    let (built, expected) = (listing(&prefix), listing(&staged("")));
    assert!(built.lines().all(|file| expected.contains(file)), "{built}");
    assert_runs_mpi_without_the_checkout(&prefix);
}

#[test]
fn ordinary_user_is_given_the_command_that_installs_what_is_missing() {
    if let Some(obstacle) = namespace_obstacle() {
        skip!("{obstacle}");
    }
    if !Path::new("/usr/bin/dpkg-query").exists() {
        skip!("this system has no dpkg");
    }
    let mut setup = Command::new("unshare");
    setup.args(["--map-user=1000", "--net", "bash", "-c", r#". "$0"; need_apt bash absent-one"#]);
    let output = setup.arg(repository("tools/setup/common.sh")).run();
    output.failed_with("sudo apt-get update && sudo apt-get install -y absent-one\n");
}
