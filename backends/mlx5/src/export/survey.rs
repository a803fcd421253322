//! What `halyard info` and `halyard selftest` say of the queues for kernels.

use halyard_config::Settings;
use halyard_config::mlx5::{Side, Transport};
use halyard_hal::Result;
use halyard_hal::plugin::queues::{Finding, Job, LentGpu};

use super::fleet::Fleet;
use super::plan::Plan;

const ALONE: Job = Job { rank: 0, ranks: 1, contexts: 1, counters: 0 };

fn finding(subject: impl ToString, outcome: Result<String>) -> Finding {
    let (subject, works) = (subject.to_string(), outcome.is_ok());
    Finding { subject, works, detail: outcome.unwrap_or_else(|error| error.to_string()) }
}

/// The mode that a communicator would get, and then why each faster one is ruled out.
pub fn chosen_mode(settings: &Settings, gpu: Option<LentGpu>) -> Vec<Finding> {
    let tried = Plan::new(settings, ALONE, gpu).and_then(|plan| {
        let (fleet, refusals) = Fleet::best(&plan)?;
        Ok((fleet.describe(&plan), refusals))
    });
    let (outcome, refusals) =
        tried.map_or_else(|error| (Err(error), Vec::new()), |it| (Ok(it.0), it.1));
    let refusals = refusals.into_iter().map(|(mode, error)| finding(mode, Err(error)));
    [finding("mode", outcome)].into_iter().chain(refusals).collect()
}

/// The adapters, and then each transport in each mode with each kind of request.
pub fn every_mode(settings: &Settings, gpu: Option<LentGpu>) -> Vec<Finding> {
    let (mut settings, mut findings) = (settings.clone(), Vec::new());
    (settings.mlx5_placement, settings.mlx5_doorbell) = (Side::Auto, Side::Auto);
    for (transport, subject) in [(Transport::Rc, "adapter"), (Transport::Dc, "DC")] {
        settings.mlx5_transport = transport;
        let plan = match Plan::new(&settings, ALONE, gpu) {
            Ok(plan) => plan,
            Err(error) => {
                findings.push(finding(subject, Err(error)));
                break;
            }
        };
        if findings.is_empty() {
            findings.extend(
                plan.adapters.iter().map(|adapter| finding(subject, Ok(adapter.to_string()))),
            );
        }
        for mode in plan.modes() {
            let way =
                Fleet::new(&plan, mode, true).map(|fleet| fleet.rails[0].bank.work.way.into());
            findings.push(finding(format_args!("{}, {mode}", plan.transport()), way));
        }
    }
    findings
}
