//! The C API, built against the install tree as a user would.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use halyard_tests::{Report, Run, Scratch, Stats, compile, halyard, repository, staged};

const RING: &str = "mq/capi/examples/ring.c";

fn pkg_config(arguments: &str) -> Vec<String> {
    let mut command = Command::new("pkg-config");
    command.env("PKG_CONFIG_PATH", staged("lib/pkgconfig")).args(arguments.split(' '));
    command.arg("halyard").run().succeeded().stdout.split_whitespace().map(String::from).collect()
}

fn link_shared(source: &str) -> PathBuf {
    let search = format!("-Wl,-rpath,{}", staged("lib").display());
    compile(Command::new("cc"), source, &[pkg_config("--cflags --libs"), vec![search]].concat())
}

fn run(ranks: usize, program: &Path, settings: &[(&str, &str)]) -> Report {
    let (mut command, stats) = (halyard(), Scratch::new());
    command.args(["run", "-n", &ranks.to_string()]).arg(program).envs(settings.iter().copied());
    let output = command.env("HALYARD_STATS", &*stats).run().succeeded();
    Report { output, stats: Stats::read(&stats) }
}

fn pass_on_two_ranks(program: &Path, settings: &[(&str, &str)]) -> Stats {
    let Report { output, stats } = run(2, program, settings);
    assert_eq!(output.stdout, "passed\npassed\n", "{output}");
    stats
}

fn assert_greets(ring: &Path, needs_library: bool) {
    let dynamic = Command::new("readelf").arg("--dynamic").arg(ring).run().succeeded();
    assert_eq!(dynamic.stdout.contains("[libhalyard.so.0]"), needs_library, "{dynamic}");
    let Report { output, stats } = run(3, ring, &[]);
    assert!(output.stdout.contains("rank 0 of 3 got \"hello from 2\""), "{output}");
    stats.assert_carried("shm", 3);
}

#[test]
fn example_runs_on_the_shared_library() {
    assert_greets(&link_shared(RING), true);
}

#[test]
fn example_runs_on_the_static_library() {
    let (archive, rest) =
        (pkg_config("--variable=archive"), pkg_config("--cflags --libs --static"));
    let flags = [archive, vec!["-Wl,--as-needed".into()], rest].concat();
    assert_greets(&compile(Command::new("cc"), RING, &flags), false);
}

#[test]
fn messages_go_by_every_call() {
    pass_on_two_ranks(&link_shared("tests/mpi/capi/messages.c"), &[]).assert_carried("shm", 1200);
}

#[test]
fn request_is_stored_before_another_thread_can_take_its_result() {
    Command::new(link_shared("tests/mpi/capi/handover.c")).run().succeeded();
}

#[test]
fn one_sided_calls_work_on_every_path() {
    let program = link_shared("tests/mpi/capi/one_sided.c");
    let operations = |stats: &Stats, path| stats.sum(&format!("/one_sided/{path}/operations"));
    let direct = pass_on_two_ranks(&program, &[]);
    assert!(operations(&direct, "mapped") > 1200, "{direct:?}");
    let served =
        pass_on_two_ranks(&program, &[("HALYARD_ONE_SIDED_MAP", "no"), ("HALYARD_SHM_CMA", "no")]);
    assert!(operations(&served, "served") > 900, "{served:?}");
}

#[test]
fn bad_handles_and_arguments_give_errors() {
    let output = Command::new(link_shared("tests/mpi/capi/misuse.c")).run().succeeded();
    assert_eq!(output.stdout, format!("passed {}\n", pkg_config("--modversion")[0]));
}

#[test]
fn header_is_strict_c99_and_cpp11() {
    for (compiler, language, standard) in [("cc", "c", "-std=c99"), ("c++", "c++", "-std=c++11")] {
        let mut compiler = Command::new(compiler);
        compiler.args([standard, "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"]);
        compiler.args(["-x", language]).arg(staged("include/halyard.h")).run().succeeded();
    }
}

#[test]
fn library_exports_exactly_what_its_headers_declare() {
    let headers = fs::read_dir(repository("mq/capi/include")).unwrap();
    let text: String =
        headers.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let declarations = text.lines().filter(|line| line.starts_with(['c', 'h']));
    let declared: BTreeSet<_> =
        declarations.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next()).collect();
    let exported = crate::exported_symbols(&staged("lib/libhalyard.so"));
    assert_eq!(declared, exported.lines().collect());
}
