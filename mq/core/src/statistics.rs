//! Named counters, and the one file in which a process leaves their sums.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process;
use std::sync::{LazyLock, Mutex, PoisonError};

use serde_json::{Value, json};

use crate::file;

/// Counters by dotted name, such as `backends.shm.messages_sent`.
#[derive(Clone, Debug, Default)]
pub struct Statistics(BTreeMap<String, u64>);

impl Statistics {
    /// The counter of this name, or 0 if there is none.
    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    /// Every counter, by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }

    /// The counters as JSON, with an object for each part of a name.
    pub fn to_json(&self) -> String {
        let mut root = json!({});
        for (name, value) in self.iter() {
            *name.split('.').fold(&mut root, |object, key| &mut object[key]) = Value::from(value);
        }
        format!("{root:#}\n")
    }

    pub(crate) fn add(&mut self, name: &str, value: u64) {
        let sum = self.0.entry(name.into()).or_default();
        *sum = sum.wrapping_add(value);
    }

    /// Adds these to what the process has recorded, and rewrites its file in `directory`.
    ///
    /// A directory that is written `DIR/.` is not made, and nothing is recorded where it is missing.
    pub(crate) fn record(&self, directory: &Path) {
        static SUMS: Mutex<Statistics> = Mutex::new(Statistics(BTreeMap::new()));
        /// Ranks in containers can share a host name and a process id.
        static SALT: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));
        if directory.as_os_str().as_bytes().ends_with(b"/.") && !directory.exists() {
            return;
        }
        let mut sums = SUMS.lock().unwrap_or_else(PoisonError::into_inner);
        for (name, value) in self.iter() {
            sums.add(name, value);
        }
        let name =
            format!("{}-{}-{:08x}.json", halyard_config::log::host(), process::id(), *SALT as u32);
        let path = directory.join(name);
        if let Err(cause) = file::publish(&path, &sums.to_json()) {
            halyard_config::warn!("HALYARD_STATS: cannot write {}: {cause}", path.display());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{env, fs, thread};

    use super::*;

    #[test]
    fn file_is_whole_at_every_moment_that_its_writer_could_die() {
        let directory = env::temp_dir().join(format!("halyard-statistics-{}", process::id()));
        let mut counters = Statistics::default();
        counters.add("test.records", 1);
        counters.record(&directory);
        let path = fs::read_dir(&directory).unwrap().next().unwrap().unwrap().path();
        let records = || {
            let parsed: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
            parsed["test"]["records"].as_u64().unwrap()
        };
        thread::scope(|scope| {
            let writer = scope.spawn(|| (1..500).for_each(|_| counters.record(&directory)));
            while !writer.is_finished() {
                records();
            }
        });
        assert_eq!((records(), fs::read_dir(&directory).unwrap().count()), (500, 1));
        fs::remove_dir_all(&directory).unwrap();
    }
}
