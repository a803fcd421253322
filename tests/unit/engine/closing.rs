//! What closing reports: each send that did not get out, and nothing else.

use std::thread;

use halyard::raw::{MatchedQueue, SendMode, Span};
use halyard::{ErrorKind, Selector};

use super::*;

#[test]
fn shutting_down_leaves_every_operation_its_completion() {
    in_time(|| {
        let (other, mut engine) =
            (builder(&[]).open().unwrap(), builder(&[]).open_engine().unwrap());
        let peer = engine.add_peer(&other.address()).unwrap();
        let nothing = || Span::of(&[]).into();
        // SAFETY: the buffers are empty.
        unsafe {
            engine.receive(Selector::ANY, nothing(), 1).unwrap();
            engine.send(peer, 0.into(), nothing(), SendMode::Synchronous, 2).unwrap();
        }
        let receiving =
            thread::spawn(move || other.receive(Selector::ANY, &mut [], DEADLINE).unwrap());
        engine.shut_down().unwrap();
        receiving.join().unwrap();
        let ended = std::iter::from_fn(|| engine.next_completion());
        let ended = Vec::from_iter(ended.map(|it| format!("{} {:?}", it.context, it.outcome)));
        assert_eq!(ended, ["1 Cancelled", "2 Done"]);
    });
}

#[test]
fn close_tells_of_an_active_message_that_did_not_get_out() {
    in_time(|| {
        let Pair { sender, receiver, to, .. } = Pair::new(SMALLEST);
        sender.send_active(to, 0, &[0; 1 << 16]).unwrap();
        drop(receiver);
        let error = sender.close().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        assert!(error.to_string().contains(&to.to_string()), "{error}");
    });
}

#[test]
fn close_is_not_failed_by_a_receive_that_it_drops() {
    in_time(|| {
        let Pair { sender, receiver, to, .. } = Pair::new(&[("SHM_CMA", "no")]);
        sender.start_send(to, 0, vec![0; 1 << 20]).unwrap();
        receiver.probe(Selector::ANY, DEADLINE).unwrap().unwrap();
        receiver.start_receive(Selector::ANY, vec![0; 1 << 20]).unwrap();

        let third = builder(&[]).open().unwrap();
        let peer = receiver.add_peer(&third.address()).unwrap();
        receiver.start_send_synchronous(peer, 0, vec![]).unwrap();
        sender.remove_peer(to).unwrap();
        let closing = thread::spawn(move || receiver.close());
        // So that it hears of the loss while it waits.
        thread::sleep(Duration::from_millis(50));
        third.receive(Selector::ANY, &mut [], DEADLINE).unwrap();
        closing.join().unwrap().unwrap();
    });
}

#[test]
fn close_names_a_peer_that_does_not_read_its_socket() {
    in_time(|| {
        let Pair { sender, receiver: _idle, to, .. } = Pair::new(&[
            ("BACKENDS", "self,tcp"),
            ("TCP_INTERFACES", "lo"),
            ("CLOSE_TIMEOUT", "20ms"),
        ]);
        while sender.flush(Duration::from_millis(300)).is_ok() {
            while sender.inject(to, 0, &[0; 1000]).unwrap() {}
        }
        let error = sender.close().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert!(error.to_string().contains(&to.to_string()), "{error}");
    });
}
