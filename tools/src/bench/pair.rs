//! The two ranks of a benchmark, and how they time a pattern together.

use std::time::{Duration, Instant};

use anyhow::Result;
use halyard::{Deadline, Endpoint, Peer, Selector};
use halyard_bootstrap::Job;

/// The tag of all that is not measured traffic.
const CONTROL: u64 = u64::MAX;

/// A figure is the median of up to this many slices, so one interruption does not spoil it.
const SLICES: u32 = 5;

/// This rank's end.
pub struct Pair {
    pub endpoint: Endpoint,
    pub other: Peer,
    /// Whether this is rank 0, which keeps the time.
    pub leads: bool,
}

impl Pair {
    pub fn connect(job: &Job) -> Result<Self> {
        let endpoint = Endpoint::builder().open()?;
        let addresses = job.all_gather(endpoint.address().to_string().as_bytes())?;
        let other = endpoint.add_peer(&str::from_utf8(&addresses[1 - job.rank()])?.parse()?)?;
        endpoint.connect(other, Deadline::NEVER)?;
        Ok(Self { endpoint, other, leads: job.rank() == 0 })
    }

    /// The backend that carries the messages.
    pub fn backend(&self) -> String {
        self.endpoint.backend_of(self.other).unwrap_or_default()
    }

    /// Matches the other rank's messages with `tag`.
    pub fn selector(&self, tag: u64) -> Selector {
        Selector::tag(tag).from(self.other)
    }

    pub fn tell(&self, word: u64) -> Result<()> {
        Ok(self.endpoint.send(self.other, CONTROL, &word.to_le_bytes())?)
    }

    pub fn hear(&self) -> Result<u64> {
        let mut word = [0; 8];
        self.endpoint.receive(self.selector(CONTROL), &mut word, Deadline::NEVER)?;
        Ok(u64::from_le_bytes(word))
    }

    /// Both ranks call this with a `pattern` that repeats itself `count` times and returns how long
    /// that took. The leader gets the seconds of one repetition, measured for about `budget`.
    pub fn time(
        &self,
        budget: Duration,
        mut pattern: impl FnMut(u64) -> Result<Duration>,
    ) -> Result<f64> {
        if !self.leads {
            self.tell(0)?;
            while let count @ 1.. = self.hear()? {
                pattern(count)?;
            }
            return Ok(0.0);
        }
        self.hear()?;
        let mut run = |count| self.tell(count).and_then(|()| pattern(count));
        // The first run touches the memory, and finding the count that fills a slice warms the rest.
        run(1)?;
        let mut count = 1;
        while run(count)? < budget / (2 * SLICES) {
            count *= 2;
        }
        let (start, mut times) = (Instant::now(), vec![run(count)?]);
        while times.len() < SLICES as usize && start.elapsed() < budget {
            times.push(run(count)?);
        }
        self.tell(0)?;
        times.sort();
        Ok(times[(times.len() - 1) / 2].as_secs_f64() / count as f64)
    }
}
