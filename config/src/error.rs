//! The error for a bad setting, and the "did you mean" that goes in it.

use std::fmt;

/// A bad setting: its name, the value seen, and what would do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

impl Error {
    pub(crate) fn new(message: String) -> Self {
        Self(message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

/// The end of a sentence about the unknown name `given`: an offer of the nearest, or a full stop.
/// Each candidate is a name to compare and the way to show it.
pub(crate) fn suggestion<'a>(
    given: &str,
    candidates: impl Iterator<Item = (&'a str, String)>,
) -> String {
    let given = given.to_ascii_lowercase();
    let likeness = |name: &str| {
        let part = given.len() >= 3 && (name.contains(&given) || given.contains(name));
        strsim::normalized_damerau_levenshtein(&given, name) + if part { 0.25 } else { 0.0 }
    };
    candidates
        .map(|(name, shown)| (likeness(name), shown))
        .filter(|(likeness, _)| *likeness >= 0.4)
        .max_by(|left, right| left.0.total_cmp(&right.0))
        .map_or(".".into(), |(_, shown)| format!("; did you mean {shown}?"))
}
