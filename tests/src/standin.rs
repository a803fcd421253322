//! Builds the stand-ins for libcuda and libgdrapi, which `tests/standin/standin.h` describes.
//!
//! Each function gives a directory for `LD_LIBRARY_PATH`. They need `tools/setup/nvcc.sh`, for `cuda.h`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::{cached, compile, repository};

/// The flag by which a compiler finds `cuda.h`.
pub fn cuda_headers() -> String {
    format!("-isystem{}", cached("nvcc/cuda/include").display())
}

/// The directory with libcuda. Programs link to it by `-L` and `-lcuda`.
pub fn cuda() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| cuda_with(&[]))
}

/// The same, as an old driver that lacks `symbol`.
pub fn cuda_without(symbol: &str) -> PathBuf {
    cuda_with(&[format!("-D{symbol}=absent")])
}

/// The directory with libgdrapi, which needs that of [`cuda`] too.
pub fn gdrcopy() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    let flags = || [format!("-L{}", cuda().display()), "-lcuda".into()];
    BUILT.get_or_init(|| library("gdrapi.c", "libgdrapi.so.2", &flags()))
}

fn cuda_with(flags: &[String]) -> PathBuf {
    let source = |name| repository("tests/standin").join(name).display().to_string();
    let common = [source("memory.c"), source("stream.c"), cuda_headers()];
    library("driver.c", "libcuda.so.1", &[&common, flags].concat())
}

fn library(source: &str, name: &str, flags: &[String]) -> PathBuf {
    let shared = ["-shared", "-fPIC", "-O1", &format!("-Wl,-z,nodelete,-soname,{name}")];
    let flags = [flags, &shared.map(String::from)].concat();
    let built = compile(Command::new("cc"), &format!("tests/standin/{source}"), &flags);
    let directory = built.parent().unwrap();
    for name in [name, name.rsplit_once('.').unwrap().0] {
        // Another test may have made the link.
        _ = symlink(built.file_name().unwrap(), directory.join(name));
    }
    fs::canonicalize(directory).unwrap()
}
