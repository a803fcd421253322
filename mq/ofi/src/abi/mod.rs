//! The part of libfabric's binary interface that the provider uses, under libfabric's own names.
//!
//! A structure is the prefix that versions 1.17 and 2 have in common. Each declaration also yields
//! claims in C, which a test puts to the real headers.

#![allow(non_camel_case_types)]

macro_rules! constants {
    ($($kind:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $kind = $value;)*)*

        #[cfg(test)]
        pub(super) fn claims() -> Vec<String> {
            vec![$($(format!("{} == {}ULL", stringify!($name), $name),)*)*]
        }
    };
}

macro_rules! structures {
    ($($name:ident { $($field:ident: $kind:ty,)* })*) => {
        $(#[repr(C)] pub struct $name { $(pub $field: $kind,)* })*

        #[cfg(test)]
        pub(super) fn claims() -> Vec<String> {
            vec![$($(format!(
                "FIELD({}, {}, {}, {})",
                stringify!($name),
                stringify!($field).trim_start_matches("r#"),
                std::mem::offset_of!($name, $field),
                size_of::<$kind>(),
            ),)*)*]
        }
    };
}

mod constants;
mod structures;
mod tables;

pub use constants::*;
pub use structures::*;
pub use tables::*;

/// A version number, as `FI_VERSION` makes it.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use halyard_tests::{Run, Scratch, skip};

    const PRELUDE: &str = "
        #include <rdma/fi_atomic.h>
        #include <rdma/fi_cm.h>
        #include <rdma/fi_collective.h>
        #include <rdma/fi_tagged.h>
        #include <rdma/providers/fi_prov.h>
        #define FIELD(type, field, offset, size) \
            offsetof(struct type, field) == offset && sizeof(((struct type *)0)->field) == size
    ";

    /// `CPATH` picks the headers of another libfabric.
    #[test]
    fn declarations_agree_with_the_headers() {
        let scratch = Scratch::new();
        let compile = |text: String| {
            std::fs::write(scratch.join("claims.c"), text).unwrap();
            Command::new("cc").arg("-fsyntax-only").arg(scratch.join("claims.c")).run()
        };
        if !compile("#include <rdma/fabric.h>".into()).status.success() {
            skip!("libfabric's headers are not installed; see tools/setup");
        }
        let claims = [super::constants::claims, super::structures::claims, super::tables::claims];
        let claims = claims.into_iter().flat_map(|claims| claims());
        let checks = claims.map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n"));
        compile(PRELUDE.to_owned() + &checks.collect::<String>()).succeeded();
    }
}
