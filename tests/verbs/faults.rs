//! Lost packets, cut wires, killed peers and forks.

use std::{fs, thread};

use halyard::one_sided::{Key, Options};
use halyard::{ErrorKind, Selector};
use halyard_tests::{DEADLINE, Run, again, role};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::rails::{IMPATIENT, Loss, Meter, count, need_guest, open, pair};
use crate::talk::{failure, finish, pass, pattern, until};

#[test]
fn lost_packets_are_sent_again() {
    need_guest!();
    let ([left, right], gaps) =
        (pair(&[("RDMA_RETRY_TIMEOUT", "100ms")]), Meter::new("rxe1", "out_of_seq_request"));
    let peer = pass(&left, &right, 8);
    let _loss = ["wire0", "wire1"].map(|wire| Loss::on(wire, "2%"));
    // In a burst, the packet after a lost one shows the gap.
    let messages =
        Vec::from_iter((0..50).map(|it| pattern(if it == 25 { 100_000 } else { 8000 }, it)));
    until("packets to be lost", || {
        messages.iter().for_each(|it| _ = left.start_send(peer, 2, it.clone()).unwrap());
        for message in &messages {
            let receive = right.start_receive(Selector::tag(2), vec![0; message.len()]).unwrap();
            assert!(finish(&right, receive, &[&left]).bytes() == message);
        }
        gaps.read() >= 3
    });
    pass(&left, &right, 8);
}

#[test]
fn cut_wire_fails_its_peer_at_both_ends_and_others_carry_on() {
    need_guest!();
    let (left, right, bystander) =
        (open("rxe0,rxe2", &IMPATIENT), open("rxe1", &[]), open("rxe3", &[]));
    let (to_right, to_left) = (pass(&left, &right, 8), pass(&right, &left, 8));
    let region = right.domain().allocate(8, Options::default()).unwrap();
    let mut context = left.domain().context();
    let remote = context.attach(to_right, &region.key()).unwrap();
    context.get(remote.at(0), &mut [0; 8]).unwrap();
    let (gave_up, _cut) = (Meter::new("rxe0", "retry_exceeded_err"), Loss::on("wire0", "100%"));
    let receive = right.start_receive(Selector::tag(5).from(to_left), vec![]).unwrap();
    context.put(remote.at(0), b"lost").unwrap();
    let error = failure(&left, left.start_send(to_right, 5, vec![0; 1 << 20]).unwrap());
    let text = error.to_string();
    assert!(
        text.contains(&format!("{to_right} (")) && text.contains("HALYARD_RDMA_RETRIES"),
        "{text}"
    );
    assert_eq!([error.kind(), failure(&right, receive).kind()], [ErrorKind::PeerLost; 2]);
    assert_eq!(context.quiet().unwrap_err().kind(), ErrorKind::PeerLost);
    gave_up.assert_reached(2);
    pass(&left, &bystander, 100_000);
}

#[test]
fn cut_second_rail_leaves_the_first_to_carry_everything() {
    need_guest!();
    let (left, right) = (open("rxe0,rxe2", &[]), open("rxe1,rxe3", &IMPATIENT));
    pass(&left, &right, 512 << 10);
    let (gave_up, _cut) = (Meter::new("rxe3", "retry_exceeded_err"), Loss::on("wire3", "100%"));
    (0..3).for_each(|_| _ = pass(&left, &right, 512 << 10));
    gave_up.assert_reached(1);
    assert_eq!(right.statistics().get("rendezvous.reads_refused"), 1);
}

#[test]
fn killed_peer_fails_its_operations_by_name_and_others_carry_on() {
    need_guest!();
    if role().is_some() {
        let victim = open("rxe1", &[]);
        let region = victim.domain().allocate(4096, Options::default()).unwrap();
        println!("address {}", victim.address());
        let caller = victim.receive(Selector::tag(1), &mut [], DEADLINE).unwrap().peer;
        victim.send(caller, 1, &region.key().pack()).unwrap();
        return thread::sleep(DEADLINE);
    }
    // With so long a limit, only the death itself can end the waits.
    let (survivor, bystander) = (open("rxe0", &[("RDMA_RETRY_TIMEOUT", "1h")]), open("rxe1", &[]));
    let (mut victim, packets) = (again("victim").start(), Meter::packets("rxe0"));
    let address = victim.wait_for_line("address").rsplit(' ').next().unwrap().parse().unwrap();
    let peer = survivor.add_peer(&address).unwrap();
    survivor.send(peer, 1, &[]).unwrap();
    let key = survivor.start_receive(Selector::tag(1), vec![0; Key::PACKED_BYTES]).unwrap();
    let key = Key::unpack(finish(&survivor, key, &[]).bytes()).unwrap();
    let mut context = survivor.domain().context();
    let remote = context.attach(peer, &key).unwrap();
    context.get(remote.at(0), &mut [0; 8]).unwrap();
    let send = survivor.start_send(peer, 5, vec![0; 1 << 20]).unwrap();
    let receive = survivor.start_receive(Selector::tag(5).from(peer), vec![]).unwrap();
    let name = format!("pid {} on", victim.pid());
    drop(victim);
    let get = context.get(remote.at(0), &mut [0; 8]).unwrap_err();
    for error in [get, failure(&survivor, send), failure(&survivor, receive)] {
        assert!(
            error.kind() == ErrorKind::PeerLost && error.to_string().contains(&name),
            "{error}"
        );
    }
    pass(&survivor, &bystander, 100_000);
    packets.assert_carried(100_000);
}

#[test]
fn peer_that_is_lost_in_the_middle_of_a_frame_takes_no_receive_buffer_with_it() {
    need_guest!();
    let server = open("rxe0", &[]);
    until("a frame to be cut", || {
        // With so long a limit, the stream soon stops for good at a lost packet.
        let client = open("rxe1", &[("RDMA_RETRY_TIMEOUT", "1h")]);
        let (to_client, to_server) = (pass(&server, &client, 8), pass(&client, &server, 8));
        let _loss = Loss::on("wire1", "50%");
        (0..16).for_each(|_| _ = client.start_send(to_server, 9, vec![0; 8190]).unwrap());
        server.remove_peer(to_client).unwrap();
        client.remove_peer(to_server).unwrap();
        count(&server, "buffers_reclaimed") > 0
    });
    // Each buffer is used again, and none for two frames at once.
    let client = open("rxe1", &[]);
    (0..2 * 64).for_each(|turn| _ = pass(&client, &server, 100 + turn));
}

#[test]
fn forked_child_that_drops_an_endpoint_leaves_its_parents_queues_alone() {
    need_guest!();
    let ([left, right], packets) = (pair(&[]), Meter::packets("rxe0"));
    pass(&left, &right, 100_000);
    // SAFETY: the child only drops what it has inherited, and leaves.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        drop((left, right));
        // SAFETY: it ends the process.
        unsafe { libc::_exit(0) }
    };
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
    pass(&left, &right, 100_000);
    assert_eq!(right.statistics().get("rendezvous.bytes_read"), 200_000);
    packets.assert_carried(200_000);
}

#[test]
fn forked_child_that_drops_an_endpoint_keeps_its_own_memory() {
    need_guest!();
    let [left, right] = pair(&[]);
    pass(&left, &right, 8);
    crate::fork::assert_child_keeps_its_memory((left, right));
}

/// The resident bytes and the open descriptors of this process.
fn footprint() -> (usize, usize) {
    let memory = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let resident = memory.lines().find_map(|line| line.strip_prefix("Rss:")?.strip_suffix("kB"));
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
    (resident.unwrap().trim().parse::<usize>().unwrap() << 10, descriptors)
}

#[test]
fn peers_cost_little_and_leave_nothing_behind() {
    need_guest!();
    const PEERS: usize = 16;
    let (server, packets) = (open("rxe0", &[]), Meter::packets("rxe0"));
    let serve = |count| {
        let clients: Vec<_> = (0..count).map(|_| open("rxe1", &[])).collect();
        let before = footprint().0;
        let peers: Vec<_> = clients.iter().map(|client| pass(&server, client, 8)).collect();
        let each = footprint().0.saturating_sub(before) / count / 2;
        // More than the server's receive buffers would hold, if these were lost with their peers.
        for client in &clients {
            let peer = client.add_peer(&server.address()).unwrap();
            (0..8).for_each(|_| _ = client.inject(peer, 9, &[0; 1000]).unwrap());
        }
        peers.into_iter().for_each(|peer| server.remove_peer(peer).unwrap());
        each
    };
    serve(1);
    let (descriptors, each) = (footprint().1, serve(PEERS));
    println!("{each} bytes for each end of a connection");
    assert!(each < 128 << 10);
    until("descriptors to close", || footprint().1 <= descriptors);
    pass(&open("rxe1", &[]), &server, 100_000);
    packets.assert_reached(PEERS as u64);
}

#[test]
fn soak_delivers_each_message_once_and_in_order_while_memory_and_descriptors_stay_flat() {
    need_guest!();
    let plugins = halyard_tests::staged("lib/halyard/backends");
    let path = ("BACKEND_PATH", plugins.to_str().unwrap());
    crate::soak::soak(
        "verbs",
        &[path, ("RDMA_DEVICES", "rxe0"), ("VERBS_RECEIVE_BUFFERS", "64")],
        20,
    );
}
