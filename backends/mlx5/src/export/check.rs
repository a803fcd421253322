//! Requests from a rank to itself, which show that a mode works before any kernel relies on it.
//!
//! A doorbell that was mapped without complaint may still lead nowhere, so they are rung as kernels
//! will ring: by a store of the GPU's, or by the host thread.

use std::thread;
use std::time::{Duration, Instant};

use halyard_hal::plugin::queues::Gpu;
use halyard_hal::{Error, ErrorKind, Result};
use zerocopy::IntoBytes;

use super::plan::Plan;
use super::rail::Rail;
use crate::formats::firmware::{OPCODE_ATOMIC_MASKED_CS, OPCODE_ATOMIC_MASKED_FA};
use crate::request::{Place, Work};
use crate::sender::Sender;

const PATTERN: u64 = 0x0123_4567_89ab_cdef;

pub struct Check<'a> {
    plan: &'a Plan,
    rail: &'a Rail,
    vector: Vec<u8>,
    pub sender: Sender,
    /// Two words of the scratch memory, as a target and as a local buffer.
    word: Place,
    result: Place,
}

impl<'a> Check<'a> {
    /// `pair` is new, and reaches its own rail.
    pub fn new(plan: &'a Plan, rail: &'a Rail, pair: usize) -> Result<Self> {
        let segments = rail.vector_segments(&rail.address())?;
        Ok(Self {
            plan,
            rail,
            vector: rail.vector(&rail.address(), segments)?.as_bytes()[..segments * 16].into(),
            sender: Sender::new(pair),
            word: Place { address: plan.scratch.at(0), key: rail.scratch.remote_key() },
            result: Place { address: plan.scratch.at(8), key: rail.scratch.local_key() },
        })
    }

    pub fn put(&mut self) -> Result<()> {
        let work = Work::Store { to: self.word, bytes: PATTERN.as_bytes() };
        self.run("a put", &work, [0, 0], [PATTERN, 0])
    }

    /// Each other kind of request that kernels use.
    pub fn the_rest(&mut self) -> Result<()> {
        let Self { word, result, .. } = *self;
        let fetched =
            if self.rail.bank.adapter.can.big_endian_fetches { PATTERN.to_be() } else { PATTERN };
        let narrow = u64::from((PATTERN as u32).to_be());
        let (value, expected, length) = (1, PATTERN, 8);
        self.run(
            "a write",
            &Work::Write { to: word, from: result, length },
            [0, PATTERN],
            [PATTERN; 2],
        )?;
        for (name, work, after) in [
            ("a NOP", Work::Nop, [PATTERN, 0]),
            ("a read", Work::Read { into: result, from: word, length }, [PATTERN; 2]),
            ("an add", Work::FetchAdd { word, result, value }, [PATTERN + 1, fetched]),
            (
                "a compare-swap",
                Work::CompareSwap { word, result, value, expected },
                [value, fetched],
            ),
        ] {
            self.run(name, &work, [PATTERN, 0], after)?;
        }
        for (width, earlier) in [(4, narrow), (8, fetched)] {
            // The first is an exclusive or, and the second replaces one byte whatever the word holds.
            for (name, opcode, operands, left) in [
                ("add", OPCODE_ATOMIC_MASKED_FA, &[0xff, !0][..], PATTERN ^ 0xff),
                ("compare-swap", OPCODE_ATOMIC_MASKED_CS, &[!0, 0, 0xff, 0], PATTERN | 0xff),
            ] {
                let name = format!("a masked {name} on {width} bytes");
                let work = Work::Masked { opcode, width, word, result, operands };
                self.run(&name, &work, [PATTERN, 0], [left, earlier])?;
            }
        }
        Ok(())
    }

    fn run(
        &mut self,
        name: &str,
        work: &Work<'_>,
        before: [u64; 2],
        after: [u64; 2],
    ) -> Result<()> {
        let port = &self.rail.bank.adapter.port;
        let failed = |kind, why: String| {
            Error::new(kind, format_args!("{name} from {port} to itself {why}"))
        };
        let mut found = [0u64; 2];
        self.plan.scratch.write(0, before.as_bytes())?;
        for work in [work, &Work::Dump(self.result)] {
            match self.complete(work) {
                Ok(true) => {}
                Ok(false) => {
                    let limit = self.plan.settings.mlx5_check_timeout;
                    return Err(failed(
                        ErrorKind::TimedOut,
                        format!("did not complete in {limit:?}"),
                    ));
                }
                Err(error) => return Err(failed(error.kind(), format!("failed: {error}"))),
            }
        }
        self.plan.scratch.read(0, found.as_mut_bytes())?;
        match found == after {
            true => Ok(()),
            false => Err(failed(ErrorKind::Protocol, format!("left {found:x?}, not {after:x?}"))),
        }
    }

    /// Says whether it completed in time.
    fn complete(&mut self, work: &Work<'_>) -> Result<bool> {
        let (bank, pair, start) = (&*self.rail.bank, self.sender.pair, Instant::now());
        self.sender.write(bank, work, &self.vector, true)?;
        let chime = bank.announce(pair, self.sender.posted as u16)?;
        match (self.rail.doorbell(pair), self.plan.gpu) {
            (0, _) => {}
            // SAFETY: the rail keeps its doorbells mapped.
            (doorbell, Some(gpu)) => unsafe { gpu.store(doorbell, chime) }?,
            (_, None) => bank.pairs[pair].uar.ring(chime),
        }
        loop {
            // The clock comes first, so that a process that was stopped meanwhile looks once more.
            let is_late = start.elapsed() > self.plan.settings.mlx5_check_timeout;
            self.sender.poll(bank)?;
            if self.sender.is_idle() || is_late {
                return Ok(self.sender.is_idle());
            }
            thread::sleep(Duration::from_micros(50));
        }
    }
}
