//! libfabric unloads its providers at exit, when a service thread may still be running our code.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
