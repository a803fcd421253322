//! A thing to measure, and the unit that it is shown in.

use std::fmt;

use halyard_report::{bytes, parse_sizes, significant};

/// A pattern of traffic, as a benchmark program names it, at one size or queue depth.
/// Every measurement of it is the seconds that one message takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Case {
    pub pattern: String,
    pub size: usize,
}

/// The case of `pattern` at `size`.
pub fn case(pattern: &str, size: usize) -> Case {
    Case { pattern: pattern.into(), size }
}

impl Case {
    /// The cases in `PATTERN:SIZES`.
    pub fn parse(text: &str) -> Result<Vec<Self>, String> {
        let (pattern, sizes) = text.split_once(':').ok_or("expected PATTERN:SIZES")?;
        Ok(parse_sizes(sizes)?.into_iter().map(|size| case(pattern, size)).collect())
    }

    /// A measurement in this case's usual unit, and that unit.
    pub fn value(&self, seconds: f64) -> (f64, &'static str) {
        match &*self.pattern {
            "rate" => (1e-6 / seconds, "M/s"),
            "bandwidth" | "both" => (self.size as f64 * 1e-9 / seconds, "GB/s"),
            "put" | "get" | "fetch-add" => (seconds * 1e9, "ns"),
            _ => (seconds * 1e6, "us"),
        }
    }

    pub fn show(&self, seconds: f64) -> String {
        let (value, unit) = self.value(seconds);
        format!("{} {unit}", significant(value))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.pattern {
            "posted" | "unexpected" => write!(formatter, "{} {}", self.size, self.pattern),
            "barrier" => write!(formatter, "barrier"),
            "both" => write!(formatter, "{} both ways", bytes(self.size)),
            pattern => write!(formatter, "{} {pattern}", bytes(self.size)),
        }
    }
}
