//! The traffic of each test. Buffers are ordinary heap memory, and all that arrives is checked.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use halyard::{Completed, Deadline, Outcome, Request};

use super::Test;
use super::pair::Pair;

const LINE: usize = 64;
const STAMP: usize = size_of::<u64>();
/// Messages in flight, where [`WINDOW_BYTES`] holds that many.
const WINDOW: usize = 64;
const WINDOW_BYTES: usize = 64 << 20;
pub const DATA: u64 = 0;

/// The seconds that one message of `test` takes at this size or depth.
pub fn measure(pair: &Pair, test: Test, step: usize, budget: Duration) -> Result<f64> {
    match test {
        Test::Latency => latency(pair, &Payload::new(step), budget),
        Test::Bandwidth => stream(pair, &Payload::new(step), budget),
        Test::Posted => posted(pair, &scattered(step), budget),
        Test::Unexpected => unexpected(pair, &scattered(step), budget),
    }
}

pub fn model(size: usize) -> Vec<u8> {
    (0..size).map(|at| (1 + at % 251) as u8).collect()
}

pub fn window_for(size: usize) -> usize {
    (WINDOW_BYTES / size).clamp(1, WINDOW)
}

/// Messages of one size. They differ only in their stamp.
struct Payload {
    model: Vec<u8>,
    line_sum: u64,
}

impl Payload {
    fn new(size: usize) -> Self {
        let model = model(size);
        Self { line_sum: Self::sum_lines(&model), model }
    }

    /// Reads a word of each cache line but the first.
    #[inline]
    fn sum_lines(message: &[u8]) -> u64 {
        let rest = message.get(LINE..).unwrap_or_default();
        let words = rest.chunks(LINE).filter_map(|line| line.first_chunk());
        words.fold(0, |sum, word| sum.wrapping_add(u64::from_ne_bytes(*word)))
    }

    /// Reads a message as a program that used it would.
    #[inline]
    fn consume(&self, message: &[u8], number: u64) -> Result<()> {
        let whole = message.len() == self.model.len() && Self::sum_lines(message) == self.line_sum;
        let numbered = match message.first_chunk() {
            Some(word) => u64::from_le_bytes(*word) == number,
            None => message.first() == Some(&(number as u8)),
        };
        ensure!(whole && numbered, "a message arrived with the wrong bytes");
        Ok(())
    }

    /// Checks every byte, outside the timing.
    fn verify(&self, message: &[u8]) -> Result<()> {
        let skip = if message.len() < STAMP { 1 } else { STAMP };
        ensure!(message[skip..] == self.model[skip..], "a message's body has the wrong bytes");
        Ok(())
    }
}

/// Waits for an operation to end well, and returns its buffer and its message's length.
#[inline(always)]
pub fn finish(pair: &Pair, request: Request) -> Result<(Vec<u8>, usize)> {
    let Completed { outcome, buffer, envelope, .. } =
        pair.endpoint.wait(request, Deadline::NEVER)?;
    match outcome {
        Outcome::Done => Ok((buffer, envelope.length)),
        Outcome::Failed(error) => Err(error.into()),
        Outcome::Truncated { .. } => bail!("a message was longer than its buffer"),
        _ => bail!("an operation was cancelled"),
    }
}

/// Numbers a message. A narrower store would stall the copy that follows it.
#[inline(always)]
fn stamp(message: &mut [u8], number: u64) {
    match message.first_chunk_mut::<STAMP>() {
        Some(word) => *word = number.to_le_bytes(),
        None => message[0] = number as u8,
    }
}

/// Each rank sends on the bytes that it has just received and read.
fn latency(pair: &Pair, payload: &Payload, budget: Duration) -> Result<f64> {
    let (endpoint, selector) = (&pair.endpoint, pair.selector(DATA));
    let (mut held, mut spare) = (payload.model.clone(), vec![0; payload.model.len()]);
    let round_trip = pair.time(budget, |count| {
        let start = Instant::now();
        for lap in 0..count {
            if pair.leads {
                stamp(&mut held, lap);
                endpoint.send(pair.other, DATA, &held)?;
            }
            let length = endpoint.receive(selector, &mut spare, Deadline::NEVER)?.length;
            payload.consume(spare.get(..length).unwrap_or_default(), lap)?;
            if pair.leads {
                mem::swap(&mut held, &mut spare);
            } else {
                endpoint.send(pair.other, DATA, &spare)?;
            }
        }
        Ok(start.elapsed())
    })?;
    payload.verify(&spare)?;
    Ok(round_trip / 2.0)
}

/// Starts this rank's end of the message with this number.
#[inline(always)]
fn begin(pair: &Pair, mut buffer: Vec<u8>, number: u64) -> halyard::Result<Request> {
    if pair.leads {
        stamp(&mut buffer, number);
        pair.endpoint.start_send(pair.other, DATA, buffer)
    } else {
        pair.endpoint.start_receive(pair.selector(DATA), buffer)
    }
}

/// The leader keeps a window of sends in flight, and the other rank a window of receives.
fn stream(pair: &Pair, payload: &Payload, budget: Duration) -> Result<f64> {
    let size = payload.model.len();
    let window = window_for(size);
    let mut idle = vec![if pair.leads { payload.model.clone() } else { vec![0; size] }; window];
    let mut pending = VecDeque::with_capacity(window);
    let per_window = pair.time(budget, |count| {
        let (start, messages) = (Instant::now(), count * window as u64);
        for (number, buffer) in (0..).zip(idle.drain(..)) {
            pending.push_back(begin(pair, buffer, number)?);
        }
        for number in 0..messages {
            let Some(oldest) = pending.pop_front() else { break };
            let (buffer, length) = finish(pair, oldest)?;
            if !pair.leads {
                payload.consume(&buffer[..length], number)?;
            }
            match number + window as u64 {
                next if next < messages => pending.push_back(begin(pair, buffer, next)?),
                _ => idle.push(buffer),
            }
        }
        if pair.leads { pair.hear().map(drop) } else { pair.tell(0) }?;
        Ok(start.elapsed())
    })?;
    idle.iter().try_for_each(|buffer| payload.verify(buffer))?;
    Ok(per_window / window as f64)
}

/// The tags below `depth`, shuffled in the same way on both ranks.
fn scattered(depth: usize) -> Vec<u64> {
    let mix = |tag: u64| tag.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    let mut tags: Vec<_> = (0..depth as u64).collect();
    tags.sort_by_cached_key(|tag| mix(mix(*tag)));
    tags
}

fn check_match(bytes: &[u8], tag: u64) -> Result<()> {
    ensure!(bytes == tag.to_le_bytes(), "a message matched the wrong receive");
    Ok(())
}

/// The leader posts a receive for each tag, then times their matching with sends in `order`.
fn posted(pair: &Pair, order: &[u64], budget: Duration) -> Result<f64> {
    let endpoint = &pair.endpoint;
    let mut batch = Vec::with_capacity(order.len());
    let mut lap = || {
        if !pair.leads {
            pair.hear()?;
            order.iter().try_for_each(|tag| endpoint.send(pair.other, *tag, &tag.to_le_bytes()))?;
            return Ok(Duration::ZERO);
        }
        let post = |tag| endpoint.start_receive(pair.selector(tag), vec![0xff; 8]);
        let requests = (0..order.len() as u64).map(post).collect::<Result<Vec<_>, _>>()?;
        let start = Instant::now();
        pair.tell(0)?;
        while batch.len() < order.len() {
            endpoint.wait_any(&mut batch, Deadline::NEVER);
        }
        let time = start.elapsed();
        for completed in batch.drain(..) {
            let posted = requests.get(completed.envelope.tag.low() as usize);
            ensure!(posted == Some(&completed.request), "a message matched the wrong receive");
            check_match(completed.bytes(), completed.envelope.tag.low())?;
        }
        Ok(time)
    };
    Ok(pair.time(budget, |count| (0..count).map(|_| lap()).sum())? / order.len() as f64)
}

/// The leader lets a message with each tag arrive, then times receiving them in `order`.
fn unexpected(pair: &Pair, order: &[u64], budget: Duration) -> Result<f64> {
    let endpoint = &pair.endpoint;
    let lap = || {
        if !pair.leads {
            // Under a low eager limit, a send that blocks would wait for its receive.
            let send = |tag: u64| endpoint.start_send(pair.other, tag, tag.to_le_bytes().to_vec());
            let sends = (0..order.len() as u64).map(send).collect::<Result<Vec<_>, _>>()?;
            pair.tell(0)?;
            pair.hear()?;
            sends.into_iter().try_for_each(|send| finish(pair, send).map(drop))?;
            return Ok(Duration::ZERO);
        }
        pair.hear()?;
        let (start, mut word) = (Instant::now(), [0; 8]);
        for &tag in order {
            endpoint.receive(pair.selector(tag), &mut word, Deadline::NEVER)?;
            check_match(&word, tag)?;
        }
        let time = start.elapsed();
        pair.tell(0).map(|()| time)
    };
    Ok(pair.time(budget, |count| (0..count).map(|_| lap()).sum())? / order.len() as f64)
}
