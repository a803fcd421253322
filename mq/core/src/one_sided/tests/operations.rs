//! Every operation on every path.

use super::*;

#[test]
fn puts_and_gets_of_every_size_move_exactly_their_bytes() {
    const LENGTH: usize = 20 * CHUNK;
    each_pair(
        LENGTH,
        Options::default(),
        |Pair { mut context, names, window, origin, target: _t }| {
            let mut model = vec![0; LENGTH];
            let sizes = [0, 1, 2, 4, 8, 9, 65, 4097, CHUNK - 1, CHUNK, CHUNK + 1, LENGTH - 8];
            for (seed, size) in sizes.into_iter().enumerate() {
                for offset in [8, 3] {
                    let bytes = pattern(size, seed + offset);
                    context.put(names.at(offset), &bytes).unwrap();
                    context.quiet().unwrap();
                    model[offset..][..size].copy_from_slice(&bytes);
                    assert!(window.contents() == model, "put of {size}");
                    let mut fetched = vec![0; size];
                    context.get(names.at(offset), &mut fetched).unwrap();
                    assert!(fetched == bytes, "get of {size}");
                }
            }
            let bytes = 4 * sizes.iter().sum::<usize>() as u64;
            let traffic = Traffic { operations: 4 * sizes.len() as u64, bytes };
            assert_eq!(origin.domain.traffic(origin.way.of_copies()), traffic);
            origin.assert_took(&[origin.way.of_copies()]);
        },
    );
}

fn run_each_atomic<W: Word + From<u8> + PartialEq + std::fmt::Debug>(pair: &mut Pair, top: W) {
    let w = W::from;
    let steps = [
        (Atomic::Swap(top), top),
        (Atomic::Load, top),
        (Atomic::Add(w(13)), w(12)),
        (Atomic::And(w(10)), w(8)),
        (Atomic::Or(w(9)), w(9)),
        (Atomic::Xor(w(3)), w(10)),
        (Atomic::CompareSwap { expected: w(9), new: top }, w(10)),
        (Atomic::CompareSwap { expected: w(10), new: w(0) }, w(0)),
    ];
    for fetching in [true, false] {
        let mut earlier = w(0);
        for (operation, later) in steps {
            if fetching {
                assert_eq!(
                    pair.context.fetch_atomic(pair.names.at(8), operation).unwrap(),
                    earlier
                );
            } else {
                pair.context.atomic(pair.names.at(8), operation).unwrap();
                pair.context.quiet().unwrap();
            }
            assert_eq!(pair.window.region.atomic(8, Atomic::<W>::Load).unwrap(), later);
            earlier = later;
        }
    }
    assert_eq!(pair.window.contents(), [0; 24], "a carry left its word");
}

#[test]
fn each_atomic_of_each_width_gives_its_result() {
    each_pair(24, Options::default(), |mut pair| {
        run_each_atomic(&mut pair, u32::MAX);
        run_each_atomic(&mut pair, u64::MAX);
        pair.origin.assert_took(&[pair.origin.way.of_atomics()]);
    });
}

#[test]
fn nonblocking_operations_complete_once_by_word_and_counter() {
    const COUNT: usize = 3 * Context::MAX_PENDING;
    each_pair(8 + 8 * COUNT, Options::default(), |mut pair| {
        let Pair { context, names, .. } = &mut pair;
        let counter = Counter::default();
        let notify = |word: usize| Notify::completion(word as u64).counting(&counter);
        let (mut tickets, mut fetched) = (vec![0u64; COUNT], vec![[0; 8]; COUNT]);
        for (index, ticket) in tickets.iter_mut().enumerate() {
            let source = (index as u64).to_ne_bytes();
            // SAFETY: the source is short, and the ticket is left alone until the wait.
            unsafe {
                context
                    .start_put(names.at(8 + 8 * index), Span::of(&source), notify(index))
                    .unwrap();
                context.start_atomic(names.at(0), Atomic::Add(1), ticket, notify(COUNT + index))
            }
            .unwrap();
        }
        context.fence();
        for (index, into) in fetched.iter_mut().enumerate() {
            let silent = Notify::failure(u64::MAX).counting(&counter);
            // SAFETY: `into` is left alone until the wait.
            unsafe { context.start_get(names.at(8 + 8 * index), Span::of_mut(into), silent) }
                .unwrap();
        }
        context.wait_until(None, DEADLINE, || counter.done() == 3 * COUNT as u64).unwrap();
        assert!(context.is_idle() && counter.failed() == 0);
        assert!(tickets.into_iter().eq(0..COUNT as u64));
        assert!(fetched.into_iter().map(u64::from_ne_bytes).eq(0..COUNT as u64));
        let completions = std::iter::from_fn(|| context.next_completion());
        let mut words: Vec<_> =
            completions.map(|it| it.result.map(|()| it.context).unwrap()).collect();
        words.sort();
        assert!(words.into_iter().eq(0..2 * COUNT as u64));
    });
}

#[test]
fn a_short_put_behind_a_long_one_is_done_with_its_source() {
    const LONG: usize = 16 << 20;
    in_time(|| {
        let mut pair = Pair::new(Way::Served, false, LONG, Options::default());
        let (long, mut short) = (vec![1; LONG], [2; Context::INJECT_LIMIT]);
        // SAFETY: `long` outlives the quiet.
        unsafe {
            pair.context.start_put(pair.names.at(0), Span::of(&long), Notify::NONE).unwrap();
            pair.context.start_put(pair.names.at(0), Span::of(&short), Notify::NONE).unwrap();
        }
        std::hint::black_box(&mut short).fill(3);
        pair.context.quiet().unwrap();
        assert!(pair.window.contents()[..short.len()] == [2; Context::INJECT_LIMIT]);
    });
}

#[test]
fn a_signal_is_never_seen_before_its_data() {
    const LENGTH: usize = 3 * CHUNK;
    each_pair(LENGTH, Options::default(), |mut pair| {
        // The signal is mapped where it can be, even if its data takes a slow path.
        let flag = pair.target.domain.allocate(8, Options::default()).unwrap();
        let signal = pair.context.attach(pair.names.remote.peer(), &flag.key()).unwrap();
        let mut waiter = pair.target.domain.context();
        for round in 1..30 {
            let bytes = pattern(LENGTH, round as usize);
            pair.context
                .put_signal(pair.names.at(0), &bytes, signal.at(0), Atomic::Add(1))
                .unwrap();
            let raised = || flag.atomic(0, Atomic::<u64>::Load).unwrap() == round;
            waiter.wait_until(None, DEADLINE, raised).unwrap();
            assert!(pair.window.contents() == bytes);
        }
    });
}

#[test]
fn a_fence_keeps_a_direct_put_behind_a_served_atomic() {
    each_pair(8, Options::default(), |mut pair| {
        for round in 1..200u64 {
            pair.context.atomic(pair.names.at(0), Atomic::Swap(0u64)).unwrap();
            pair.context.fence();
            pair.context.put(pair.names.at(0), &round.to_ne_bytes()).unwrap();
            pair.context.quiet().unwrap();
            assert_eq!(pair.window.contents(), round.to_ne_bytes());
        }
    });
}

#[test]
fn operations_land_though_their_origin_makes_no_further_call() {
    each_pair(8, Options::default(), |mut pair| {
        const COUNT: u64 = 5000;
        (0..COUNT).for_each(|_| pair.context.atomic(pair.names.at(0), Atomic::Add(1u64)).unwrap());
        let landed = || pair.window.contents() == COUNT.to_ne_bytes();
        pair.target.domain.context().wait_until(None, DEADLINE, landed).unwrap();
    });
}

#[test]
fn a_put_behind_a_long_get_lands_though_its_origin_makes_no_further_call() {
    const LONG: usize = 16 << 20;
    in_time(|| {
        let mut sink = vec![0; LONG];
        let mut pair = Pair::new(Way::Served, false, 8 + LONG, Options::default());
        let Pair { context, names, window, target, .. } = &mut pair;
        // SAFETY: `sink` outlives the context.
        unsafe { context.start_get(names.at(8), Span::of_mut(&mut sink), Notify::NONE) }.unwrap();
        context.put(names.at(0), &1u64.to_ne_bytes()).unwrap();
        let landed = || window.region.atomic(0, Atomic::<u64>::Load).unwrap() == 1;
        target.domain.context().wait_until(None, DEADLINE, landed).unwrap();
    });
}

#[test]
fn dropping_a_context_completes_what_it_started() {
    each_pair(4 << 20, Options::default(), |mut pair| {
        let bytes = pattern(4 << 20, 0);
        // SAFETY: `bytes` outlives the context.
        unsafe { pair.context.start_put(pair.names.at(0), Span::of(&bytes), Notify::NONE) }
            .unwrap();
        drop(pair.context);
        assert!(pair.window.contents() == bytes);
    });
}

#[test]
fn a_chosen_key_takes_offsets_and_is_refused_twice() {
    let options = Options::default().id(7).zero_based();
    each_pair(16, options, move |mut pair| {
        pair.context.put(Location::bare(pair.names.remote.peer(), 7, 12), b"tail").unwrap();
        pair.context.quiet().unwrap();
        assert_eq!(&pair.window.contents()[12..], b"tail");
        pair.origin.assert_took(&[pair.origin.way.of_copies()]);
        let error = pair.target.domain.allocate(8, options).unwrap_err();
        assert_says(&error, ErrorKind::Invalid, "another region has the key 0x7");
    });
}

#[test]
fn only_a_mapped_region_has_a_pointer_and_it_outlives_the_owner() {
    each_pair(
        8,
        Options::default().alignment(1 << 22),
        |Pair { names, window, target, .. }| {
            assert_eq!(names.remote.pointer().is_some(), target.way == Way::Mapped);
            let Some(pointer) = names.remote.pointer() else { return };
            assert!(window.region.span().address().addr().is_multiple_of(1 << 22));
            // SAFETY: the remote is alive, and the region has 8 bytes.
            let store = |value: u64| unsafe { pointer.cast().write_volatile(value) };
            store(u64::MAX);
            assert_eq!(window.contents(), [255; 8]);
            drop((window, target));
            store(1);
        },
    );
}

#[test]
fn an_endpoint_reaches_its_own_regions() {
    in_time(|| {
        for way in Way::ALL {
            let node = Node::new(way);
            let window = node.open(16, Options::default());
            let mut context = node.domain.context();
            let own = context.attach(node.meet(&node), &window.region.key()).unwrap();
            context.put_signal(own.at(8), b"my bytes", own.at(0), Atomic::Swap(5)).unwrap();
            assert_eq!(context.fetch_atomic(own.at(0), Atomic::Swap(0u64)).unwrap(), 5);
            assert_eq!(window.contents(), b"\0\0\0\0\0\0\0\0my bytes");
        }
    });
}

#[test]
fn regions_that_overflow_the_board_are_served() {
    in_time(|| {
        let mut pair = Pair::new(Way::Lent, true, 8, Options::default());
        let (domain, span) = (&pair.target.domain, pair.window.region.span());
        // SAFETY: the window outlives them.
        let register = |_| unsafe { domain.register(span, Options::default()) }.unwrap();
        let regions: Vec<_> = (0..17_000).map(register).collect();
        for key in regions.iter().step_by(100).map(Region::key) {
            let at = Location::bare(pair.names.remote.peer(), key.id(), key.origin());
            pair.context.put(at, &key.id().to_ne_bytes()).unwrap();
            pair.context.quiet().unwrap();
            assert_eq!(pair.window.contents(), key.id().to_ne_bytes());
        }
        pair.origin.assert_took(&[Path::CrossMemory, Path::Served]);
    });
}

#[test]
fn a_wait_ends_at_its_deadline() {
    let node = Node::new(Way::Mapped);
    let error = node.domain.context().wait_until(None, Duration::ZERO, || false).unwrap_err();
    assert_says(&error, ErrorKind::TimedOut, "deadline");
}
