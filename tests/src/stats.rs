//! Reads the files that `HALYARD_STATS` makes.

use std::fs;
use std::path::Path;

use serde_json::Value;

/// The counters of a job: one JSON document for each process that wrote one.
#[derive(Clone, Debug)]
pub struct Stats(pub Vec<Value>);

impl Stats {
    /// Reads every `*.json` in `directory`.
    pub fn read(directory: &Path) -> Self {
        let parse = |path: &Path| {
            let parsed = serde_json::from_slice(&fs::read(path).unwrap());
            parsed.unwrap_or_else(|cause| panic!("{}: {cause}", path.display()))
        };
        let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
        let documents = paths.filter(|path| path.extension().is_some_and(|end| end == "json"));
        Self(documents.map(|path| parse(&path)).collect())
    }

    /// The sum over processes of the counter at a JSON pointer, as in `/backends/shm/bytes_sent`.
    pub fn sum(&self, pointer: &str) -> u64 {
        self.0.iter().filter_map(|process| process.pointer(pointer)?.as_u64()).sum()
    }

    /// Messages that all processes sent over `backend`.
    pub fn messages_sent(&self, backend: &str) -> u64 {
        self.sum(&format!("/backends/{backend}/messages_sent"))
    }

    /// Bytes that all processes sent over `backend`.
    pub fn bytes_sent(&self, backend: &str) -> u64 {
        self.sum(&format!("/backends/{backend}/bytes_sent"))
    }

    /// Panics unless `backend` carried at least `messages`.
    #[track_caller]
    pub fn assert_carried(&self, backend: &str, messages: u64) {
        let sent = self.messages_sent(backend);
        assert!(sent >= messages, "{backend} carried {sent} messages, not {messages}: {self:?}");
    }
}
