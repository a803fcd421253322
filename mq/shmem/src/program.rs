//! Finds the static data of the main program. That of shared libraries is not symmetric.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::{fs, slice};

/// The addresses of the program's variables, in the same order in every PE that runs it.
#[derive(Debug, Default)]
pub struct Statics {
    pub variables: Vec<Range<usize>>,
    pub constants: Vec<Range<usize>>,
}

impl Statics {
    /// Reads the program's headers.
    pub fn find() -> Self {
        let mut found = Self::default();
        // SAFETY: `visit` gets the `Statics` that it expects.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
        found
    }
}

unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
    // SAFETY: the loader describes one object, and `find` passed `found`.
    let (object, found) = unsafe { (&*object, &mut *found.cast::<Statics>()) };
    // SAFETY: the object has this many headers.
    let headers = unsafe { slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
    let range = |header: &libc::Elf64_Phdr| {
        let start = (object.dlpi_addr + header.p_vaddr) as usize;
        start..start + header.p_memsz as usize
    };
    // The loader write-protects the start of the data once it has relocated it.
    let sealed = headers.iter().find(|header| header.p_type == libc::PT_GNU_RELRO).map(range);
    for header in headers.iter().filter(|header| header.p_type == libc::PT_LOAD) {
        let Range { start, end } = range(header);
        let writable_from = match &sealed {
            _ if header.p_flags & libc::PF_W == 0 => end,
            Some(sealed) if sealed.start < end => sealed.end.clamp(start, end),
            _ => start,
        };
        found.constants.extend((start < writable_from).then_some(start..writable_from));
        found.variables.extend((writable_from < end).then_some(writable_from..end));
    }
    // The first object is the program.
    1
}

/// How many threads this process has.
pub fn thread_count() -> Option<usize> {
    Some(fs::read_dir("/proc/self/task").ok()?.count())
}
