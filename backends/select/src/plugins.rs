//! Finds and loads backend plugins. One is loaded only if its name is allowed, and never unloaded.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use halyard_config::Settings;
use halyard_hal::plugin::{Plugin, Table};
use halyard_hal::{Error, ErrorKind, Result};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// The plugins' files by backend name. Of two with one name, the earlier directory's counts.
pub fn find(settings: &Settings) -> BTreeMap<String, PathBuf> {
    let listed = settings.backend_path.iter().flat_map(env::split_paths);
    let installed = install_prefix().map(|prefix| prefix.join("lib/halyard/backends"));
    let mut found = BTreeMap::new();
    for file in listed.chain(installed).flat_map(fs::read_dir).flatten().flatten() {
        if let Some(name) = backend_name(&file.file_name()) {
            found.entry(name.into()).or_insert(file.path());
        }
    }
    found
}

fn backend_name(file: &OsStr) -> Option<&str> {
    let name = file.to_str()?.strip_prefix("libhalyard_backend_")?.strip_suffix(".so")?;
    let plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    let built_in = ["self", "shm", "tcp"].contains(&name);
    (plain && !built_in && (1..=32).contains(&name.len())).then_some(name)
}

/// What stands before the last `bin` or `lib` in the path of the file that holds this code.
fn install_prefix() -> Option<PathBuf> {
    // SAFETY: `dladdr` fills the structure, whose name lives for as long as this code is loaded.
    let name = unsafe {
        let mut object: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(install_prefix as *const _, &mut object) != 0;
        (found && !object.dli_fname.is_null()).then(|| CStr::from_ptr(object.dli_fname))
    };
    let file = match name.map(|name| Path::new(OsStr::from_bytes(name.to_bytes()))) {
        Some(library) if library.to_string_lossy().contains(".so") => {
            // A relative name is from a directory that the program may have left.
            if library.is_absolute() { fs::canonicalize(library).ok() } else { mapped_file() }
        }
        // For the program itself, `dladdr` gives whatever it was called by.
        _ => env::current_exe().ok(),
    }?;
    let folder = file.ancestors().find(|path| path.ends_with("bin") || path.ends_with("lib"))?;
    folder.parent().map(Path::to_owned)
}

/// The file that holds this code, by the kernel's list of mappings.
fn mapped_file() -> Option<PathBuf> {
    let (maps, here) = (fs::read("/proc/self/maps").ok()?, mapped_file as *const () as usize);
    let end = |line| {
        let line = String::from_utf8_lossy(line);
        usize::from_str_radix(line.split(['-', ' ']).nth(1)?, 16).ok()
    };
    let line = maps.split(|&byte| byte == b'\n').find(|line| end(line) > Some(here))?;
    Some(OsStr::from_bytes(&line[line.iter().position(|&byte| byte == b'/')?..]).into())
}

/// Opens the plugin in `file`. [`ErrorKind::Invalid`] means that the file is no good.
pub fn load(file: &Path, settings: &Settings) -> Result<Plugin> {
    instantiate(file, settings, false)
}

/// Opens an endpoint for one-sided operations with the plugin `name`, if there is one that can.
pub fn load_one_sided(name: &str, settings: &Settings) -> Result<Plugin> {
    let absent = || Error::new(ErrorKind::Unsupported, "it is not a plugin");
    instantiate(find(settings).get(name).ok_or_else(absent)?, settings, true)
}

fn instantiate(file: &Path, settings: &Settings, one_sided: bool) -> Result<Plugin> {
    // SAFETY: the symbol is the plugin's table.
    let opened = unsafe { Plugin::open(symbol(file, Table::SYMBOL)?, settings, one_sided) };
    opened.map_err(|error| match error.kind() {
        ErrorKind::Invalid => invalid(file, error),
        _ => error,
    })
}

/// The address of `name` in the plugin in `file`, which stays loaded.
pub(crate) fn symbol<T>(file: &Path, name: &CStr) -> Result<*const T> {
    let broken = |cause| Error::new(ErrorKind::Invalid, cause);
    check_whole(file)?;
    halyard_cuda::plugin::serve();
    // SAFETY: a file in a plugin directory is trusted as the program is, and the library is leaked.
    unsafe {
        let library = Library::open(Some(file), RTLD_NOW | RTLD_LOCAL).map_err(broken)?;
        let address = *library.get::<*const T>(name.to_bytes_with_nul()).map_err(broken)?;
        library.into_raw();
        Ok(address)
    }
}

/// Loading a file that was cut short raises SIGBUS. Linkers put the section headers last.
fn check_whole(file: &Path) -> Result<()> {
    let measure = || {
        let (opened, mut header) = (fs::File::open(file)?, [0; 64]);
        opened.read_exact_at(&mut header, 0)?;
        let sections = u64::from_le_bytes(header.as_chunks().0[5]);
        io::Result::Ok(header.starts_with(b"\x7fELF") && sections < opened.metadata()?.len())
    };
    match measure() {
        Ok(true) => Ok(()),
        Err(cause) if cause.kind() != io::ErrorKind::UnexpectedEof => Err(invalid(file, cause)),
        _ => Err(invalid(file, "it is not a whole shared library")),
    }
}

pub(crate) fn invalid(file: &Path, why: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, format_args!("{}: {why}", file.display()))
}
