//! The files that a process leaves for others to read. None is ever seen half written.

use std::path::Path;
use std::{fs, io};

/// Makes or replaces the file at `path`, and its directory if need be.
///
/// A launcher kills every rank when one fails, perhaps between the creation of a file and its
/// first byte. That leaves at most a draft, named `*.new`.
pub(crate) fn publish(path: &Path, text: &str) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path.with_extension("new");
    fs::write(&draft, text)
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| _ = fs::remove_file(&draft))
}
