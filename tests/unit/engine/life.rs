//! Peers come and go, and endpoints close, without losing what was accepted.

use std::thread;

use halyard::{Address, ErrorKind, Selector};
use halyard_tests::{Run, again, role};

use super::*;

#[test]
fn close_sees_out_sends_whose_requests_were_dropped() {
    Pair::each(|Pair { sender, receiver, to, .. }| {
        for length in LENGTHS {
            sender.start_send(to, 0, pattern(2, length)).unwrap();
        }
        let closing = thread::spawn(move || sender.close());
        for length in LENGTHS {
            let receive = receiver.start_receive(Selector::ANY, vec![0; length]).unwrap();
            assert_holds(&receiver.wait(receive, DEADLINE).unwrap(), &pattern(2, length));
        }
        drop(receiver);
        closing.join().unwrap().unwrap();
    });
}

#[test]
fn what_a_closed_peer_sent_is_received_before_its_loss_is_reported() {
    in_time(|| {
        let (sender, receiver) = (builder(&[]).open().unwrap(), builder(&[]).open().unwrap());
        let printed: Address = receiver.address().to_string().parse().unwrap();
        let (to, address) = (sender.add_peer(&printed).unwrap(), sender.address());
        (0..100).for_each(|n| sender.send(to, n, &[1]).unwrap());
        drop(sender);
        let from = Selector::ANY.from(receiver.add_peer(&address).unwrap());
        (0..100).for_each(|n| {
            assert_eq!(receiver.receive(from, &mut [0], DEADLINE).unwrap().tag, n.into())
        });
        assert_eq!(
            receiver.receive(from, &mut [0], DEADLINE).unwrap_err().kind(),
            ErrorKind::PeerLost
        );
        assert_eq!(receiver.lost_peers().len(), 1);
    });
}

#[test]
fn close_names_a_send_that_nobody_receives() {
    in_time(|| {
        let Pair { sender, receiver, to, .. } = Pair::new(&[("CLOSE_TIMEOUT", "20ms")]);
        sender.start_send(to, 0x77, vec![1; 1 << 20]).unwrap();
        let error = sender.close().unwrap_err().to_string();
        assert!(error.contains("0x77") && error.contains("HALYARD_CLOSE_TIMEOUT"), "{error}");
        // Its buffer is gone, and must not be read.
        let receive = receiver.start_receive(Selector::ANY, vec![0; 1 << 20]).unwrap();
        assert_eq!(failure(receiver.wait(receive, DEADLINE).unwrap()).kind(), ErrorKind::PeerLost);
    });
}

#[test]
fn endpoints_that_close_with_offers_to_each_other_do_not_wait() {
    in_time(|| {
        let pair = Pair::new(&[("CLOSE_TIMEOUT", "1000s")]);
        let ends = [(pair.sender, pair.to), (pair.receiver, pair.from)].map(|(endpoint, peer)| {
            endpoint.start_send(peer, 0, vec![0; 1 << 20]).unwrap();
            endpoint
        });
        let closing = ends.map(|endpoint| thread::spawn(|| endpoint.close()));
        let errors = closing.map(|thread| thread.join().unwrap().err().map(|error| error.kind()));
        assert_eq!(errors, [Some(ErrorKind::PeerLost); 2]);
    });
}

#[test]
fn removed_peer_fails_its_operations_and_can_be_added_again() {
    Pair::each(|mut pair| {
        for round in 0..20 {
            let receive = pair.sender.start_receive(Selector::ANY.from(pair.to), vec![]).unwrap();
            let send = pair.sender.start_send_synchronous(pair.to, 99, vec![]).unwrap();
            pair.sender.remove_peer(pair.to).unwrap();
            for request in [receive, send] {
                assert!(failure(pair.sent(request)).to_string().contains("removed"));
            }
            assert_eq!(pair.sender.send(pair.to, 0, &[]).unwrap_err().kind(), ErrorKind::Invalid);
            pair.to = pair.sender.add_peer(&pair.receiver.address()).unwrap();
            for _ in 0..10 {
                pair.sender.start_send(pair.to, round, vec![7; 500]).unwrap();
                let receive =
                    pair.receiver.start_receive(Selector::tag(round), vec![0; 500]).unwrap();
                assert_holds(&pair.received(receive), &[7; 500]);
            }
        }
    });
}

#[test]
fn send_to_an_endpoint_that_is_gone_fails() {
    in_time(|| {
        let (endpoint, gone) =
            (builder(&[]).open().unwrap(), builder(&[]).open().unwrap().address());
        let peer = endpoint.add_peer(&gone).unwrap();
        let error = endpoint.send(peer, 0, &[1]).unwrap_err().to_string();
        assert!(error.contains(&peer.to_string()), "{error}");
    });
}

#[test]
fn engine_that_is_shut_down_and_still_held_meets_nobody() {
    in_time(|| {
        let (endpoint, mut engine) =
            (builder(&[]).open().unwrap(), builder(&[]).open_engine().unwrap());
        engine.shut_down().unwrap();
        let peer = endpoint.add_peer(engine.address()).unwrap();
        let error = endpoint.send_synchronous(peer, 0, &[]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
        let peer = engine.add_peer(&endpoint.address()).unwrap();
        assert_eq!(engine.connect(peer).unwrap_err().kind(), ErrorKind::PeerLost);
    });
}

#[test]
fn log_level_that_the_program_sets_takes_effect_and_lasts() {
    if role().is_some() {
        let gone = builder(&[("LOG", "debug")]).open().unwrap().address();
        let endpoint = builder(&[]).open().unwrap();
        endpoint.send(endpoint.add_peer(&gone).unwrap(), 0, &[]).unwrap_err();
        return;
    }
    let output = again("child").run().succeeded();
    assert!(output.stderr.contains("halyard debug"), "{output}");
}

#[test]
fn bad_setting_fails_the_open_and_names_itself() {
    let error = builder(&[("SHM_RING_SLOTS", "3")]).open().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Setting && error.to_string().contains("SHM_RING_SLOTS"),
        "{error}"
    );
    let error = builder(&[("BACKENDS", "self,smh")]).open().unwrap_err().to_string();
    assert!(error.contains("did you mean \"shm\""), "{error}");
}

#[test]
fn endpoint_without_self_says_that_it_cannot_reach_itself() {
    in_time(|| {
        let endpoint = builder(&[("BACKENDS", "shm")]).open().unwrap();
        let this = endpoint.add_peer(&endpoint.address()).unwrap();
        let (from, patience) = (Selector::ANY.from(this), Duration::from_secs(1));
        for error in [
            endpoint.send(this, 0, &[]).unwrap_err(),
            endpoint.connect(this, patience).unwrap_err(),
            endpoint.receive(from, &mut [], patience).unwrap_err(),
            endpoint.probe(from, patience).unwrap_err(),
        ] {
            assert!(error.to_string().contains("HALYARD_BACKENDS"), "{error}");
        }
        assert!(endpoint.lost_peers().is_empty());
    });
}

#[test]
fn removed_peer_leaves_no_active_message_in_the_way_of_others() {
    in_time(|| {
        let (pair, (handled, sources)) = (Pair::new(&[]), std::sync::mpsc::channel());
        pair.receiver.on_active(0, move |_, message| handled.send(message.source).unwrap());
        // Nobody handles the first, so the second waits behind it.
        [9, 0]
            .into_iter()
            .for_each(|number| pair.sender.send_active(pair.to, number, &[]).unwrap());
        pair.until(|| {
            (pair.receiver.statistics().get("backends.shm.messages_received") == 2).then_some(())
        });
        pair.receiver.remove_peer(pair.from).unwrap();
        let this = pair.receiver.add_peer(&pair.receiver.address()).unwrap();
        pair.receiver.send_active(this, 0, &[]).unwrap();
        pair.receiver.progress();
        assert_eq!(Vec::from_iter(sources.try_iter()), [this]);
    });
}
