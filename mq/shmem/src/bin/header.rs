//! Prints the generated header that its argument names, for `make install`.

use std::process::ExitCode;

macro_rules! generated {
    ($($name:literal),*) => { [$(($name, include_str!(concat!(env!("OUT_DIR"), "/", $name)))),*] };
}

fn main() -> ExitCode {
    let wanted = std::env::args().nth(1).unwrap_or_default();
    let headers = generated!("shmem.h", "pshmem.h", "shmem.fh");
    let Some((_, text)) = headers.iter().find(|(name, _)| *name == wanted) else {
        eprintln!("no header {wanted:?}; there are {:?}", headers.map(|(name, _)| name));
        return ExitCode::FAILURE;
    };
    print!("{text}");
    ExitCode::SUCCESS
}
