//! What a job sent through Halyard, summed from the files that its processes leave.

use std::collections::{BTreeMap, HashSet};
use std::path::{self, PathBuf};
use std::time::SystemTime;
use std::{env, fs};

use anyhow::{Context, Result};
use nix::unistd::mkdtemp;
use serde_json::Value;

/// The directory where one job's counters land.
pub struct Ledger {
    pub directory: PathBuf,
    /// Files that other jobs left in the user's directory.
    earlier: HashSet<(PathBuf, SystemTime)>,
    temporary: bool,
}

/// One backend's share.
#[derive(Default)]
pub struct Sent {
    pub messages: u64,
    pub bytes: u64,
}

impl Ledger {
    /// Watches the user's directory, or else makes one that lasts as long as this.
    pub fn open(chosen: Option<PathBuf>) -> Result<Self> {
        let temporary = chosen.is_none();
        let directory = match chosen {
            Some(directory) => directory,
            None => mkdtemp(&env::temp_dir().join("halyard-XXXXXX"))
                .with_context(|| format!("cannot make a directory in {:?}", env::temp_dir()))?,
        };
        // Ranks may start in another directory than ours.
        let directory = path::absolute(directory)?;
        let mut ledger = Self { directory, earlier: HashSet::new(), temporary };
        ledger.earlier = ledger.files();
        Ok(ledger)
    }

    /// What ranks get as `HALYARD_STATS`. Those on other machines must not make a temporary
    /// directory of their own, since nobody would remove it.
    pub fn setting(&self) -> Result<String> {
        let directory = &self.directory;
        let text = directory.to_str().with_context(|| {
            format!("{directory:?} is not UTF-8 text; set HALYARD_STATS to another directory")
        })?;
        Ok(format!("{text}{}", if self.temporary { "/." } else { "" }))
    }

    fn files(&self) -> HashSet<(PathBuf, SystemTime)> {
        let entries = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.modified().ok()?)))
            .filter(|(path, _)| path.extension().is_some_and(|end| end == "json"))
            .collect()
    }

    /// What each backend that was used has sent since the ledger was opened.
    pub fn totals(&self) -> BTreeMap<String, Sent> {
        let mut totals = BTreeMap::<_, Sent>::new();
        for (path, _) in self.files().difference(&self.earlier) {
            let text = fs::read(path).unwrap_or_default();
            let process: Value = serde_json::from_slice(&text).unwrap_or_default();
            for (backend, counters) in process["backends"].as_object().into_iter().flatten() {
                let sent = totals.entry(backend.clone()).or_default();
                sent.messages += counters["messages_sent"].as_u64().unwrap_or(0);
                sent.bytes += counters["bytes_sent"].as_u64().unwrap_or(0);
            }
        }
        totals.retain(|_, sent| sent.messages > 0);
        totals
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        if self.temporary {
            let _ = fs::remove_dir_all(&self.directory);
        }
    }
}
