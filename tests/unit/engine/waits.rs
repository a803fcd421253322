//! Waits end when they should: on work, on a deadline, and for every thread.

use std::os::fd::AsFd;
use std::thread;

use halyard::{Deadline, ErrorKind, Selector};
use nix::poll::{PollFd, PollFlags, poll};

use super::*;

#[test]
fn deadline_passes_and_the_request_stays_pending() {
    in_time(|| {
        let (pair, short) = (Pair::new(&[]), Duration::from_millis(30));
        let receive = pair.receiver.start_receive(Selector::tag(1), vec![0]).unwrap();
        let start = Instant::now();
        assert_eq!(pair.receiver.wait(receive, short).unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(
            pair.receiver.receive(Selector::ANY, &mut [], short).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
        assert_eq!(pair.receiver.wait_any(&mut Vec::new(), Instant::now() + short), 0);
        assert!(start.elapsed() >= 3 * short);
        pair.sender.send(pair.to, 1, &[5]).unwrap();
        assert_holds(&pair.received(receive), &[5]);
    });
}

#[test]
fn completions_come_in_batches() {
    in_time(|| {
        let (pair, mut batch) = (Pair::new(&[]), Vec::new());
        let requests: Vec<_> =
            (0..3).map(|_| pair.receiver.start_receive(Selector::ANY, vec![]).unwrap()).collect();
        (0..3).for_each(|tag| pair.sender.send(pair.to, tag, &[]).unwrap());
        assert_eq!(pair.receiver.wait_any(&mut batch, DEADLINE), 3);
        assert!(batch.iter().map(|done| done.request).eq(requests));
    });
}

#[test]
fn descriptor_turns_readable_for_a_message_and_only_then() {
    in_time(|| {
        let pair = Pair::new(&[]);
        let readable =
            || poll(&mut [PollFd::new(pair.receiver.as_fd(), PollFlags::POLLIN)], 0u8) == Ok(1);
        for _ in 0..20 {
            let receive = pair.receiver.start_receive(Selector::ANY, vec![]).unwrap();
            while !pair.receiver.arm() {}
            assert!(!readable());
            pair.sender.send(pair.to, 0, &[]).unwrap();
            assert!(readable() && pair.receiver.test(receive).unwrap().is_some());
        }
    });
}

#[test]
fn arming_is_refused_once_for_what_a_later_test_brought_in() {
    in_time(|| {
        let Pair { sender, receiver, to, .. } = Pair::new(&[]);
        let [first, second] =
            [1, 2].map(|tag| receiver.start_receive(Selector::tag(tag), vec![]).unwrap());
        // One completes a request, and one would answer a probe.
        for tag in [1, 3] {
            while !receiver.arm() {}
            sender.send(to, tag, &[]).unwrap();
            assert!(receiver.test(second).unwrap().is_none());
            assert!(!receiver.arm(), "a loop would sleep on message {tag}");
        }
        while !receiver.arm() {}
        assert_holds(&receiver.test(first).unwrap().unwrap(), &[]);
    });
}

#[test]
fn sleeping_thread_still_wakes_after_another_has_armed() {
    in_time(|| {
        let endpoint = builder(&[("SPIN_TIME", "0")]).open_shared().unwrap();
        let this = endpoint.add_peer(&endpoint.address()).unwrap();
        for _ in 0..50 {
            thread::scope(|scope| {
                scope.spawn(|| endpoint.receive(Selector::ANY, &mut [], Deadline::NEVER).unwrap());
                thread::sleep(Duration::from_millis(2));
                endpoint.arm();
                endpoint.send(this, 0, &[]).unwrap();
            });
        }
    });
}

#[test]
fn threads_that_share_an_endpoint_all_get_their_messages() {
    in_time(|| {
        for (lock, spin_time) in [("spin", "1ms"), ("mutex", "0"), ("debug", "0")] {
            let open = || {
                builder(&[]).set("LOCK", lock).set("SPIN_TIME", spin_time).open_shared().unwrap()
            };
            let ends = [open(), open()];
            let exchange = |side: usize, tag: u64| {
                let (this, mut bytes) = (&ends[side], vec![0; 50_000]);
                // Half of the threads talk within one endpoint, where no frame wakes a sleeper.
                let peer =
                    this.add_peer(&ends[if tag < 2 { 1 - side } else { side }].address()).unwrap();
                let (out, back) = if tag < 2 { (tag, tag) } else { (tag, tag ^ 1) };
                for round in 0..300 {
                    let message = pattern(round, round * round % bytes.len());
                    let send = this.start_send(peer, out, message.clone()).unwrap();
                    let length =
                        this.receive(Selector::tag(back), &mut bytes, DEADLINE).unwrap().length;
                    assert!(bytes[..length] == message);
                    assert_holds(&this.wait(send, DEADLINE).unwrap(), &message);
                }
            };
            thread::scope(|scope| {
                (0..8).for_each(|n| _ = scope.spawn(move || exchange(n % 2, n as u64 / 2)))
            });
        }
    });
}
