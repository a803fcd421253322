//! The fuzz target for all that parses bytes from the network. `make fuzz` builds and runs it.

// Only `instrument.sh` builds the libraries with their entry points for a fuzzer.
#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| match input {
    // A handshake takes a hundred times as long, so it gets fewer turns.
    [0..16, handshake @ ..] => halyard::check_handshake(handshake),
    [_, frames @ ..] => halyard_tcp::check_frames(frames),
    [] => {}
});

#[cfg(not(fuzzing))]
fn main() -> Result<(), &'static str> {
    Err("this build is not instrumented; use `make fuzz`")
}
