//! The `lint` suite: formatters and linters over the whole tree, tests included.

use std::ffi::OsStr;
use std::process::Command;
use std::time::Duration;

use halyard_tests::{Run, cached, repository, skip};

fn at_root(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(repository(""));
    command
}

fn cargo(arguments: &str) {
    let mut cargo = at_root(env!("CARGO"));
    cargo.args(arguments.split(' ')).env("RUSTDOCFLAGS", "-D warnings");
    cargo.run_within(Duration::from_secs(1800)).succeeded();
}

/// The files that match `patterns`, or none outside a git checkout.
fn tracked(patterns: &[&str]) -> Option<Vec<String>> {
    let listing = at_root("git").arg("ls-files").args(patterns).run();
    listing.status.success().then(|| listing.stdout.lines().map(String::from).collect())
}

#[test]
fn rust_is_formatted() {
    cargo("fmt --all --check");
}

#[test]
fn clippy_finds_nothing() {
    cargo("clippy --quiet --workspace --all-targets -- -D warnings");
}

#[test]
fn documentation_builds_without_warnings() {
    cargo("doc --quiet --workspace --no-deps");
}

#[test]
fn shellcheck_finds_nothing() {
    let Some(files) = tracked(&[]) else { skip!("this is not a git checkout") };
    let is_script = |file: &&String| {
        let text = std::fs::read_to_string(repository(file)).unwrap_or_default();
        let first = text.lines().next().unwrap_or_default();
        file.ends_with(".sh") || first.starts_with("#!") && first.ends_with("sh")
    };
    at_root("shellcheck").args(files.iter().filter(is_script)).run().succeeded();
}

#[test]
fn ruff_finds_nothing() {
    for check in [&["check"][..], &["format", "--check"]] {
        at_root(cached("python-lint/bin/ruff")).args(check).arg("--no-cache").run().succeeded();
    }
}

#[test]
fn mypy_finds_nothing() {
    let Some(files) = tracked(&["*.py", ":!tests"]) else { skip!("this is not a git checkout") };
    let mut mypy = at_root(cached("python-lint/bin/mypy"));
    // Reading PyTorch's types would take a minute.
    mypy.args(["--strict", "--ignore-missing-imports", "--cache-dir=target/mypy"]);
    mypy.args(files).run().succeeded();
}

#[test]
fn readme_lists_every_page() {
    let Some(pages) = tracked(&["docs/*.md"]) else { skip!("this is not a git checkout") };
    let readme = std::fs::read_to_string(repository("README.md")).unwrap();
    let missing: Vec<_> = pages.iter().filter(|page| !readme.contains(*page)).collect();
    assert!(missing.is_empty(), "README.md does not link to {missing:?}");
}
