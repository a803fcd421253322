//! The matcher against two plain lists.

use halyard_hal::{Peer, Selector, Tag};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Key, Pattern, Posted, Unexpected};
use crate::slab::Slab;

#[derive(Clone, Debug)]
enum Step {
    Post(Selector),
    Arrive(Peer, Tag),
    Probe(Selector),
    CancelReceive(usize),
    CancelMessage(usize),
}

/// Spreads six bits over both words of a tag.
fn tag(bits: u64) -> Tag {
    Tag::wide(bits & 3 | (bits >> 2 & 3) << 62, (bits as u32 >> 4) << 30)
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    // The weights vary by case, so that either queue grows deep; 64 masks overflow the tables.
    (1..8u32, 1..8u32, prop_oneof![Just(1u64), Just(3), Just(64)]).prop_flat_map(|(posts, arrivals, masks)| {
        let peer = (0..6u32).prop_map(Peer::from_number);
        let selector = (prop::option::weighted(0.8, peer.clone()), 0..64u64, 0..masks)
            .prop_map(|(source, bits, mask)| Selector::tag(tag(bits)).from(source).ignoring(tag(mask)));
        let step = prop_oneof![
            posts * 2 => selector.clone().prop_map(Step::Post),
            arrivals * 2 => (peer, 0..64u64).prop_map(|(peer, bits)| Step::Arrive(peer, tag(bits))),
            2 => selector.prop_map(Step::Probe),
            1 => any::<usize>().prop_map(Step::CancelReceive),
            1 => any::<usize>().prop_map(Step::CancelMessage),
        ];
        prop::collection::vec(step, 0..1500)
    })
}

fn fits(selector: &Selector, peer: Peer, tag: Tag) -> bool {
    selector.source.is_none_or(|source| source == peer)
        && (selector.tag.bits() ^ tag.bits()) & !selector.ignore.bits() == 0
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_search_agrees_with_a_plain_list(steps in steps()) {
        let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
        let (mut receives, mut messages) = (Vec::new(), Vec::<(u32, Peer, Tag)>::new());
        let mut indices = Slab::default();
        for step in steps {
            match step {
                Step::Post(selector) | Step::Probe(selector) => {
                    let at = messages.iter().position(|&(_, peer, tag)| fits(&selector, peer, tag));
                    let found = unexpected.find(Pattern::new(selector));
                    prop_assert_eq!(found, at.map(|at| messages[at].0));
                    match (step, at) {
                        (Step::Probe(_), _) => {}
                        (_, Some(at)) => {
                            unexpected.remove(messages[at].0);
                            indices.remove(messages.remove(at).0);
                        }
                        (_, None) => {
                            let number = posted.last_number();
                            let handle = posted.push(Pattern::new(selector), number);
                            receives.push(((number, handle), selector));
                        }
                    }
                }
                Step::Arrive(peer, tag) => {
                    let at = receives.iter().position(|(_, selector)| fits(selector, peer, tag));
                    let expected = at.map(|at| receives.remove(at).0);
                    prop_assert_eq!(posted.take(Key::new(peer, tag)).copied(), expected.map(|it| it.0));
                    if let Some((_, handle)) = expected {
                        prop_assert!(posted.remove(handle).is_none());
                    } else {
                        let index = indices.insert(()).index();
                        unexpected.push(index, Key::new(peer, tag));
                        messages.push((index, peer, tag));
                    }
                }
                Step::CancelReceive(at) if !receives.is_empty() => {
                    let ((number, handle), _) = receives.remove(at % receives.len());
                    prop_assert_eq!(posted.remove(handle).map(|entry| entry.value), Some(number));
                }
                Step::CancelMessage(at) if !messages.is_empty() => {
                    let (index, ..) = messages.remove(at % messages.len());
                    unexpected.remove(index);
                    indices.remove(index);
                }
                _ => {}
            }
        }
    }
}

#[test]
fn masks_beyond_the_tables_still_match_and_are_counted() {
    let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
    let peer = Peer::from_number(1);
    let pattern = |i: u64| Pattern::new(Selector::tag(i << 32).ignoring(i));
    for i in 0..100 {
        posted.push(pattern(i), i);
        unexpected.push(i as u32, Key::new(peer, Tag::new(i << 32)));
    }
    for i in (0..100).rev() {
        assert_eq!(posted.take(Key::new(peer, Tag::new(i << 32))), Some(&i));
        assert_eq!(unexpected.find(pattern(i)), Some(i as u32));
    }
    assert!(posted.linear_searches > 0 && unexpected.linear_searches > 0);
}

/// Filing starts and stops with the order of the traffic, which random steps seldom keep for long.
#[test]
fn bursts_match_rightly_as_their_order_changes() {
    let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
    let peer = Peer::from_number(1);
    let key = |i: u32| Key::new(peer, Tag::new(i.into()));
    let pattern = |i: u32| Pattern::new(Selector::tag(u64::from(i)).from(peer));
    for (count, stride) in [(500, 1), (500, 7), (3, 1), (500, 499), (500, 1), (500, 1), (20, 7)] {
        for i in 0..count {
            posted.push(pattern(i), i);
            unexpected.push(i, key(i));
        }
        for i in (0..count).map(|at| at * stride % count) {
            assert_eq!(posted.take(key(i)), Some(&i));
            assert_eq!(unexpected.find(pattern(i)), Some(i));
            unexpected.remove(i);
        }
        assert_eq!((posted.len(), unexpected.iter().count()), (0, 0));
    }
}

#[test]
fn patterns_that_differ_only_in_their_masks_do_not_share_a_chain() {
    let exact = Selector::tag(0).from(Peer::from_number(0));
    let masked = [exact, exact.ignoring(i32::MAX as u64), exact.from(None), Selector::ANY];
    let patterns = masked.map(Pattern::new);
    let (mut table, mut nodes) = (super::table::Table::default(), crate::list::Nodes::default());
    nodes.cover(999);
    (0..1000).for_each(|index| table.insert(&mut nodes, index, |_, ()| patterns[0].digest()));
    let lengths = patterns.map(|pattern| nodes.walk(table.chain(pattern.digest())).count());
    assert_eq!(lengths, [1000, 0, 0, 0]);
}

#[test]
fn shallow_disorder_ends_the_filing_that_a_deep_search_began() {
    let (mut posted, peer) = (Posted::default(), Peer::from_number(1));
    let pattern = |tag: u64| Pattern::new(Selector::tag(tag).from(peer));
    let mut exchange = |depth: u64| {
        (0..depth).for_each(|tag| _ = posted.push(pattern(tag), ()));
        assert!((0..depth).rev().all(|tag| posted.take(Key::new(peer, tag.into())).is_some()));
        posted.append(pattern(0), ()).and_then(|handle| posted.remove(handle)).is_some()
    };
    assert!(!exchange(100));
    assert_eq!((0..100).map(|_| exchange(2)).last(), Some(true));
}
