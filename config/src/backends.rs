//! The list of allowed backends. Plugins add names at run time, so names are checked on use.

use crate::error::{Error, suggestion};
use crate::kind::Kind;

/// The value of `HALYARD_BACKENDS`. The default allows all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Backends {
    /// In order of preference; empty for all.
    wanted: Vec<String>,
    excluded: Vec<String>,
}

impl Backends {
    /// The allowed ones among `available`, best first: in the user's order, else in the one given.
    pub fn resolve(&self, available: &[&str]) -> Result<Vec<String>, Error> {
        let fail = |problem: String| {
            Error::new(format!("HALYARD_BACKENDS: {problem} Available: {}", available.join(", ")))
        };
        let mut named = self.wanted.iter().chain(&self.excluded);
        if let Some(unknown) = named.find(|name| !available.contains(&name.as_str())) {
            let names = available.iter().map(|name| (*name, format!("{name:?}")));
            return Err(fail(format!("no backend {unknown:?}{}", suggestion(unknown, names))));
        }
        let mut allowed = self.wanted.clone();
        if allowed.is_empty() {
            allowed.extend(available.iter().map(|name| name.to_string()));
        }
        allowed.retain(|name| !self.excluded.contains(name));
        if allowed.is_empty() {
            return Err(fail(format!("{:?} leaves no backend.", BackendList.show(self))));
        }
        Ok(allowed)
    }

    /// Whether the user asked for `backend` by name, so that its failure is worth an error.
    pub fn names(&self, backend: &str) -> bool {
        self.wanted.iter().any(|name| name == backend)
    }
}

/// The kind of [`Backends`].
pub(crate) struct BackendList;

impl Kind for BackendList {
    type Value = Backends;

    fn parse(&self, text: &str) -> Option<Backends> {
        let text = text.to_ascii_lowercase();
        // As in Open MPI and UCX, a leading `^` covers the whole list.
        let all_excluded = text.starts_with('^');
        let (mut backends, mut all) = (Backends::default(), false);
        for word in text.split([',', ';', ' ', '\t']).filter(|word| !word.is_empty()) {
            let name = word.strip_prefix('^').unwrap_or(word);
            let list = match (name, all_excluded || name != word) {
                ("", _) if all_excluded => continue,
                ("", _) => return None,
                ("all", false) => {
                    all = true;
                    continue;
                }
                (_, true) => &mut backends.excluded,
                (_, false) => &mut backends.wanted,
            };
            if !list.iter().any(|listed| listed == name) {
                list.push(name.into());
            }
        }
        // `shm,all` would otherwise allow only `shm`.
        (!all || backends.wanted.is_empty()).then_some(backends)
    }

    fn show(&self, value: &Backends) -> String {
        let excluded = value.excluded.iter().map(|name| format!("^{name}"));
        let words: Vec<_> = value.wanted.iter().cloned().chain(excluded).collect();
        if words.is_empty() { "all".into() } else { words.join(",") }
    }

    fn accepts(&self) -> String {
        "all, a list such as self,shm,tcp, or one to exclude such as ^tcp".into()
    }
}
