//! A wait that sleeps wakes for what it needs, also while another thread watches the endpoint.

use std::thread;

use halyard::{Deadline, Selector, SharedEndpoint};

use super::*;

/// Time for a thread to fall asleep.
const DOZE: Duration = Duration::from_millis(50);

/// Runs `test` while another thread sleeps in a receive that no peer can match.
fn beside_a_sleeper(endpoint: &SharedEndpoint, test: impl FnOnce()) {
    let this = endpoint.add_peer(&endpoint.address()).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| endpoint.receive(Selector::ANY.from(this), &mut [], DEADLINE).unwrap());
        thread::sleep(DOZE);
        test();
        endpoint.send(this, 0, &[]).unwrap();
    });
}

#[test]
fn flush_over_tcp_ends_beside_a_sleeper() {
    in_time(|| {
        let (sender, receiver) =
            (builder(TCP).open_shared().unwrap(), builder(TCP).open().unwrap());
        let (to, mut sent) = (sender.add_peer(&receiver.address()).unwrap(), 0);
        // The last of these stays in the socket, and only an acknowledgement tells of its leaving.
        while sender.flush(2 * DOZE).is_ok() {
            sender.start_send(to, 0, vec![0; 32 << 10]).unwrap();
            sent += 1;
        }
        beside_a_sleeper(&sender, || {
            let receiving = thread::spawn(move || {
                thread::sleep(DOZE);
                (0..sent)
                    .for_each(|_| _ = receiver.receive(Selector::ANY, &mut [], DEADLINE).unwrap());
                receiver
            });
            sender.flush(Deadline::NEVER).unwrap();
            receiving.join().unwrap();
        });
    });
}

#[test]
fn probe_releases_a_held_sender_beside_a_sleeper() {
    const COUNT: u64 = 200_000;
    in_time(|| {
        let builder = builder(&[("SPIN_TIME", "0"), ("UNEXPECTED_HEADERS", "1")]);
        let (sender, receiver) = (builder.open().unwrap(), builder.open_shared().unwrap());
        let to = sender.add_peer(&receiver.address()).unwrap();
        beside_a_sleeper(&receiver, || {
            let sending =
                thread::spawn(move || (0..=COUNT).for_each(|n| sender.send(to, n, &[]).unwrap()));
            receiver.probe(Selector::tag(COUNT), Deadline::NEVER).unwrap().unwrap();
            sending.join().unwrap();
        });
    });
}
