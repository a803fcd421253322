//! Gives the shared library the name under which it is installed.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // It stays loaded, since Rust leaves destructors with the threads that called it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libhalyard.so.0,-z,nodelete");
}
