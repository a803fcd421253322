//! Generates the headers and the exported functions from `api.table`.

mod entries;
mod headers;
mod table;

use std::path::PathBuf;
use std::{env, fs};

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let table = table::Table::parse(include_str!("../api.table"));
    let files = [
        ("shmem.h", headers::c(&table)),
        ("pshmem.h", headers::profiling(&table)),
        ("shmem.fh", headers::fortran(&table)),
        ("constants.rs", entries::constants(&table)),
        ("entries.rs", entries::functions(&table)),
    ];
    for (name, text) in files {
        fs::write(out.join(name), text).expect("OUT_DIR is writable");
    }

    println!("cargo::rerun-if-changed=src/long_double.c");
    cc::Build::new().file("src/long_double.c").flag("-fvisibility=hidden").compile("long_double");

    // A `pshmem_` name must reach our function, not a profiler's; and an exit handler lives here.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic-functions,-z,nodelete");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libhalyard_shmem.so");
}
