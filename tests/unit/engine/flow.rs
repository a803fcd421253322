//! Back-pressure: memory stays bounded, and no correct program stops.

use halyard::Selector;

use super::*;

const TIGHT: Changes = &[("UNEXPECTED_BYTES", "256K"), ("UNEXPECTED_HEADERS", "64")];

#[test]
fn matched_receive_finishes_behind_or_ahead_of_unmatched_data() {
    in_time(|| {
        for awaited in [0, 199] {
            let pair = Pair::new(TIGHT);
            let message = |n: u64| pattern(n as usize, if n == 0 { 4 << 20 } else { 20_000 });
            (0..200).for_each(|n| _ = pair.sender.start_send(pair.to, n, message(n)).unwrap());
            pair.spin(1000);
            assert!(pair.receiver.statistics().get("flow.payloads_deferred") > 0);
            for n in [awaited].into_iter().chain((0..200).filter(|&n| n != awaited)) {
                let receive =
                    pair.receiver.start_receive(Selector::tag(n), vec![0; message(n).len()]);
                assert_holds(&pair.received(receive.unwrap()), &message(n));
            }
            pair.flush();
        }
    });
}

#[test]
fn held_sender_is_released_only_for_what_could_match_it() {
    in_time(|| {
        for by_probe in [false, true] {
            let pair = Pair::new(TIGHT);
            let this = pair.receiver.add_peer(&pair.receiver.address()).unwrap();
            pair.receiver.start_receive(Selector::ANY.from(this), vec![]).unwrap();
            (0..20_000).for_each(|n| _ = pair.sender.start_send(pair.to, n, vec![]).unwrap());
            pair.spin(5000);
            let count = |name| pair.receiver.statistics().get(name);
            assert!(count("matching.unexpected") < 2000 && count("flow.senders_held") == 1);

            let last = Selector::tag(19_999).from(pair.from);
            if by_probe {
                pair.until(|| pair.receiver.probe(last, Duration::ZERO).unwrap());
            } else {
                assert_holds(
                    &pair.received(pair.receiver.start_receive(last, vec![]).unwrap()),
                    &[],
                );
            }
            assert!(count("flow.headers_over_budget") > 10_000);
        }
    });
}

#[test]
fn inject_gets_through_when_only_headers_may_travel() {
    in_time(|| {
        let pair = Pair::new(&[("UNEXPECTED_BYTES", "64K")]);
        for n in 0..500 {
            pair.until(|| {
                pair.sender.inject(pair.to, n, &pattern(n as usize, 4000)).unwrap().then_some(())
            });
        }
        for n in (0..500).rev() {
            let receive = pair.receiver.start_receive(Selector::tag(n), vec![0; 4000]).unwrap();
            assert_holds(&pair.received(receive), &pattern(n as usize, 4000));
        }
        pair.flush();
        assert!(pair.receiver.statistics().get("rendezvous.messages") > 100);
    });
}
