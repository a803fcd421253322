//! What `halyard bench` and `make bench` share: reading sizes, and showing progress and figures.

mod plot;

use halyard_config::{format_size, parse_size};
use indicatif::{ProgressBar, ProgressStyle};
pub use plot::{Panel, plot};

/// A bar of `steps` on standard error, if that is a terminal. It goes when it is dropped.
pub fn progress_bar(label: &'static str, steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len}, {eta} left");
    ProgressBar::new(steps as u64).with_style(style.expect("it is well formed")).with_prefix(label)
}

/// Rows, the first of them the heading, as a table that reads well as text and as Markdown.
pub fn table(rows: &[Vec<String>]) -> String {
    let Some(heading) = rows.first() else { return String::new() };
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..heading.len()).filter_map(width).collect();
    let rule = widths.iter().map(|width| "-".repeat(*width)).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    [heading, &rule].into_iter().chain(&rows[1..]).map(line).collect()
}

/// `value` with three significant digits, or all that stand before the point.
pub fn significant(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.abs().log10().floor()).clamp(0.0, 6.0) as usize)
}

/// A size for people: `8 B`, `64 KiB`.
pub fn bytes(size: usize) -> String {
    let short = format_size(size);
    match short.split_at(short.len() - 1) {
        (number, unit @ ("K" | "M" | "G" | "T")) => format!("{number} {unit}iB"),
        _ => format!("{short} B"),
    }
}

/// The sizes in a list such as `8,1K,64K..1M`, where a range doubles at each step.
pub fn parse_sizes(list: &str) -> Result<Vec<usize>, String> {
    let size = |text: &str| {
        let size = parse_size(text).filter(|size| *size > 0);
        size.ok_or_else(|| format!("{text:?} is not a size such as 8, 4K or 1M"))
    };
    let mut sizes = Vec::new();
    for item in list.split(',') {
        let (first, last) = item.split_once("..").unwrap_or((item, item));
        let (first, last) = (size(first)?, size(last)?);
        if first > last {
            return Err(format!("the range {item:?} runs backwards"));
        }
        let doubling = std::iter::successors(Some(first), |size| size.checked_mul(2));
        sizes.extend(doubling.take_while(|size| *size <= last));
    }
    Ok(sizes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_of_sizes_double() {
        assert_eq!(parse_sizes("8, 1k..4KiB,100").unwrap(), [8, 1024, 2048, 4096, 100]);
        assert!(parse_sizes("8,big").unwrap_err().contains("\"big\""));
        assert!(parse_sizes("4K..1K").unwrap_err().contains("backwards"));
        assert!(parse_sizes("0..8").is_err());
    }

    #[test]
    fn figures_keep_three_digits_and_sizes_their_unit() {
        assert_eq!([0.10449, 21.64, 1337.2].map(significant), ["0.104", "21.6", "1337"]);
        assert_eq!([8, 1000, 65536, 4 << 20].map(bytes), ["8 B", "1000 B", "64 KiB", "4 MiB"]);
    }
}
