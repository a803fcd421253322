//! Compiles the C programs that tests run, with every warning an error.

use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs, thread};

use crate::places::target;
use crate::{Run, repository, staged};

/// The flags that give a program the staged headers and the staged library `name`.
pub fn linking(name: &str) -> [String; 4] {
    let (include, lib) = (staged("include"), staged("lib"));
    let (include, lib) = (include.display(), lib.display());
    [format!("-I{include}"), format!("-L{lib}"), format!("-Wl,-rpath,{lib}"), format!("-l{name}")]
}

/// Builds `source`, a path in the repository, with `compiler`, and returns the program.
/// `flags` follow the source, so they may name libraries and more sources.
pub fn compile(mut compiler: Command, source: &str, flags: &[impl AsRef<OsStr>]) -> PathBuf {
    // A host compiler builds CUDA sources for CPU threads.
    let language = if source.ends_with(".cu") { "-std=c++17 -xc++" } else { "-std=gnu11" };
    let source = repository(source);
    compiler.args(language.split(' '));
    compiler.args(["-O2", "-g", "-pthread", "-Wall", "-Wextra", "-Werror"]);
    compiler.arg(&source).args(flags);

    let mut recipe = DefaultHasher::new();
    format!("{compiler:?}").hash(&mut recipe);
    let directory = target("programs").join(format!("{:016x}", recipe.finish()));
    let program = directory.join(source.file_stem().unwrap());
    if is_of_this_run(&program) {
        return program;
    }
    fs::create_dir_all(&directory).unwrap();

    // Another test may be building or running the same program.
    let draft = directory.join(format!("{}-{:?}", process::id(), thread::current().id()));
    compiler.arg("-o").arg(&draft).run().succeeded();
    fs::rename(draft, &program).unwrap();
    program
}

/// Whether `file` was written since `make test` began, and so from today's sources.
fn is_of_this_run(file: &Path) -> bool {
    let start = env::var("SUITES_BEGAN").ok().and_then(|seconds| seconds.parse().ok());
    start.is_some_and(|start| file.metadata().is_ok_and(|file| file.mtime() > start))
}
