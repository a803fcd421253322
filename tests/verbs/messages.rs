//! Messages through the engine: their protocols, their cost, and the choice of ports.

use std::thread;
use std::time::Duration;

use halyard::{Endpoint, ErrorKind, Selector};
use halyard_tests::DEADLINE;

use crate::rails::{Meter, count, need_guest, open, pair, try_open};
use crate::talk::{converse, finish, pass, pattern, until};

/// How much each of the counters `names` rises at both `ends` together during `work`.
fn cost<const N: usize>(ends: [&Endpoint; 2], names: [&str; N], work: impl FnOnce()) -> [u64; N] {
    let read = || names.map(|name| ends.iter().map(|end| count(end, name)).sum::<u64>());
    let (before, (), after) = (read(), work(), read());
    let rises = std::array::from_fn(|index| after[index] - before[index]);
    println!("{names:?}: {rises:?}");
    rises
}

#[test]
fn each_protocol_goes_over_the_wire() {
    need_guest!();
    let (packets, [left, right]) = (["rxe0", "rxe1"].map(Meter::packets), pair(&[]));
    converse(&left, &right, "verbs");
    packets.iter().for_each(|packets| packets.assert_carried(3 << 20));
}

#[test]
fn short_message_is_one_work_request_and_one_doorbell() {
    need_guest!();
    let [left, right] = pair(&[]);
    pass(&left, &right, 8);
    let names = ["work_requests", "doorbells", "frames_inline", "bytes_copied", "completions"];
    let (packets, ends) = (Meter::packets("rxe0"), [&left, &right]);
    let send =
        |length| cost(ends, names, || (0..160).for_each(|_| _ = pass(&left, &right, length)));
    let [small @ .., completions] = send(8);
    assert!(small == [160, 160, 160, 0] && completions <= 11);
    assert_eq!(send(8192)[..4], [160, 160, 0, 160 * 8192]);
    packets.assert_reached(160 * 4);
}

#[test]
fn long_message_is_read_in_place_and_in_chunks() {
    need_guest!();
    let [left, right] = pair(&[("VERBS_CHUNK", "64K")]);
    pass(&left, &right, 40_000);
    let (packets, ends) = (Meter::packets("rxe0"), [&left, &right]);
    let names = ["work_requests", "doorbells", "bytes_copied", "bytes_transferred"];
    // An offer, the read, and a confirmation.
    for (length, chunks) in [(8193, 1), (256 << 10 | 1, 5)] {
        let spent = cost(ends, names, || _ = pass(&left, &right, length));
        assert_eq!(spent, [2 + chunks, 3, 0, length as u64]);
    }
    // More chunks than a queue holds.
    assert_eq!(cost(ends, ["work_requests"], || _ = pass(&left, &right, 5 << 20)), [2 + 80]);
    assert_eq!(right.statistics().get("rendezvous.bytes_streamed"), 0);
    packets.assert_carried(5 << 20);
}

#[test]
fn two_rails_share_long_messages_and_keep_their_order() {
    need_guest!();
    let (left, right) = (open("rxe0,rxe2", &[]), open("rxe1,rxe3", &[("RDMA_RANK_MAP", "rxe3")]));
    let (packets, peer) = (["rxe0", "rxe2"].map(Meter::packets), pass(&left, &right, 8));
    let messages: Vec<_> = (0..24).map(|it| pattern([8, 512 << 10, 20_000][it % 3], it)).collect();
    messages.iter().for_each(|it| _ = left.start_send(peer, 2, it.clone()).unwrap());
    for message in messages {
        let receive = right.start_receive(Selector::tag(2), vec![0; 512 << 10]).unwrap();
        assert!(finish(&right, receive, &[&left]).bytes() == message);
    }
    packets.iter().for_each(|packets| packets.assert_carried(8 * (256 << 10)));
}

#[test]
fn waiting_receiver_sleeps_until_the_device_wakes_it() {
    need_guest!();
    let ([left, right], packets) = (pair(&[("SPIN_TIME", "1ms")]), Meter::packets("rxe0"));
    let peer = pass(&left, &right, 8);
    let receiver = thread::spawn(move || {
        while count(&right, "wake_ups") < 3 {
            right.receive(Selector::tag(2), &mut [], DEADLINE).unwrap();
        }
        right
    });
    until("three wake-ups", || {
        left.send(peer, 2, &[]).unwrap();
        thread::sleep(Duration::from_millis(100));
        receiver.is_finished()
    });
    receiver.join().unwrap();
    packets.assert_reached(3);
}

#[test]
fn closing_sees_the_last_messages_out_past_a_full_receive_queue() {
    need_guest!();
    let ([left, right], refusals) = (pair(&[]), Meter::new("rxe0", "rcvd_rnr_err"));
    let peer = pass(&left, &right, 8);
    (0..300u32).for_each(|it| _ = left.start_send(peer, 2, it.to_le_bytes().into()).unwrap());
    let closing = thread::spawn(|| left.close());
    until("the sender to be held", || refusals.read() > 0);
    for number in 0..300u32 {
        let mut bytes = [0; 4];
        right.receive(Selector::tag(2), &mut bytes, DEADLINE).unwrap();
        assert_eq!(bytes, number.to_le_bytes());
    }
    closing.join().unwrap().unwrap();
}

#[test]
fn site_settings_are_taken_or_refused_with_the_real_choices() {
    need_guest!();
    let chosen = [
        ("RDMA_GID_INDEX", "1"),
        ("RDMA_PARTITION_KEY", "0x7fff"),
        ("RDMA_SERVICE_LEVEL", "3"),
        ("RDMA_TRAFFIC_CLASS", "104"),
    ];
    let (packets, [left, right]) = (Meter::packets("rxe0"), pair(&chosen));
    pass(&left, &right, 100_000);
    packets.assert_carried(100_000);
    for (setting, value, choices) in [
        ("RDMA_DEVICES", "mlx5_0", "rxe0:1, rxe1:1"),
        ("RDMA_GID_INDEX", "9", "1 (192.0.2.1, RoCE v2)"),
        ("RDMA_PARTITION_KEY", "0x8001", "0xffff"),
    ] {
        let error = try_open("rxe0", &[(setting, value)]).err().unwrap();
        let text = error.to_string();
        assert!(
            error.kind() == ErrorKind::Setting && text.contains(setting) && text.contains(choices),
            "{text}"
        );
    }
}
