//! The queues that kernels post to. Their side is `halyard/device/mlx5.cuh`.

mod check;
mod fleet;
mod image;
mod plan;
mod rail;
mod ringer;
mod survey;
mod window;

use std::collections::HashMap;

use halyard_config::{Settings, info, warn, warn_once};
use halyard_hal::plugin::queues::{AllGather, Finding, Job, LentGpu, Queues};
use halyard_hal::{Error, ErrorKind, Result, Span};

use self::fleet::Fleet;
use self::image::Image;
use self::plan::{Plan, Seat};
use self::window::Window;
use crate::bank::{Entry, Syndrome};
use crate::formats::kernels::{POSITION, SendQueue, TAIL_SHIFT, TICKET, UNLISTED, WINDOWS};

/// A queue's `failure` has this bit above its syndrome, so that it is never zero.
const FAILED: u64 = 1 << 16;

pub struct Export {
    // First, so that the NICs have stopped before any memory goes.
    fleet: Fleet,
    windows: HashMap<usize, Window>,
    image: Image,
    plan: Plan,
    /// The queues that a recovery has left failed. It may have wiped their entries.
    written_off: HashMap<usize, Syndrome>,
}

fn malformed(rank: usize) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("rank {rank} sent malformed mlx5 details"))
}

/// Whether the last request that kernels have published is complete, by the queue's latest entry.
fn has_drained(queue: &SendQueue, entry: &Entry) -> bool {
    let mark = (queue.turn & POSITION) - (queue.turn >> TAIL_SHIFT & 7);
    queue.completed >= mark
        || matches!(entry, Entry::Done(last) if last.wrapping_add(1) == mark as u16)
}

// SAFETY: only a plan and what is made from it hold the GPU, and a ringer is joined as it drops.
unsafe impl Queues for Export {
    fn open(settings: &Settings, job: Job, gpu: Option<LentGpu>, all: AllGather) -> Result<Self> {
        let plan = Plan::new(settings, job, gpu);
        let found = plan.as_ref().map_err(Error::clone).and_then(Fleet::best);
        let card = plan.iter().zip(&found).map(|(plan, (fleet, _))| fleet.card(plan)).next();
        let cards = all(&card.unwrap_or_default());
        let plan = plan?;
        let (fleet, refusals) = found?;
        let image = Image::new(&plan, &fleet, fleet.connect(&plan, &cards?)?)?;
        match refusals.first() {
            Some((_, why)) => {
                warn_once!("kernels use a slower mode of mlx5, {}: {why}", fleet.mode)
            }
            None => info!("kernels use {}", fleet.describe(&plan)),
        }
        Ok(Self { fleet, windows: HashMap::new(), image, plan, written_off: HashMap::new() })
    }

    fn state(&self) -> [u64; 2] {
        self.image.state()
    }

    unsafe fn register(&mut self, index: usize, memory: Span) -> Result<Vec<u8>> {
        assert!(index < WINDOWS);
        // SAFETY: the caller's promise.
        let (window, keys) = unsafe { Window::new(&self.plan, memory) }?;
        let window = self.windows.entry(index).insert_entry(window);
        window.get().publish(&mut self.image, index).map(|()| keys)
    }

    fn attach(&mut self, index: usize, keys: &[Vec<u8>]) -> Result<()> {
        let unknown =
            || Error::new(ErrorKind::Invalid, format_args!("window {index} is not registered"));
        let window = self.windows.get_mut(&index).ok_or_else(unknown)?;
        keys.iter()
            .enumerate()
            .try_for_each(|(rank, keys)| window.learn(&self.plan, rank, keys))?;
        window.publish(&mut self.image, index)
    }

    fn deregister(&mut self, index: usize) {
        if let Some(_window) = self.windows.remove(&index)
            && let Err(error) = self.image.set_keys(index, &[], 0)
        {
            warn!("cannot withdraw the keys of a window: {error}");
        }
    }

    /// With no code, it tells of a failure that no kernel may have seen: a wait for an answer times
    /// out when the question was lost.
    fn explain(&self, code: u64) -> String {
        if code & FAILED != 0 {
            return Syndrome(code as u16).to_string();
        }
        let describe = |seat: &Seat| {
            let Ok(Entry::Failed(syndrome)) = self.fleet.entry(seat) else { return None };
            let context = seat.context;
            let peer = seat.rank.map(|rank| format!(" to rank {rank}")).unwrap_or_default();
            Some(format!("an operation{peer} in context {context} had failed: {syndrome}"))
        };
        let mut seats =
            self.fleet.seats.iter().enumerate().filter(|it| !self.written_off.contains_key(&it.0));
        seats.find_map(|(_, seat)| describe(seat)).unwrap_or_default()
    }

    fn recover(&mut self) -> Result<bool> {
        let Self { fleet, image, plan, written_off, .. } = self;
        let (mut is_idle, mut refusal) = (true, None);
        image.mend(|index, queue| {
            // This closes the gap of a poster that gave up, and drops what was behind it.
            queue.reserved = queue.turn & TICKET;
            let seat = fleet.seats[index];
            let entry = match written_off.remove(&index) {
                Some(syndrome) => Entry::Failed(syndrome),
                None => fleet.entry(&seat)?,
            };
            let Entry::Failed(syndrome) = entry else {
                is_idle &= has_drained(queue, &entry);
                return Ok(false);
            };
            // Only both ends together could connect an RC queue again.
            if seat.rank.is_none() {
                let Err(error) = fleet.rails[seat.nic].revive(plan, seat.pair) else {
                    *queue = image.fresh_queue(plan, fleet, index);
                    return Ok(true);
                };
                refusal.get_or_insert(error);
            }
            // It stays failed, but idle.
            (queue.turn, queue.completed) = (queue.reserved | UNLISTED, queue.reserved & POSITION);
            written_off.insert(index, syndrome);
            if queue.failure == 0 {
                queue.failure = (queue.rank as u64) << 32 | FAILED | u64::from(syndrome.0);
            }
            Ok(true)
        })?;
        refusal.map_or(Ok(is_idle), Err)
    }

    fn examine(settings: &Settings, gpu: Option<LentGpu>, every_mode: bool) -> Vec<Finding> {
        if every_mode {
            survey::every_mode(settings, gpu)
        } else {
            survey::chosen_mode(settings, gpu)
        }
    }
}
