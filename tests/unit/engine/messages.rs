//! What sends, receives, probes and cancels promise.

use std::io::{IoSlice, IoSliceMut};
use std::sync::{Arc, Mutex};
use std::thread;

use halyard::{ErrorKind, Selector, Tag};

use super::*;

#[test]
fn early_receives_get_messages_of_every_size_in_send_order() {
    Pair::each(|pair| {
        let receives =
            LENGTHS.map(|_| pair.receiver.start_receive(Selector::ANY, vec![0; 2 << 20]).unwrap());
        let sends = LENGTHS
            .map(|length| pair.sender.start_send(pair.to, 1, pattern(length, length)).unwrap());
        for ((receive, send), length) in receives.into_iter().zip(sends).zip(LENGTHS) {
            assert_holds(&pair.received(receive), &pattern(length, length));
            assert_holds(&pair.sent(send), &pattern(length, length));
        }
        let counted = pair.sender.statistics();
        let sum = |name| ["shm", "tcp"].map(|it| counted.get(&format!("backends.{it}.{name}")));
        assert_eq!(sum("messages_sent").iter().sum::<u64>(), LENGTHS.len() as u64);
        assert_eq!(sum("bytes_sent").iter().sum::<u64>(), LENGTHS.iter().sum::<usize>() as u64);
    });
}

#[test]
fn late_receives_get_messages_in_send_order_however_much_has_arrived() {
    Pair::each(|pair| {
        for head_start in [0, 1, 3, 1000] {
            for length in LENGTHS.into_iter().rev() {
                pair.sender.start_send(pair.to, 1, pattern(length, length)).unwrap();
            }
            for length in LENGTHS.into_iter().rev() {
                pair.spin(head_start);
                let receive =
                    pair.receiver.start_receive(Selector::tag(1), vec![0; length]).unwrap();
                assert_holds(&pair.received(receive), &pattern(length, length));
            }
        }
    });
}

#[test]
fn endpoint_sends_to_itself() {
    in_time(|| {
        let endpoint = builder(&[]).open().unwrap();
        let this = endpoint.add_peer(&endpoint.address()).unwrap();
        for length in LENGTHS {
            endpoint.start_send(this, 2, pattern(3, length)).unwrap();
            let mut bytes = vec![0; length];
            assert_eq!(endpoint.receive(Selector::ANY, &mut bytes, DEADLINE).unwrap().peer, this);
            assert!(bytes == pattern(3, length));
        }
        assert_eq!(endpoint.statistics().get("backends.self.messages_sent"), LENGTHS.len() as u64);
    });
}

#[test]
fn masks_cover_all_96_bits_and_the_source() {
    Pair::each(|pair| {
        let tags = [Tag::wide(1, 1 << 31), Tag::wide(1 << 63, 5), Tag::wide(1, 5)];
        tags.into_iter().for_each(|tag| _ = pair.sender.start_send(pair.to, tag, vec![]).unwrap());
        let this = pair.receiver.add_peer(&pair.receiver.address()).unwrap();
        let find =
            |selector| pair.receiver.probe(selector, Duration::ZERO).unwrap().map(|it| it.tag);
        pair.until(|| find(Selector::tag(tags[2])));
        assert_eq!(find(Selector::tag(1)), None);
        assert_eq!(find(Selector::tag(1).ignoring(Tag::wide(0, 7))), Some(tags[2]));
        assert_eq!(find(Selector::tag(Tag::wide(0, 5)).ignoring(u64::MAX)), Some(tags[1]));
        assert_eq!(find(Selector::ANY.from(pair.from)), Some(tags[0]));
        assert_eq!(find(Selector::ANY.from(this)), None);
    });
}

#[test]
fn truncation_gives_both_lengths_and_spares_the_next_message() {
    Pair::each(|pair| {
        for (length, late) in
            LENGTHS[1..].iter().flat_map(|&length| [(length, false), (length, true)])
        {
            for room in [0, length / 2, length - 1] {
                let send = pair.sender.start_send(pair.to, 0, pattern(1, length)).unwrap();
                pair.spin(if late { 400 } else { 0 });
                let done = pair
                    .received(pair.receiver.start_receive(Selector::ANY, vec![0; room]).unwrap());
                assert!(
                    matches!(done.outcome, Outcome::Truncated { received } if received == room)
                );
                assert!(done.envelope.length == length && done.bytes() == pattern(1, room));
                assert!(matches!(pair.sent(send).outcome, Outcome::Done));
            }
        }
    });
}

#[test]
fn synchronous_send_completes_only_once_matched() {
    Pair::each(|pair| {
        for length in [0, 8, 100_000] {
            let send = pair.sender.start_send_synchronous(pair.to, 0, pattern(0, length)).unwrap();
            pair.spin(1000);
            assert!(pair.sender.test(send).unwrap().is_none());
            let receive = pair.receiver.start_receive(Selector::ANY, vec![0; length]).unwrap();
            assert_holds(&pair.sent(send), &pattern(0, length));
            assert_holds(&pair.received(receive), &pattern(0, length));
        }
    });
}

#[test]
fn claimed_message_is_hidden_from_other_receives() {
    Pair::each(|pair| {
        for length in LENGTHS {
            pair.sender.start_send(pair.to, 4, pattern(1, length)).unwrap();
            pair.sender.start_send(pair.to, 4, pattern(2, 5)).unwrap();
            let (claim, envelope) =
                pair.until(|| pair.receiver.claim(Selector::ANY, Duration::ZERO).unwrap());
            assert_eq!(
                (envelope.peer, envelope.tag, envelope.length),
                (pair.from, Tag::new(4), length)
            );
            let other = pair.receiver.start_receive(Selector::ANY, vec![0; 5]).unwrap();
            assert_holds(&pair.received(other), &pattern(2, 5));
            let claimed = pair.receiver.start_receive_claimed(claim, vec![0; length]).unwrap();
            assert_holds(&pair.received(claimed), &pattern(1, length));
            let again = pair.receiver.start_receive_claimed(claim, vec![]);
            assert_eq!(again.unwrap_err().kind(), ErrorKind::Invalid);
        }
    });
}

#[test]
fn cancelled_receive_leaves_the_message_to_the_next() {
    Pair::each(|pair| {
        let [first, second] =
            [(); 2].map(|()| pair.receiver.start_receive(Selector::ANY, vec![0]).unwrap());
        pair.receiver.cancel(first);
        pair.sender.start_send(pair.to, 0, vec![9]).unwrap();
        assert!(matches!(pair.received(first).outcome, Outcome::Cancelled));
        assert_holds(&pair.received(second), &[9]);
        assert_eq!(pair.receiver.test(first).unwrap_err().kind(), ErrorKind::Invalid);
    });
}

#[test]
fn send_cancelled_against_a_racing_receive_is_cancelled_or_delivered() {
    Pair::each(|pair| {
        let (bytes, mut outcomes) = (pattern(0, 200_000), [0; 2]);
        for round in 0..200 {
            let send = pair.sender.start_send(pair.to, round, bytes.clone()).unwrap();
            let post =
                || pair.receiver.start_receive(Selector::tag(round), vec![0; bytes.len()]).unwrap();
            let early = (round % 3 == 0).then(post);
            pair.spin(round as usize % 4);
            pair.sender.cancel(send);
            pair.spin(round as usize % 5);
            let receive = early.unwrap_or_else(post);
            let cancelled = matches!(pair.sent(send).outcome, Outcome::Cancelled);
            outcomes[usize::from(cancelled)] += 1;
            if cancelled {
                pair.spin(10);
                pair.receiver.cancel(receive);
                assert!(matches!(pair.received(receive).outcome, Outcome::Cancelled));
            } else {
                assert_holds(&pair.received(receive), &bytes);
            }
        }
        assert!(outcomes[0] > 0 && outcomes[1] > 0, "one side always won: {outcomes:?}");
    });
}

#[test]
fn inject_says_full_while_sends_queue() {
    Pair::each(|pair| {
        // More than the socket buffers of a machine that is tuned for a fast network hold.
        let accepted = (0..2_000_000)
            .take_while(|&n| pair.sender.inject(pair.to, n, &[1; 100]).unwrap())
            .count();
        assert!((1..2_000_000).contains(&accepted));
        pair.sender.start_send(pair.to, accepted as u64, vec![1; 100]).unwrap();
        for n in 0..=accepted as u64 {
            let done =
                pair.received(pair.receiver.start_receive(Selector::ANY, vec![0; 100]).unwrap());
            assert_eq!((done.envelope.tag, done.bytes()), (n.into(), &[1; 100][..]));
        }
        assert!(
            pair.sender.inject(pair.to, 0, &[0; 4097]).unwrap_err().to_string().contains("4096")
        );
        pair.flush();
    });
}

#[test]
fn iovecs_may_be_cut_differently_at_each_end() {
    Pair::each(|Pair { sender, receiver, to, .. }| {
        let sending = thread::spawn(move || {
            for length in LENGTHS {
                let bytes = pattern(5, length);
                let (head, tail) = bytes.split_at(length / 3);
                sender.send_vectored(to, 0, &[head, &[], tail].map(IoSlice::new)).unwrap();
            }
        });
        for length in LENGTHS {
            let mut bytes = vec![0; length - length / 8];
            let mut parts: Vec<_> = bytes.chunks_mut(length / 5 + 1).map(IoSliceMut::new).collect();
            assert_eq!(
                receiver.receive_vectored(Selector::ANY, &mut parts, DEADLINE).unwrap().length,
                length
            );
            assert!(bytes == pattern(5, bytes.len()));
        }
        sending.join().unwrap();
    });
}

#[test]
fn long_message_arrives_while_its_sender_makes_no_calls() {
    in_time(|| {
        let (pair, bytes) = (Pair::new(&[]), pattern(1, 8 << 20));
        pair.sender.start_send(pair.to, 0, bytes.clone()).unwrap();
        let receive = pair.receiver.start_receive(Selector::ANY, vec![0; bytes.len()]).unwrap();
        assert_holds(&pair.receiver.wait(receive, DEADLINE).unwrap(), &bytes);
        pair.flush();
    });
}

#[test]
fn receiver_with_a_long_send_of_its_own_still_needs_no_calls_from_the_sender() {
    in_time(|| {
        let (pair, bytes) = (Pair::new(&[]), pattern(1, 1 << 20));
        pair.sender.start_send(pair.to, 0, bytes.clone()).unwrap();
        pair.receiver.start_send(pair.from, 0, bytes.clone()).unwrap();
        for end in [&pair.receiver, &pair.sender] {
            let receive = end.start_receive(Selector::ANY, vec![0; bytes.len()]).unwrap();
            assert_holds(&end.wait(receive, DEADLINE).unwrap(), &bytes);
        }
        pair.flush();
    });
}

#[test]
fn message_that_outgrows_the_caches_fills_exactly_its_buffer() {
    in_time(|| {
        let (pair, bytes) = (Pair::new(&[("SHM_CMA", "no")]), pattern(2, (17 << 20) + 5));
        let Pair { sender, receiver, to, .. } = pair;
        let sent = bytes.clone();
        let sending =
            thread::spawn(move || (0..2).for_each(|_| sender.send(to, 0, &sent).unwrap()));
        for room in [bytes.len(), bytes.len() - 100_001] {
            let mut whole = vec![0; room + 128];
            receiver.receive(Selector::ANY, &mut whole[3..][..room], DEADLINE).unwrap();
            assert!(whole[3..][..room] == bytes[..room]);
            assert!(whole[..3].iter().chain(&whole[3 + room..]).all(|&byte| byte == 0));
        }
        sending.join().unwrap();
    });
}

#[test]
fn handlers_run_in_order_and_may_reply() {
    Pair::each(|pair| {
        let replies = Arc::new(Mutex::new(Vec::new()));
        let log = replies.clone();
        pair.sender.on_active(2, move |_, reply| log.lock().unwrap().push(reply.payload.clone()));
        let requests =
            LENGTHS[..15].iter().map(|&length| pattern(length, length)).collect::<Vec<_>>();
        requests.iter().for_each(|request| pair.sender.send_active(pair.to, 1, request).unwrap());
        pair.spin(100);
        pair.receiver
            .on_active(1, |this, asked| this.send_active(asked.source, 2, &asked.payload).unwrap());
        pair.until(|| (replies.lock().unwrap().len() == requests.len()).then_some(()));
        assert!(*replies.lock().unwrap() == requests);
    });
}

#[test]
fn panicking_handler_withdraws_the_borrowed_buffer() {
    in_time(|| {
        let pair = Pair::new(&[]);
        pair.receiver.on_active(0, |_, _| panic!("as intended"));
        pair.sender.send_active(pair.to, 0, &[]).unwrap();
        let mut borrowed = [0];
        let receive = || pair.receiver.receive(Selector::ANY, &mut borrowed, DEADLINE);
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(receive)).is_err());
        pair.sender.send(pair.to, 0, &[1]).unwrap();
        assert_holds(
            &pair.received(pair.receiver.start_receive(Selector::ANY, vec![0]).unwrap()),
            &[1],
        );
        assert_eq!(borrowed, [0]);
    });
}
