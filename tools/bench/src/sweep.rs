//! The sweep over every power of two from 1 B to 64 MiB: its figures, its cliffs and its plot.

use halyard_report::{Panel, significant};

use crate::case::case;
use crate::figures::{Figure, Group, PEERS, Turn};
use crate::judge::{strongest, title};
use crate::rounds::Samples;

pub const GROUP: &str = "sweep";

const PATTERNS: [(&str, &str); 3] =
    [("latency", "Half round trip"), ("bandwidth", "One way"), ("both", "Both ways at once")];

/// Doubling the size is a cliff if it leaves less than this share of the bytes a second.
const CLIFF: f64 = 0.8;

pub fn figures() -> Vec<Figure> {
    let sizes = |(pattern, _)| (0..=26).map(move |power| case(pattern, 1 << power));
    PATTERNS.into_iter().flat_map(sizes).map(|case| Figure::new("pml", case, PEERS, 0.95)).collect()
}

/// Names each doubling at which Halyard falls off a cliff. The best peer's step stands beside it,
/// since outgrowing a cache slows every library.
pub fn cliffs(group: &Group, samples: &Samples) -> String {
    let step = |from: &Turn, to: &Turn| Some(2.0 * samples.ratio(to, from)?.median);
    let best =
        |figure: &Figure| Some(strongest(&figure.subject, &figure.goals[0], samples)?.0.clone());
    let cliff = |pair: &[Figure]| {
        let (from, to) = (&pair[0].subject, &pair[1].subject);
        let own =
            step(from, to).filter(|own| from.case.pattern == to.case.pattern && *own < CLIFF)?;
        let peer = step(&best(&pair[0])?, &best(&pair[1])?)?;
        let (own, peer) = (significant(own), significant(peer));
        Some(format!(
            "- {}: {own} of the speed at half the size; the best peer keeps {peer}\n",
            to.case
        ))
    };
    let cliffs: String = group.figures.windows(2).filter_map(cliff).collect();
    if cliffs.is_empty() { "\nNo cliff.\n".into() } else { format!("\nCliffs:\n\n{cliffs}") }
}

/// For each pattern, every library's figure and Halyard's lead over the best of them.
pub fn panels(group: &Group, samples: &Samples) -> Vec<Panel> {
    let (mut figures, mut leads) = (Vec::new(), Vec::new());
    for (pattern, name) in PATTERNS {
        let rows =
            Vec::from_iter(group.figures.iter().filter(|f| f.subject.case.pattern == pattern));
        let Some(first) = rows.first() else { continue };
        // A library's variants share the start of their title, and the better one is drawn.
        let library = |turn: &Turn| title(turn).split(',').next().unwrap().to_owned();
        let mut libraries = Vec::from_iter(first.turns().map(library));
        libraries.dedup();
        let curve = |name: String| {
            let point = |figure: &&Figure| {
                let own = figure.turns().filter(|turn| library(turn) == name);
                let time = own.filter_map(|turn| samples.median(turn)).reduce(f64::min)?;
                Some((figure.subject.case.size, figure.subject.case.value(time).0))
            };
            (name.clone(), rows.iter().filter_map(point).collect())
        };
        figures.push(Panel {
            title: format!("{name}, {}", first.subject.case.value(1.0).1),
            axis: "size",
            logarithmic: pattern == "latency",
            curves: libraries.into_iter().map(curve).collect(),
        });
        let lead = |Figure { subject, goals }: &&Figure| {
            Some((subject.case.size, strongest(subject, &goals[0], samples)?.1.median))
        };
        let level = rows.iter().map(|figure| (figure.subject.case.size, 1.0)).collect();
        leads.push(Panel {
            title: format!("{name}, speed over the best peer's"),
            axis: "size",
            logarithmic: false,
            curves: vec![
                (library(&first.subject), rows.iter().filter_map(lead).collect()),
                ("best peer".into(), level),
            ],
        });
    }
    figures.into_iter().chain(leads).collect()
}
