//! Names the C library as it is installed, and keeps it loaded for its threads' destructors.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::metadata=include={}/include", std::env::var("CARGO_MANIFEST_DIR").unwrap());
    // Unlike `rustc-cdylib-link-arg`, this does not reach the libraries of crates that use this one.
    println!("cargo::rustc-link-arg=-Wl,-soname,libhalyard_device.so.0,-z,nodelete");
}
