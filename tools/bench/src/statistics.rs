//! Medians and their intervals, which assume nothing about the shape of the noise.

use std::fmt;

use halyard_report::significant;

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
}

pub fn median(values: &[f64]) -> f64 {
    let sorted = sorted(values);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

/// A median, with an interval that holds the true one at least 95 times in 100.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub median: f64,
    /// Fewer than six values give none.
    pub interval: Option<(f64, f64)>,
}

impl Estimate {
    pub fn of(values: &[f64]) -> Self {
        // Each value falls below the true median as a coin falls heads. `outside` values at each
        // end may be passed over while the chance of no more heads than that stays within 2.5%.
        let (sorted, count) = (sorted(values), values.len());
        let (mut log_chance, mut tail, mut interval) = (count as f64 * 0.5f64.ln(), 0.0, None);
        for outside in 0..count / 2 {
            tail += log_chance.exp();
            if tail > 0.025 {
                break;
            }
            interval = Some((sorted[outside], sorted[count - 1 - outside]));
            log_chance += ((count - outside) as f64 / (outside + 1) as f64).ln();
        }
        Self { median: median(values), interval }
    }

    pub fn verdict(&self, target: f64) -> Verdict {
        match self.interval {
            Some((low, _)) if low >= target => Verdict::Met,
            Some((_, high)) if high < target => Verdict::Missed,
            _ if self.median >= target => Verdict::LikelyMet,
            _ => Verdict::LikelyMissed,
        }
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", significant(self.median))?;
        let Some((low, high)) = self.interval else { return Ok(()) };
        write!(formatter, " ({} to {})", significant(low), significant(high))
    }
}

/// How a ratio stands to its target, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Missed,
    LikelyMissed,
    LikelyMet,
    Met,
}

impl Verdict {
    pub fn words(self) -> &'static str {
        match self {
            Self::Missed => "MISSED",
            Self::LikelyMissed => "missed, within noise",
            Self::LikelyMet => "met, within noise",
            Self::Met => "met",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first(count: u8) -> Estimate {
        Estimate::of(&Vec::from_iter((1..=count).rev().map(f64::from)))
    }

    #[test]
    fn intervals_are_the_sign_test_s_order_statistics() {
        assert_eq!(first(5), Estimate { median: 3.0, interval: None });
        assert_eq!(first(6), Estimate { median: 3.5, interval: Some((1.0, 6.0)) });
        assert_eq!(first(9).interval, Some((2.0, 8.0)));
        assert_eq!(first(15).interval, Some((4.0, 12.0)));
        assert_eq!(first(100).interval, Some((40.0, 61.0)));
    }

    #[test]
    fn verdict_is_firm_only_outside_the_interval() {
        use Verdict::*;
        let verdicts = [4.0, 8.0, 12.0, 12.1].map(|target| first(15).verdict(target));
        assert_eq!(verdicts, [Met, LikelyMet, LikelyMissed, Missed]);
    }
}
