//! A benchmark's results as tables, as JSON and as a plot.

use clap::ValueEnum;
use halyard_report::{Panel, bytes, significant, table};
use serde_json::{Value, json};

use super::{Series, Test};

/// A heading, and the figure under it for a size and the seconds of one message.
type Column = (&'static str, fn(usize, f64) -> f64);

fn columns(test: Test) -> &'static [Column] {
    match test {
        Test::Latency => &[("half round trip, us", |_, seconds| seconds * 1e6)],
        Test::Bandwidth => &[
            ("rate, M/s", |_, seconds| 1e-6 / seconds),
            ("bandwidth, GB/s", |size, seconds| size as f64 * 1e-9 / seconds),
        ],
        Test::Posted => &[("posted, ns a message", |_, seconds| seconds * 1e9)],
        Test::Unexpected => &[("unexpected, ns a message", |_, seconds| seconds * 1e9)],
    }
}

fn axis(test: Test) -> &'static str {
    if test.is_matching() { "depth" } else { "size" }
}

/// One table by size and one by depth.
pub fn tables(backend: &str, results: &[Series]) -> String {
    let mut text = format!("Two ranks over {backend}.\n");
    for matching in [false, true] {
        let mut series = results.iter().filter(|own| own.test.is_matching() == matching).peekable();
        let Some(first) = series.peek() else { continue };
        let mut rows = vec![vec![axis(first.test).to_owned()]];
        let label = |&(step, _): &(usize, _)| if matching { step.to_string() } else { bytes(step) };
        rows.extend(first.points.iter().map(|point| vec![label(point)]));
        for Series { test, points } in series {
            for (heading, figure) in columns(*test) {
                rows[0].push(heading.to_string());
                for (row, &(step, seconds)) in rows[1..].iter_mut().zip(points) {
                    row.push(significant(figure(step, seconds)));
                }
            }
        }
        text += &format!("\n{}", table(&rows));
    }
    text
}

/// An object with the backend, and for each test a list of its figures.
pub fn json(backend: &str, results: &[Series]) -> String {
    let mut all = json!({ "backend": backend });
    for Series { test, points } in results {
        let describe = |&(step, seconds): &(usize, f64)| {
            let mut point = json!({ axis(*test): step, "seconds_per_message": seconds });
            if *test == Test::Bandwidth {
                point["messages_per_second"] = json!(1.0 / seconds);
                point["bytes_per_second"] = json!(step as f64 / seconds);
            }
            point
        };
        let name = test.to_possible_value().expect("no test is hidden");
        all[name.get_name()] = Value::from_iter(points.iter().map(describe));
    }
    format!("{all:#}\n")
}

pub fn panels(backend: &str, results: &[Series]) -> Vec<Panel> {
    let panel = |Series { test, points }: &Series, (heading, figure): &Column| {
        let curve = points.iter().map(|&(step, seconds)| (step, figure(step, seconds))).collect();
        Panel {
            title: format!("{backend}: {heading}"),
            axis: axis(*test),
            logarithmic: *test == Test::Latency,
            curves: vec![(backend.into(), curve)],
        }
    };
    results
        .iter()
        .flat_map(|own| columns(own.test).iter().map(|column| panel(own, column)))
        .collect()
}
