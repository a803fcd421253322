//! Runs the parser on any bytes with no socket, for property tests and for the fuzzer.

use halyard_hal::{Error, Flow, Header, Operation, Payload, Peer, Result, Sink, Span, Transfer};

use crate::reader::Reader;
use crate::transfers::{Delivery, Regions, Transfers};

const GUARD: u8 = 0xa5;
/// The length of the one get that is under way, with ticket 1, and of the one region, with key 1.
const LENGTH: usize = 64;

/// All that a stream has caused.
#[derive(Debug, Default, PartialEq)]
struct Effects {
    frames: Vec<(Header, Vec<u8>)>,
    finished: Vec<(u64, bool)>,
    got: Vec<u8>,
    failed: bool,
}

impl Sink for Effects {
    fn frame(&mut self, _: Peer, header: Header, payload: Payload<'_>) -> Flow {
        let mut bytes = Vec::new();
        payload.append_to(&mut bytes);
        self.frames.push((header, bytes));
        Flow::Continue
    }

    fn finished(&mut self, _: Peer, ticket: u64, result: Result<()>) {
        self.finished.push((ticket, result.is_ok()));
    }

    fn failed(&mut self, _: Peer, _: Error) {}
}

/// Parses `stream` as if reads gave `step` bytes each. Panics if it reaches memory that it may not.
fn parse(stream: &[u8], step: usize) -> Effects {
    let (mut memory, mut effects) = ([GUARD; 3 * LENGTH], Effects::default());
    let (mut reader, mut transfers) = (Reader::default(), Transfers::default());
    let local = Span::of_mut(&mut memory[LENGTH..2 * LENGTH]);
    let operation = Operation::Get;
    transfers.ask(&Transfer { ticket: 1, local, address: 0, key: 0, operands: [0; 2], operation });
    // Never read, and at a low address that random gets come near.
    let regions = Regions::from([(1, Span::new(LENGTH as *const u8, LENGTH))]);
    let (peer, sink) = (Peer::from_number(1), &mut effects);
    let mut delivery = Delivery::new(peer, sink, &mut transfers, &regions);
    effects.failed = stream.chunks(step).any(|bytes| {
        let landed = reader.room().len().min(bytes.len());
        // SAFETY: the reader vouches for its room.
        unsafe { Payload::from(bytes).copy_to_span(reader.room()) };
        reader.consume(landed, &bytes[landed..], &mut delivery).is_err()
    });
    for piece in std::iter::from_fn(|| transfers.next_piece()).filter(|it| !it.bytes.is_empty()) {
        let start = piece.bytes.address().addr();
        assert!(start >= LENGTH && start + piece.bytes.len() <= 2 * LENGTH);
    }
    assert!(memory[..LENGTH].iter().chain(&memory[2 * LENGTH..]).all(|&byte| byte == GUARD));
    Effects { got: memory[LENGTH..2 * LENGTH].into(), ..effects }
}

/// Panics unless `stream` is harmless, and means the same wherever reads cut it.
pub fn check_frames(stream: &[u8]) {
    let whole = parse(stream, usize::MAX);
    for step in [1, 7, 25] {
        assert_eq!(parse(stream, step), whole, "in reads of {step} bytes");
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use zerocopy::IntoBytes;

    use super::*;
    use crate::wire::{Head, MAX_PAYLOAD};

    fn frame(kind: u8, words: [u64; 2], payload: &[u8]) -> Vec<u8> {
        [Head::new(kind, words, payload.len()).as_bytes(), payload].concat()
    }

    /// Well-formed frames of the backend's own kinds, whose numbers are near the valid ones.
    fn near_misses() -> impl Strategy<Value = Vec<u8>> {
        let number = || prop_oneof![0..3u64, 0..200u64, (u64::MAX - 100)..];
        prop_oneof![
            (number(), number()).prop_map(|range| frame(
                Head::GET,
                [7, 1],
                <[_; 2]>::from(range).as_bytes()
            )),
            (number(), vec(any::<u8>(), 0..70)).prop_map(|(at, it)| frame(
                Head::PIECE,
                [1, at],
                &it
            )),
            number().prop_map(|unsent| frame(Head::REFUSAL, [1, unsent], &[])),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn frames_come_whole_wherever_reads_cut_them(
            frames in vec((0..Header::KINDS, any::<[u64; 2]>(), vec(any::<u8>(), 0..100)), 0..10),
            step in 1..200usize,
        ) {
            let stream: Vec<_> = frames.iter().flat_map(|it| frame(it.0, it.1, &it.2)).collect();
            let sent = frames.into_iter().map(|(kind, words, bytes)| (Header { words, kind }, bytes));
            prop_assert_eq!(parse(&stream, step).frames, Vec::from_iter(sent));
        }

        #[test]
        fn malformed_streams_reach_no_other_memory(
            frames in vec(near_misses(), 0..6),
            junk in vec(any::<u8>(), 0..100),
        ) {
            check_frames(&[frames.concat(), junk].concat());
        }
    }

    #[test]
    fn pieces_land_in_any_order_and_only_once() {
        let halves = [(32, [2; 32]), (0, [1; 32])].map(|(at, it)| frame(Head::PIECE, [1, at], &it));
        let effects = parse(&halves.concat(), 5);
        assert_eq!((effects.finished, effects.got), (vec![(1, true)], [[1; 32], [2; 32]].concat()));
        assert!(parse(&halves.concat().repeat(2), 5).failed);
    }

    #[test]
    fn overlong_frame_fails_before_its_payload_comes() {
        assert!(parse(Head::new(0, [0; 2], MAX_PAYLOAD + 1).as_bytes(), 100).failed);
    }
}
