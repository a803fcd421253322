//! Sets each figure against its strongest rival and its target.

use halyard_report::significant;

use crate::figures::{Figure, Goal, Group, Turn};
use crate::rounds::Samples;
use crate::stacks;
use crate::statistics::Estimate;

/// The rival that `subject` leads by least, and that lead.
///
/// It is one rival for all rounds: the best of each round would make luck count as speed.
pub fn strongest<'a>(
    subject: &Turn,
    goal: &'a Goal,
    samples: &Samples,
) -> Option<(&'a Turn, Estimate)> {
    let leads =
        goal.rivals.iter().filter_map(|rival| Some((rival, samples.ratio(subject, rival)?)));
    leads.min_by(|left, right| left.1.median.total_cmp(&right.1.median))
}

pub fn title(turn: &Turn) -> String {
    stacks::named(&turn.stack).unwrap().title
}

/// One row for each goal of each figure. The verdict on a figure's first row is the best of them.
pub fn table(group: &Group, samples: &Samples) -> String {
    let heading =
        ["stack", "case", "figure", "best rival", "its figure", "ratio (95%)", "target", "verdict"];
    let mut rows = vec![heading.map(String::from).to_vec()];
    for Figure { subject, goals } in &group.figures {
        let shown = |turn: &Turn| samples.median(turn).map(|time| turn.case.show(time));
        let contests = Vec::from_iter(goals.iter().map(|g| (g, strongest(subject, g, samples))));
        let verdicts =
            contests.iter().filter_map(|(g, lead)| Some(lead.as_ref()?.1.verdict(g.target)));
        let verdict = verdicts.max().map_or("not measured", |verdict| verdict.words());
        for (index, (goal, contest)) in contests.iter().enumerate() {
            let own =
                [title(subject), subject.case.to_string(), shown(subject).unwrap_or_default()];
            let rival = contest.map(|(rival, lead)| {
                let name =
                    if rival.case == subject.case { title(rival) } else { rival.case.to_string() };
                [name, shown(rival).unwrap_or_default(), lead.to_string()]
            });
            let target = significant(goal.target);
            let (own, ending) = match index {
                0 => (own, [target, verdict.into()]),
                _ => (Default::default(), [format!("or {target}"), String::new()]),
            };
            rows.push([&own[..], &rival.unwrap_or_default(), &ending].concat());
        }
    }
    halyard_report::table(&rows)
}
