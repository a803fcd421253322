//! The kinds of value: how each is read as people type it, and shown so that it reads back.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub(crate) const K: usize = 1 << 10;
pub(crate) const M: usize = 1 << 20;

/// A type of value, with its range.
pub(crate) trait Kind {
    type Value;
    /// The value that the trimmed `text` spells, if it is in range.
    fn parse(&self, text: &str) -> Option<Self::Value>;
    fn show(&self, value: &Self::Value) -> String;
    /// What may be given, to follow "expected".
    fn accepts(&self) -> String;
}

/// Splits `1.5 ms` into the number times `scale("ms")`, which must come out whole.
fn scaled(text: &str, scale: impl Fn(&str) -> Option<u128>) -> Option<u128> {
    let text = text.to_lowercase().replace('_', "");
    let text = text.strip_prefix('+').unwrap_or(&text);
    if let Some(digits) = text.strip_prefix("0x") {
        return u128::from_str_radix(digits, 16).ok()?.checked_mul(scale("")?);
    }
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let scale = scale(unit.trim())?;
    // `1.000` may be one or a thousand.
    if scale == 1 && fraction.len() == 3 {
        return None;
    }
    let product = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(scale)?;
    let divisor = 10u128.checked_pow(fraction.len() as u32)?;
    product.is_multiple_of(divisor).then_some(product / divisor)
}

/// `value` in the largest of `units`, which rise, that divides it.
fn in_largest_unit(value: u128, units: &[(&str, u128)]) -> String {
    let fits = units.iter().rfind(|(_, scale)| value >= *scale && value.is_multiple_of(*scale));
    fits.map_or(value.to_string(), |(unit, scale)| format!("{}{unit}", value / scale))
}

const BINARY_UNITS: &[(&str, u128)] =
    &[("", 1), ("K", 1 << 10), ("M", 1 << 20), ("G", 1 << 30), ("T", 1 << 40)];

fn binary_number(text: &str, range: &RangeInclusive<usize>) -> Option<usize> {
    let number = scaled(text, |unit| {
        let prefix = ["ib", "bytes", "b", "i"].iter().find_map(|end| unit.strip_suffix(end));
        let prefix = prefix.unwrap_or(unit);
        BINARY_UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(prefix)).map(|unit| unit.1)
    })?;
    usize::try_from(number).ok().filter(|number| range.contains(number))
}

fn bounds(kind: &impl Kind<Value = usize>, range: &RangeInclusive<usize>) -> String {
    match (range.start(), range.end()) {
        (0, &usize::MAX) => "such as 64K or 1M".into(),
        (low, &usize::MAX) => format!("of {} or more", kind.show(low)),
        (low, high) => format!("from {} to {}", kind.show(low), kind.show(high)),
    }
}

/// Bytes. `K`, `KB` and `KiB` all mean 1024.
pub(crate) struct Size(pub RangeInclusive<usize>);

impl Kind for Size {
    type Value = usize;

    fn parse(&self, text: &str) -> Option<usize> {
        binary_number(text, &self.0)
    }

    fn show(&self, value: &usize) -> String {
        in_largest_unit(*value as u128, BINARY_UNITS)
    }

    fn accepts(&self) -> String {
        format!("a size {}", bounds(self, &self.0))
    }
}

/// A number of things.
pub(crate) struct Count(pub RangeInclusive<usize>);

impl Kind for Count {
    type Value = usize;

    fn parse(&self, text: &str) -> Option<usize> {
        binary_number(text, &self.0)
    }

    fn show(&self, value: &usize) -> String {
        value.to_string()
    }

    fn accepts(&self) -> String {
        format!("a number {}", bounds(self, &self.0))
    }
}

/// A [`Size`] or [`Count`] that must be a power of two.
pub(crate) struct PowerOfTwo<Number>(pub Number);

impl<Number: Kind<Value = usize>> Kind for PowerOfTwo<Number> {
    type Value = usize;

    fn parse(&self, text: &str) -> Option<usize> {
        self.0.parse(text).filter(|number| number.is_power_of_two())
    }

    fn show(&self, value: &usize) -> String {
        self.0.show(value)
    }

    fn accepts(&self) -> String {
        format!("{} that is a power of two", self.0.accepts())
    }
}

/// A value of another kind, or none.
pub(crate) struct Optional<Inner>(pub Inner);

impl<Inner: Kind> Kind for Optional<Inner> {
    type Value = Option<Inner::Value>;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        if text.is_empty() { Some(None) } else { self.0.parse(text).map(Some) }
    }

    fn show(&self, value: &Self::Value) -> String {
        value.as_ref().map(|value| self.0.show(value)).unwrap_or_default()
    }

    fn accepts(&self) -> String {
        self.0.accepts()
    }
}

/// A span of time. A bare number is seconds.
pub(crate) struct Time;

impl Time {
    const SECOND: u128 = 1_000_000_000;
    /// Short enough that adding it to the clock cannot overflow.
    const LONGEST: u128 = 8760 * 3600 * Self::SECOND;
}

impl Kind for Time {
    type Value = Duration;

    fn parse(&self, text: &str) -> Option<Duration> {
        let nanoseconds = scaled(text, |unit| match unit {
            "ns" | "nsec" => Some(1),
            "us" | "µs" | "μs" | "usec" => Some(1000),
            "ms" | "msec" => Some(1_000_000),
            "" | "s" | "sec" | "secs" | "second" | "seconds" => Some(Self::SECOND),
            "m" | "min" | "mins" | "minute" | "minutes" => Some(60 * Self::SECOND),
            "h" | "hour" | "hours" => Some(3600 * Self::SECOND),
            _ => None,
        })?;
        (nanoseconds <= Self::LONGEST).then(|| Duration::from_nanos(nanoseconds as u64))
    }

    fn show(&self, value: &Duration) -> String {
        let units = [("ns", 1), ("us", 1000), ("ms", 1_000_000), ("s", Self::SECOND)];
        in_largest_unit(value.as_nanos(), &units)
    }

    fn accepts(&self) -> String {
        "a time such as 500us, 2ms or 30s, up to 8760h".into()
    }
}

/// Yes or no.
pub(crate) struct Flag;

impl Kind for Flag {
    type Value = bool;

    fn parse(&self, text: &str) -> Option<bool> {
        match text.to_ascii_lowercase().as_str() {
            "yes" | "y" | "on" | "true" | "1" | "enable" | "enabled" => Some(true),
            "no" | "n" | "off" | "false" | "0" | "disable" | "disabled" => Some(false),
            _ => None,
        }
    }

    fn show(&self, value: &bool) -> String {
        if *value { "yes" } else { "no" }.into()
    }

    fn accepts(&self) -> String {
        "yes or no".into()
    }
}

/// One of a few words.
pub(crate) struct Choice<Value: 'static>(pub &'static [(&'static str, Value)]);

impl<Value: Copy + PartialEq> Kind for Choice<Value> {
    type Value = Value;

    fn parse(&self, text: &str) -> Option<Value> {
        self.0.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|choice| choice.1)
    }

    fn show(&self, value: &Value) -> String {
        self.0.iter().find(|choice| choice.1 == *value).map_or("", |choice| choice.0).into()
    }

    fn accepts(&self) -> String {
        let words: Vec<_> = self.0.iter().map(|choice| choice.0).collect();
        format!("one of {}", words.join(", "))
    }
}

/// A file or directory, or none.
pub(crate) struct Path;

impl Kind for Path {
    type Value = Option<PathBuf>;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        Some((!text.is_empty()).then(|| text.into()))
    }

    fn show(&self, value: &Self::Value) -> String {
        value.as_ref().map(|path| path.display().to_string()).unwrap_or_default()
    }

    fn accepts(&self) -> String {
        "a path".into()
    }
}

/// Reads a size as the settings do: `65536`, `0x10000`, `64K` or `64 KiB`.
pub fn parse_size(text: &str) -> Option<usize> {
    Size(0..=usize::MAX).parse(text.trim())
}

/// Shows a size as the settings do, in the largest unit that divides it: `64K`.
pub fn format_size(size: usize) -> String {
    Size(0..=usize::MAX).show(&size)
}

/// A list of words, whose meaning is checked on use.
pub(crate) struct Words;

impl Kind for Words {
    type Value = Vec<String>;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        let words = text.split([',', ';', ' ', '\t']).filter(|word| !word.is_empty());
        Some(words.map(String::from).collect())
    }

    fn show(&self, value: &Self::Value) -> String {
        value.join(",")
    }

    fn accepts(&self) -> String {
        "a list with commas".into()
    }
}

/// A range of ports, or none.
pub(crate) struct Ports;

impl Kind for Ports {
    type Value = Option<RangeInclusive<u16>>;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        if text.is_empty() {
            return Some(None);
        }
        let (low, high) = text.split_once(['-', ':']).unwrap_or((text, text));
        let (low, high) = (low.trim().parse().ok()?, high.trim().parse().ok()?);
        (0 < low && low <= high).then_some(Some(low..=high))
    }

    fn show(&self, value: &Self::Value) -> String {
        value.as_ref().map(|ports| format!("{}-{}", ports.start(), ports.end())).unwrap_or_default()
    }

    fn accepts(&self) -> String {
        "a range such as 50000-50999, within 1-65535".into()
    }
}
