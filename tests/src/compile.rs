//! Compiles the C programs that tests run, with every warning an error.

use std::ffi::OsStr;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::{self, Command};
use std::thread;

use crate::places::target;
use crate::{Run, repository};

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
    fs::create_dir_all(&directory).unwrap();

    // Another test may be building or running the same program.
    let draft = directory.join(format!("{}-{:?}", process::id(), thread::current().id()));
    compiler.arg("-o").arg(&draft).run().succeeded();
    let program = directory.join(source.file_stem().unwrap());
    fs::rename(draft, &program).unwrap();
    program
}
