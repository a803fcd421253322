//! The standard's `SHMEM_*` variables, each of which also has a deprecated `SMA_*` name.

use std::env;

use crate::constants::{SHMEM_MAJOR_VERSION, SHMEM_MINOR_VERSION};
use crate::query::VENDOR;

/// Untouched pages cost nothing, so the default can be generous.
const DEFAULT_HEAP_BYTES: usize = 1 << 30;
const LARGEST_HEAP_BYTES: f64 = (1u64 << 46) as f64;

/// The name under which a variable is set, and its value.
fn variable(suffix: &str) -> Option<(String, String)> {
    ["SHMEM", "SMA"].into_iter().find_map(|prefix| {
        let name = format!("{prefix}_{suffix}");
        let value = env::var_os(&name)?.to_string_lossy().trim().to_owned();
        Some((name, value))
    })
}

/// Whether the user asked for debugging messages.
pub fn wants_debugging() -> bool {
    variable("DEBUG").is_some()
}

/// The size of the symmetric heap.
pub fn heap_bytes() -> Result<usize, String> {
    match variable("SYMMETRIC_SIZE") {
        Some((name, value)) if !value.is_empty() => parse_size(&value).ok_or_else(|| {
            format!("{name}: \"{value}\" is not a size from 0 to 64T, such as 512M or 1.5G")
        }),
        _ => Ok(DEFAULT_HEAP_BYTES),
    }
}

/// The standard's syntax: a fraction rounds up, and whatever follows the multiplier is ignored.
fn parse_size(text: &str) -> Option<usize> {
    let text = text.to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(['b', 'k', 'm', 'g', 't']).unwrap_or(text.len()));
    let power = unit.chars().next().map_or(Some(0), |letter| "bkmgt".find(letter))?;
    let bytes = number.trim().parse::<f64>().ok()? * (1u64 << (10 * power)) as f64;
    (0.0..=LARGEST_HEAP_BYTES).contains(&bytes).then_some(bytes.ceil() as usize)
}

/// Prints what `SHMEM_VERSION` and `SHMEM_INFO` ask for.
pub fn announce(heap_bytes: usize) {
    let wants_help = variable("INFO").is_some();
    if wants_help || variable("VERSION").is_some() {
        let version = env!("CARGO_PKG_VERSION");
        eprintln!("{VENDOR} {version}, OpenSHMEM {SHMEM_MAJOR_VERSION}.{SHMEM_MINOR_VERSION}");
    }
    if wants_help {
        eprintln!(
            "SHMEM_VERSION         if set, print the library's version at start-up\n\
             SHMEM_INFO            if set, print this text at start-up\n\
             SHMEM_SYMMETRIC_SIZE  bytes in each PE's symmetric heap, now {heap_bytes}\n\
             SHMEM_DEBUG           if set, print debugging messages\n\
             `halyard config` lists the HALYARD_* settings."
        );
    }
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_are_read_as_the_standard_says() {
        let sizes = [("20m", 20 << 20), ("3.1M", 3_250_586), (".5m", 1 << 19), ("20kk", 20 << 10)];
        for (text, bytes) in sizes.into_iter().chain([("0", 0), ("2 GiB", 2 << 30), ("1e3", 1000)])
        {
            assert_eq!(parse_size(text), Some(bytes), "{text}");
        }
        for text in ["lots", "-1", "1x", "M", "nan", "inf", "65T", "1,5G"] {
            assert_eq!(parse_size(text), None, "{text}");
        }
    }
}
