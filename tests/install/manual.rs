//! The manual's commands and examples. A comment on the line before a block says how it is tried:
//!
//! | comment | meaning |
//! |---|---|
//! | none | a `sh` block is run; a `text` block is not code |
//! | `file: NAME` | it is written to that file, for the page's commands to build |
//! | `from: PATH` | its lines stand in that source, which another test runs |
//! | `not run: WHY` | it needs what a test does not have |

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use halyard_tests::{Mpi, Run, Scratch, compile, linking, repository, staged};

fn pages() -> Vec<PathBuf> {
    let files = fs::read_dir(repository("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = files.filter(|file| file.extension().is_some_and(|it| it == "md"));
    pages.chain([repository("README.md")]).collect()
}

/// A folder with the programs and sources that the pages speak of.
fn workbench() -> Scratch {
    let bench = Scratch::new();
    fs::copy(Mpi::OpenMpi4.compile("tools/tour.c"), bench.join("app")).unwrap();
    let ring = "mq/capi/examples/ring.c";
    fs::copy(repository(ring), bench.join("ring.c")).unwrap();
    fs::copy(compile(Command::new("cc"), ring, &linking("halyard")), bench.join("ring")).unwrap();
    bench
}

/// What the script printed, if it failed or its MPI job bypassed Halyard.
fn failure(bench: &Path, script: &str) -> Option<String> {
    let mut bash = Command::new("bash");
    bash.args(["-euxo", "pipefail", "-c", script]).current_dir(bench).env("PREFIX", staged(""));
    bash.env("PATH", format!("{}:{}", staged("bin").display(), env::var("PATH").unwrap()));
    bash.env("PKG_CONFIG_PATH", staged("lib/pkgconfig"));
    bash.env("OMPI_MCA_rmaps_base_oversubscribe", "1");
    let output = Mpi::OpenMpi4.activate(&mut bash).run();
    let failed = !output.status.success() || output.stderr.contains("make mpirun pass over");
    failed.then(|| output.to_string())
}

#[test]
fn commands_run_and_examples_are_real() {
    let (bench, mut scripts, mut untried) = (workbench(), 0, Vec::new());
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        let parts = Vec::from_iter(text.split("\n```"));
        for pair in parts.chunks_exact(2) {
            let (language, block) = pair[1].split_once('\n').unwrap();
            let comment = pair[0].trim_end().lines().last().unwrap_or_default();
            let comment = comment.strip_prefix("<!-- ").and_then(|it| it.strip_suffix(" -->"));
            match (comment.and_then(|it| it.split_once(": ")), language) {
                (Some(("not run", _)), _) | (None, "text" | "") => {}
                (Some(("file", name)), _) => {
                    fs::write(bench.join(name), format!("{block}\n")).unwrap()
                }
                (Some(("from", path)), _) => {
                    let source = fs::read_to_string(repository(path)).unwrap();
                    let strays = block.lines().filter(|line| !source.contains(line.trim()));
                    untried.extend(strays.map(|line| format!("not in {path}: {line}")));
                }
                (None, "sh") => {
                    untried.extend(failure(&bench, block));
                    scripts += 1;
                }
                _ => untried.push(format!("{}: nothing tries {block}", page.display())),
            }
        }
    }
    assert!(untried.is_empty() && scripts > 5, "{}", untried.join("\n"));
}

#[test]
fn links_lead_to_files() {
    let mut broken = Vec::new();
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next());
        let local = links.filter(|link| !link.contains("://"));
        let missing = local.filter(|link| !page.with_file_name(link).exists());
        broken.extend(missing.map(|link| format!("{}: {link}", page.display())));
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
