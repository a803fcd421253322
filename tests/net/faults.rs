//! Peers that die, and links that are cut.

use std::thread;
use std::time::{Duration, Instant};

use halyard::one_sided::{Atomic, Options};
use halyard::{Endpoint, ErrorKind, Outcome, Peer, Request, Selector};
use halyard_tests::{DEADLINE, Run, again, role};

use crate::hosts::{Host, isolated};
use crate::talk::{converse, failure, finish, pass, pattern};

const IMPATIENT: [(&str, &str); 1] = [("LINK_TIMEOUT", "2s")];

/// A long send and a receive, which both need `peer`.
fn start_both(endpoint: &Endpoint, peer: Peer) -> [Request; 2] {
    let send = endpoint.start_send(peer, 5, vec![0; 8 << 20]).unwrap();
    [send, endpoint.start_receive(Selector::tag(5).from(peer), vec![0; 8 << 20]).unwrap()]
}

#[track_caller]
fn assert_lost(endpoint: &Endpoint, peer: Peer, requests: [Request; 2], cause: &str) {
    for error in requests.map(|request| failure(endpoint, request)) {
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        assert!(
            error.to_string().contains(&format!("{peer} (")) && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[test]
fn killed_peer_fails_its_operations_by_name_and_others_carry_on() {
    if role().is_some_and(|role| role == "victim") {
        let victim = Endpoint::builder().open().unwrap();
        println!("address {}", victim.address());
        let caller = victim.receive(Selector::tag(1), &mut [], DEADLINE).unwrap().peer;
        // It offers a message, and will die before it has sent the bytes.
        victim.start_send(caller, 5, vec![0; 8 << 20]).unwrap();
        println!("offered");
        return thread::sleep(DEADLINE);
    }
    isolated(|| {
        let [near, far] = Host::pair();
        // With so long a limit, only the death itself can end the waits.
        let (survivor, bystander) = (near.open(&[("LINK_TIMEOUT", "1h")]), far.open(&[]));
        let mut victim = far.enter(|| again("victim").start());
        let address = victim.wait_for_line("address").rsplit(' ').next().unwrap().parse().unwrap();
        let peer = survivor.add_peer(&address).unwrap();
        survivor.send(peer, 1, &[]).unwrap();
        victim.wait_for_line("offered");
        let (requests, process) = (start_both(&survivor, peer), victim.pid());
        pass(&survivor, &bystander, 8);
        let killed = Instant::now();
        drop(victim);
        assert_lost(&survivor, peer, requests, &format!("pid {process} on"));
        println!("failed after {:?}", killed.elapsed());
        converse(&survivor, &bystander, "tcp");
    });
}

#[test]
fn cut_link_fails_its_peer_at_both_ends_and_others_carry_on() {
    isolated(|| {
        let ([near, far], third) = (Host::pair(), Host::new());
        near.join(&third, "spare", "198.51.100.{}/24");
        let [left, right, bystander] = [&near, &far, &third].map(|host| host.open(&IMPATIENT));
        let (to_right, to_left) = (pass(&left, &right, 8), pass(&right, &left, 8));
        pass(&left, &bystander, 8);
        let both = start_both(&left, to_right);
        let waits =
            [(); 2].map(|()| right.start_receive(Selector::tag(6).from(to_left), vec![]).unwrap());
        let (_, cut) = (far.run("ip address flush dev rail0"), Instant::now());
        // One end has bytes in flight, unless it has seen the loss already. The other only waits.
        _ = left.inject(to_right, 7, &[0; 8]);
        assert_lost(&left, to_right, both, "silent for 2s");
        assert_lost(&right, to_left, waits, "HALYARD_LINK_TIMEOUT");
        println!("failed after {:?}", cut.elapsed());
        assert!(cut.elapsed() < Duration::from_secs(60));
        converse(&left, &bystander, "tcp");
    });
}

#[test]
fn cut_link_fails_one_sided_operations_by_name() {
    isolated(|| {
        let [near, far] = Host::pair();
        let (origin, target) = (near.open(&IMPATIENT), far.open(&IMPATIENT));
        let region = target.domain().allocate(8, Options::default()).unwrap();
        let (peer, mut context) = (pass(&origin, &target, 8), origin.domain().context());
        let remote = context.attach(peer, &region.key()).unwrap();
        assert_eq!(context.fetch_atomic(remote.at(0), Atomic::Add(1u64)).unwrap(), 0);
        far.run("ip address flush dev rail0");
        let get = context.get(remote.at(0), &mut [0; 8]);
        let put = context.put(remote.at(0), &[0; 8]).and_then(|()| context.quiet());
        for error in [get.unwrap_err(), put.unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::PeerLost);
            let names = |words: &str| error.to_string().contains(words);
            assert!(names(&format!("{peer} (")) && names("HALYARD_LINK_TIMEOUT"), "{error}");
        }
    });
}

#[test]
fn cut_second_rail_fails_the_peer_and_hangs_nothing() {
    isolated(|| {
        let [near, far] = Host::pair();
        near.join(&far, "rail1", "198.51.100.{}/24");
        let (left, right) = (near.open(&IMPATIENT), far.open(&IMPATIENT));
        crate::talk::until("a second rail", || {
            pass(&left, &right, 2 << 20);
            near.bytes_sent("rail1") > 1 << 20
        });
        let (to_right, to_left) = (pass(&left, &right, 8), pass(&right, &left, 8));
        // The payload moves only once the two make progress, which is after the cut.
        let receive =
            right.start_receive(Selector::tag(5).from(to_left), vec![0; 8 << 20]).unwrap();
        let send = left.start_send(to_right, 5, vec![0; 8 << 20]).unwrap();
        far.run("ip address flush dev rail1");
        let sent = finish(&left, send, &[&right]);
        assert!(matches!(sent.outcome, Outcome::Failed(_)));
        assert_eq!(failure(&right, receive).kind(), ErrorKind::PeerLost);
    });
}

#[test]
fn peer_that_reads_nothing_for_long_is_not_taken_for_lost() {
    isolated(|| {
        let [near, far] = Host::pair();
        let (sender, sleeper) = (near.open(&IMPATIENT), far.open(&IMPATIENT));
        let (peer, bytes) = (pass(&sender, &sleeper, 8), pattern(60_000, 0));
        // More than both socket buffers hold.
        let sends: Vec<_> =
            (0..600).map(|_| sender.start_send(peer, 2, bytes.clone()).unwrap()).collect();
        let waited = sender.wait(sends[599], Duration::from_secs(7)).err().unwrap();
        assert_eq!(waited.kind(), ErrorKind::TimedOut);
        for _ in sends {
            let receive = sleeper.start_receive(Selector::tag(2), vec![0; 60_000]).unwrap();
            assert!(finish(&sleeper, receive, &[&sender]).bytes() == bytes);
        }
    });
}
