//! The tests of latency and bandwidth on GPU memory. Every byte is checked after the timing.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use halyard::raw::{MemoryKind, SendMode, Span};
use halyard::{Deadline, Tag};
use halyard_cuda::{Context, DeviceMemory, Gpu};

use super::Test;
use super::pair::Pair;
use super::patterns::{DATA, finish, model, window_for};

/// The seconds that one message of `test` takes at this size. Ranks take the visible GPUs in turn.
pub fn measure(pair: &Pair, test: Test, size: usize, budget: Duration) -> Result<f64> {
    let gpus = Gpu::all()?;
    let context = Context::primary(&gpus[usize::from(!pair.leads) % gpus.len()])?;
    let slots = if test == Test::Latency { 2 } else { window_for(size) };
    let (memory, model) = (DeviceMemory::new(context, slots * size)?, model(size));
    let (blank, mut seen) = (vec![0; size], vec![0; size]);
    let is_source = |slot| pair.leads && (test != Test::Latency || slot == 0);
    for slot in 0..slots {
        memory.write(slot * size, if is_source(slot) { &model } else { &blank })?;
    }
    let span = |slot: usize| {
        Span::new((memory.address() as usize + slot * size) as *const u8, size)
            .with_kind(MemoryKind::Cuda)
    };
    // SAFETY: the memory is the pattern's alone. If that fails, it is never freed.
    let seconds = unsafe {
        match test {
            Test::Latency => latency(pair, [span(0), span(1)], budget),
            _ => stream(pair, &Vec::from_iter((0..slots).map(span)), budget),
        }
    };
    if seconds.is_err() {
        std::mem::forget(memory);
        return seconds;
    }
    for slot in usize::from(test == Test::Latency)..slots {
        memory.read(slot * size, &mut seen)?;
        ensure!(seen == model, "a message arrived with the wrong bytes");
    }
    // The free would hold up the next figure's copies.
    drop(memory);
    halyard_cuda::settle(Duration::from_secs(1));
    seconds
}

/// The other rank sends back what it received.
unsafe fn latency(pair: &Pair, [first, second]: [Span; 2], budget: Duration) -> Result<f64> {
    let (endpoint, selector, tag) = (&pair.endpoint, pair.selector(DATA), Tag::from(DATA));
    // SAFETY: the caller lends both spans.
    let send =
        |span: Span| unsafe { endpoint.send_raw(pair.other, tag, span.into(), SendMode::Standard) };
    let round_trip = pair.time(budget, |count| {
        let start = Instant::now();
        for _ in 0..count {
            pair.leads.then(|| send(first)).transpose()?;
            // SAFETY: as above.
            unsafe { endpoint.receive_raw(selector, second.into(), Deadline::NEVER) }?;
            (!pair.leads).then(|| send(second)).transpose()?;
        }
        Ok(start.elapsed())
    })?;
    Ok(round_trip / 2.0)
}

/// One message is in flight for each span.
unsafe fn stream(pair: &Pair, spans: &[Span], budget: Duration) -> Result<f64> {
    let (endpoint, selector, tag) = (&pair.endpoint, pair.selector(DATA), Tag::from(DATA));
    // SAFETY: the caller lends the spans, and each is in one operation at a time.
    let begin = |span: Span| unsafe {
        match pair.leads {
            true => {
                endpoint.start_send_raw(pair.other, tag, span.into(), SendMode::Standard, 0, drop)
            }
            false => endpoint.start_receive_raw(selector, span.into(), 0, drop),
        }
    };
    let per_window = pair.time(budget, |count| {
        let (start, mut pending) = (Instant::now(), VecDeque::new());
        for &span in spans.iter().cycle().take(count as usize * spans.len()) {
            let full = pending.len() == spans.len();
            pending.pop_front_if(|_| full).map(|oldest| finish(pair, oldest)).transpose()?;
            pending.push_back(begin(span)?);
        }
        pending.into_iter().try_for_each(|request| finish(pair, request).map(drop))?;
        if pair.leads { pair.hear().map(drop) } else { pair.tell(0) }?;
        Ok(start.elapsed())
    })?;
    Ok(per_window / spans.len() as f64)
}
