//! One-sided operations by RDMA. No target's endpoint is ever called.

use std::thread;

use halyard::one_sided::{
    Atomic, AtomicDomain, Context, Location, Notify, Options, Path, Region, Remote,
};
use halyard::{Endpoint, ErrorKind};
use halyard_hal::{Rights, Span};
use halyard_tests::in_time;

use crate::rails::{Meter, need_guest, open, pair};
use crate::talk::pattern;

fn attach(origin: &Endpoint, target: &Endpoint, region: &Region) -> (Context, Remote) {
    let (mut context, peer) = (origin.domain().context(), origin.add_peer(&target.address()));
    let remote = context.attach(peer.unwrap(), &region.key()).unwrap();
    (context, remote)
}

fn contents(region: &Region, offset: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    region.read(offset, &mut bytes).map(|()| bytes).unwrap()
}

/// The operations that `origin` has started natively, and those that were served.
fn paths(origin: &Endpoint) -> [u64; 2] {
    [Path::Native, Path::Served].map(|path| origin.domain().traffic(path).operations)
}

fn in_nic_domain() -> Options {
    Options::default().atomic_domain(AtomicDomain::Nic)
}

#[test]
fn puts_and_gets_of_every_size_are_native() {
    need_guest!();
    in_time(|| {
        let ([origin, target], packets) = (pair(&[]), ["rxe0", "rxe1"].map(Meter::packets));
        let region = target.domain().allocate(2 << 20, Options::default().zero_based()).unwrap();
        let (mut context, remote) = attach(&origin, &target, &region);
        let lengths = [0, 1, 8, 220, 221, 4096, 4097, 8192, 8193, 1 << 20];
        for length in lengths {
            let (bytes, mut back) = (pattern(length, length), vec![0; length]);
            context.put(remote.at(3), &bytes).unwrap();
            context.quiet().unwrap();
            context.get(Location::bare(remote.peer(), region.key().id(), 3), &mut back).unwrap();
            assert!(back == bytes && contents(&region, 3, length) == bytes, "{length} bytes");
        }
        // Many more than a queue holds, each from a source that changes at once.
        for number in 0..500u64 {
            context.put(remote.at(8 * number as usize), &number.to_le_bytes()).unwrap();
        }
        context.quiet().unwrap();
        assert!(contents(&region, 0, 4000).into_iter().eq((0..500u64).flat_map(u64::to_le_bytes)));
        assert_eq!(paths(&origin), [2 * lengths.len() as u64 + 500, 0]);
        packets.iter().for_each(|packets| packets.assert_carried(1 << 20));
    });
}

/// The same code cuts a transfer at 1 GiB by default, which would take this guest minutes.
#[test]
fn put_and_get_longer_than_a_request_are_split() {
    need_guest!();
    const LENGTH: usize = 65 * (16 << 10) + 1;
    in_time(|| {
        let [origin, target] = pair(&[("VERBS_CHUNK", "16K")]);
        let region = target.domain().allocate(LENGTH + 6, Options::default()).unwrap();
        let (mut context, remote) = attach(&origin, &target, &region);
        let (bytes, mut back) = (pattern(LENGTH, 1), vec![0; LENGTH]);
        context.put(remote.at(3), &bytes).and_then(|()| context.quiet()).unwrap();
        context.get(remote.at(3), &mut back).unwrap();
        assert!(back == bytes);
        assert!(contents(&region, 0, LENGTH + 6) == [&[0; 3], &bytes[..], &[0; 3]].concat());
        assert_eq!(paths(&origin), [2, 0]);
    });
}

#[test]
fn signals_and_fenced_operations_never_pass_their_data() {
    need_guest!();
    const LENGTH: usize = 256 << 10;
    in_time(|| {
        let ([origin, target], packets) = (pair(&[]), Meter::packets("rxe0"));
        for options in [Options::default(), in_nic_domain()] {
            let region = target.domain().allocate(8 + LENGTH, options).unwrap();
            let (mut context, remote) = attach(&origin, &target, &region);
            for round in 1..=6 {
                let (bytes, to, signal) =
                    (pattern(LENGTH, round as usize), remote.at(8), remote.at(0));
                let (source, update) =
                    (Span::of(&bytes), [Atomic::Add(1), Atomic::Swap(round)][round as usize % 2]);
                if round <= 4 {
                    // SAFETY: the bytes outlive the quiet.
                    unsafe { context.start_put_signal(to, source, signal, update, Notify::NONE) }
                        .unwrap();
                } else {
                    // SAFETY: as above.
                    unsafe { context.start_put(to, source, Notify::NONE) }.unwrap();
                    context.fence();
                    context.atomic(signal, update).unwrap();
                }
                while contents(&region, 0, 8) != round.to_ne_bytes() {
                    context.progress();
                }
                assert!(contents(&region, LENGTH, 8) == bytes[LENGTH - 8..], "round {round}");
                context.quiet().unwrap();
            }
        }
        // Served: the six in the processor's domain, and the two swaps that are signals.
        assert_eq!(paths(&origin), [16, 8]);
        packets.assert_carried(12 * LENGTH);
    });
}

#[test]
fn every_atomic_in_the_nics_domain_does_what_a_processors_does() {
    need_guest!();
    in_time(|| {
        let ([origin, target], packets) = (pair(&[]), Meter::packets("rxe0"));
        let region = target.domain().allocate(8, in_nic_domain()).unwrap();
        let model = target.domain().allocate(8, Options::default()).unwrap();
        let (mut context, remote) = attach(&origin, &target, &region);
        macro_rules! compare {
            ($word:ty, $offset:expr) => {
                let swap = |expected, new| Atomic::<$word>::CompareSwap { expected, new };
                let bits = [Atomic::Or(0xf0), Atomic::And(0x3c), Atomic::Xor(0xff), Atomic::Load];
                let others = [Atomic::Swap(5), swap(4, 9), swap(5, <$word>::MAX), Atomic::Add(7)];
                for operation in others.into_iter().chain(bits) {
                    let fetched = context.fetch_atomic(remote.at($offset), operation).unwrap();
                    assert_eq!(fetched, model.atomic($offset, operation).unwrap(), "{operation:?}");
                    assert_eq!(contents(&region, 0, 8), contents(&model, 0, 8), "{operation:?}");
                }
            };
        }
        compare!(u64, 0);
        compare!(u32, 4);
        compare!(u32, 0);
        assert_eq!(paths(&origin), [24, 0]);
        packets.assert_reached(24);
    });
}

#[test]
fn nics_domain_is_used_by_its_owner_its_neighbours_and_peers_with_no_nic() {
    need_guest!();
    in_time(|| {
        let target = open("rxe1", &[("BACKENDS", "self,shm,verbs,tcp")]);
        let (region, arrivals) = (
            target.domain().allocate(8, in_nic_domain()).unwrap(),
            Meter::new("rxe1", "rcvd_pkts"),
        );
        let origins = ["self,verbs", "self,shm,verbs", "self,shm", "self,tcp"]
            .map(|it| open("rxe0", &[("BACKENDS", it)]));
        thread::scope(|scope| {
            for origin in origins.iter().chain([&target]) {
                let (mut context, remote) = attach(origin, &target, &region);
                scope.spawn(move || {
                    (0..40).for_each(|_| context.atomic(remote.at(0), Atomic::Add(1u64)).unwrap());
                    context.quiet().unwrap();
                });
            }
            (0..40).for_each(|_| _ = region.atomic(0, Atomic::Add(1u32)).unwrap());
        });
        assert_eq!(region.atomic(0, Atomic::<u64>::Load).unwrap(), 240);
        assert_eq!(origins.each_ref().map(paths), [[40, 0], [40, 0], [0, 40], [0, 40]]);
        arrivals.assert_reached(240);
        let error = origins[3].domain().allocate(8, in_nic_domain()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_eq!(
            target.domain().allocate(12, in_nic_domain()).unwrap_err().kind(),
            ErrorKind::Invalid
        );
    });
}

#[test]
fn stale_key_fails_alone_and_a_key_used_again_reaches_its_new_region() {
    need_guest!();
    in_time(|| {
        let ([origin, target], packets) = (pair(&[]), Meter::packets("rxe0"));
        let numbered =
            || target.domain().allocate(64, Options::default().id(7).zero_based()).unwrap();
        let (first, lasting) = (numbered(), target.domain().allocate(64, in_nic_domain()).unwrap());
        let (mut context, remote) = attach(&origin, &target, &lasting);
        let seven = Location::bare(remote.peer(), 7, 0);
        context.put_signal(seven, b"one", remote.at(0), Atomic::Add(1)).unwrap();
        context.quiet().unwrap();
        drop(first);
        context.put_signal(seven, b"two", remote.at(0), Atomic::Add(10)).unwrap();
        context.atomic(remote.at(0), Atomic::Add(100u64)).unwrap();
        let error = context.quiet().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Access && error.to_string().contains("deregistered"),
            "{error}"
        );
        assert_eq!(lasting.atomic(0, Atomic::<u64>::Load).unwrap(), 101);
        for word in [b"red", b"tan"] {
            let region = numbered();
            context.put(seven, word).and_then(|()| context.quiet()).unwrap();
            assert_eq!(contents(&region, 0, 3), word);
        }
        let read_only =
            target.domain().allocate(64, Options::default().rights(Rights::READ)).unwrap();
        let there = Location::bare(remote.peer(), read_only.key().id(), read_only.key().origin());
        let error = context.put(there, b"no").and_then(|()| context.quiet()).unwrap_err();
        assert!(error.to_string().contains("without that right"), "{error}");
        packets.assert_reached(5);
    });
}
