//! Once a region is dropped, nothing touches its memory and its key is dead.

use super::*;

#[test]
fn a_stale_key_is_refused_even_where_the_memory_is_open_again() {
    each_pair(8, Options::default(), |Pair { mut context, names, window, target, origin: _o }| {
        context.get(names.at(0), &mut [0]).unwrap();
        let Window { region, pages } = window;
        drop(region);
        // SAFETY: the pages outlive the region.
        let reopen = |pages: &Pages| unsafe { target.domain.register(pages.0, Options::default()) };
        let _again = pages.as_ref().map(reopen);
        let put = failure(context.put(names.at(0), &[1]), &mut context);
        let atomic = context.fetch_atomic(names.at(0), Atomic::Add(1u64)).unwrap_err();
        [put, atomic].iter().for_each(|it| assert_says(it, ErrorKind::Access, "deregistered"));
        assert!(pages.iter().all(|pages| contents(pages.0) == [0; 8]));
    });
}

#[test]
fn a_chosen_key_that_is_reused_reaches_the_new_region() {
    let options = Options::default().id(1).zero_based();
    each_pair(8, options, move |mut pair| {
        let at = Location::bare(pair.names.remote.peer(), 1, 0);
        for round in 1..4 {
            pair.context.put(at, &[round; 8]).unwrap();
            pair.context.quiet().unwrap();
            assert_eq!(pair.window.contents(), [round; 8]);
            drop(pair.window);
            pair.window = pair.target.open(8, options);
        }
        pair.origin.assert_took(&[pair.origin.way.of_copies()]);
    });
}

#[test]
fn no_put_lands_after_deregistration_returns() {
    const LENGTH: usize = 4 << 20;
    each_pair(8, Options::default(), |mut pair| {
        let (memory, source) = (pages(LENGTH), vec![1; LENGTH]);
        for _ in 0..8 {
            // SAFETY: the pages outlive the region.
            let region =
                unsafe { pair.target.domain.register(memory.0, Options::default()) }.unwrap();
            let Pair { context, names, .. } = &mut pair;
            names.remote = context.attach(names.remote.peer(), &region.key()).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| {
                    let mut put =
                        || context.put(names.at(0), &source).and_then(|()| context.quiet());
                    let error = std::iter::repeat_with(&mut put).find_map(Result::err).unwrap();
                    assert_says(&error, ErrorKind::Access, "deregistered");
                });
                while contents(memory.0.part(0, 1)) == [0] {
                    thread::yield_now();
                }
                drop(region);
                // This zeroes the pages at once, while a copy that was not waited for goes on.
                // SAFETY: the pages are ours again.
                unsafe { libc::madvise(memory.start().cast(), LENGTH, libc::MADV_DONTNEED) };
            });
            assert!(contents(memory.0) == vec![0; LENGTH]);
        }
    });
}

#[test]
fn deregistering_frees_the_memory_that_a_peer_still_maps() {
    in_time(|| {
        let pair = Pair::new(Way::Mapped, false, 4096, Options::default());
        pair.window.region.write(0, &[1; 4096]).unwrap();
        drop(pair.window);
        let view = Span::new(pair.names.remote.pointer().unwrap().as_ptr(), 4096);
        assert!(contents(view) == [0; 4096]);
    });
}
