//! Where things are: the sources, the staged install tree, the peers, and scratch space.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fs};

/// `path` in the source tree.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// `path` in Cargo's build directory.
pub fn target(path: &str) -> PathBuf {
    repository(&env::var("CARGO_TARGET_DIR").unwrap_or("target".into())).join(path)
}

/// `path` in the tree that `make stage` installs, which must be there.
pub fn staged(path: &str) -> PathBuf {
    let path = target("stage").join(path);
    assert!(path.exists(), "{} is missing: run `make stage`", path.display());
    path
}

/// The staged `halyard` command.
pub fn halyard() -> Command {
    Command::new(staged("bin/halyard"))
}

/// `path` in the folder that the set-up scripts fill.
pub fn cached(path: &str) -> PathBuf {
    let chosen = env::var_os("XDG_CACHE_HOME").filter(|cache| !cache.is_empty());
    let cache = chosen.map_or_else(|| env::home_dir().unwrap().join(".cache"), PathBuf::from);
    cache.join("halyard").join(path)
}

/// An empty directory that goes when this is dropped. Its path is short enough to hold sockets.
#[derive(Debug)]
pub struct Scratch(PathBuf);

impl Scratch {
    /// Makes one.
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let name = format!("halyard-test-{}-{}", process::id(), MADE.fetch_add(1, Relaxed));
        let path = env::temp_dir().join(name);
        // A killed test with the same process id may have left one.
        let _ = fs::remove_dir_all(&path);
        fs::create_dir(&path).unwrap();
        Self(path)
    }
}

impl Deref for Scratch {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
