//! A mistake is an error for the caller, touches nothing, and leaves the channel working.

use super::*;

#[test]
fn a_range_outside_the_region_touches_nothing() {
    const LENGTH: usize = 4 * CHUNK;
    each_pair(LENGTH, Options::default(), |mut pair| {
        let Pair { context, names, .. } = &mut pair;
        for (offset, length) in [(LENGTH, 1), (1, LENGTH), (usize::MAX, 2), (LENGTH + 1, 0)] {
            let mut bytes = pattern(length, 0);
            let put = failure(context.put(names.at(offset), &bytes), context);
            assert_says(&put, ErrorKind::Access, "not inside the region");
            let get = context.get(names.at(offset), &mut bytes).unwrap_err();
            assert_says(&get, ErrorKind::Access, "of peer 1");
            assert!(bytes == pattern(length, 0));
        }
        assert_eq!(context.fetch_atomic(names.at(LENGTH - 8), Atomic::<u64>::Load).unwrap(), 0);
        assert!(pair.window.contents() == [0; LENGTH]);
    });
}

#[test]
fn each_right_allows_only_its_own_operations() {
    for rights in [Rights::READ, Rights::WRITE, Rights::ATOMIC] {
        each_pair(16, Options::default().rights(rights), move |mut pair| {
            let Pair { context, names, .. } = &mut pair;
            let results = [
                (Rights::READ, context.get(names.at(0), &mut [0])),
                (Rights::WRITE, context.put(names.at(0), &[1]).and_then(|()| context.quiet())),
                (Rights::ATOMIC, context.fetch_atomic(names.at(8), Atomic::Or(u32::MAX)).map(drop)),
            ];
            for (needs, result) in results {
                assert_eq!(result.is_ok(), needs == rights);
                result.unwrap_or_else(|error| assert_says(&error, ErrorKind::Access, "that right"));
            }
            let contents = pair.window.contents();
            assert_eq!(contents[0] != 0, rights == Rights::WRITE);
            assert_eq!(contents[8] != 0, rights == Rights::ATOMIC);
        });
    }
}

#[test]
fn a_misaligned_atomic_touches_nothing() {
    each_pair(16, Options::default(), |mut pair| {
        let Pair { context, names, .. } = &mut pair;
        let wide = failure(context.atomic(names.at(4), Atomic::Add(1u64)), context);
        let narrow = context.fetch_atomic(names.at(2), Atomic::Add(1u32)).unwrap_err();
        [wide, narrow].iter().for_each(|error| assert_says(error, ErrorKind::Invalid, "aligned"));
        assert_eq!(pair.window.contents(), [0; 16]);
    });
}

#[test]
fn a_wrong_key_fails_its_own_operation_only() {
    each_pair(16, Options::default(), |mut pair| {
        let Pair { context, names, .. } = &mut pair;
        let (peer, key) = (names.remote.peer(), *names.remote.key());
        let wrong = Location::bare(peer, key.id() ^ 1 << 40, key.origin());
        let counter = Counter::default();
        for (word, at) in [(1, wrong), (2, names.at(8))] {
            let notify = Notify::failure(word).counting(&counter);
            // SAFETY: the source is static.
            unsafe { context.start_put(at, Span::of(&[1; 8]), notify) }.unwrap();
        }
        context.quiet().expect("the completion reports it");
        let completion = context.next_completion().unwrap();
        assert_eq!((completion.context, completion.peer), (1, peer));
        assert_says(&completion.result.unwrap_err(), ErrorKind::Access, "no region has that key");
        assert!(context.next_completion().is_none());
        assert_eq!((counter.done(), counter.failed()), (1, 1));
        assert_eq!(pair.window.contents(), [[0; 8], [1; 8]].concat());
    });
}

#[test]
fn the_target_checks_a_key_that_claims_too_much() {
    each_pair(16, Options::default().rights(Rights::READ), |mut pair| {
        let key = Key { length: 1 << 20, rights: Rights::all(), ..pair.window.region.key() };
        let context = &mut pair.context;
        let remote = context.attach(pair.names.remote.peer(), &key).unwrap();
        assert_says(&failure(context.put(remote.at(0), &[1]), context), ErrorKind::Access, "right");
        assert_says(&context.get(remote.at(16), &mut [0]).unwrap_err(), ErrorKind::Access, "range");
    });
}

#[test]
fn a_put_that_fails_does_not_signal() {
    each_pair(16, Options::default(), |mut pair| {
        let Pair { context, names, .. } = &mut pair;
        let started = context.put_signal(names.at(9), &[1; 8], names.at(0), Atomic::Add(1));
        assert_says(&failure(started, context), ErrorKind::Access, "cannot put");
        let elsewhere = Location::bare(Peer::from_number(0), 0, 0);
        let error = context.put_signal(names.at(8), &[1], elsewhere, Atomic::Add(1)).unwrap_err();
        assert_says(&error, ErrorKind::Invalid, "cannot signal peer 0");
        assert_eq!(pair.window.contents(), [0; 16]);
    });
}

#[test]
fn the_whole_address_space_refuses_what_is_unmapped_or_protected() {
    const OPEN: usize = 4 * CHUNK;
    each_pair(8, Options::default(), |mut pair| {
        let (page, everything) = (cpu::page_size(), pair.target.open_everything());
        let memory = pages(OPEN + 2 * page);
        let (start, read_only) = (memory.start().addr(), memory.start().addr() + OPEN);
        for (address, protection) in [(read_only, libc::PROT_READ), (read_only + page, 0)] {
            // SAFETY: the page is ours, and nothing borrows it.
            assert_eq!(unsafe { libc::mprotect(address as *mut _, page, protection) }, 0);
        }
        let Pair { context, names, .. } = &mut pair;
        names.remote = context.attach(names.remote.peer(), &everything.key()).unwrap();
        let refused = |error| assert_says(&error, ErrorKind::Access, "unmapped or protected");

        for address in [0, 8, read_only + page, 1 << 62, usize::MAX - 15] {
            refused(context.get(names.at(address), &mut [0; 8]).unwrap_err());
            refused(failure(context.put(names.at(address), &[1; 8]), context));
            refused(context.fetch_atomic(names.at(address), Atomic::Add(1u64)).unwrap_err());
        }
        for (address, length) in [(read_only, 8), (read_only - 4, 8), (start, OPEN + 1)] {
            refused(failure(context.put(names.at(address), &pattern(length, 0)), context));
        }
        refused(context.fetch_atomic(names.at(read_only), Atomic::Add(1u32)).unwrap_err());
        refused(context.get(names.at(start), &mut vec![0; OPEN + page + 1]).unwrap_err());
        assert!(contents(memory.0.part(0, OPEN)) == [0; OPEN]);

        context.put(names.at(start), &pattern(OPEN, 1)).unwrap();
        context.fence();
        let mut fetched = vec![1; OPEN + page];
        context.get(names.at(start), &mut fetched).unwrap();
        assert!(fetched == [pattern(OPEN, 1), vec![0; page]].concat());
    });
}

#[test]
fn bad_arguments_are_named() {
    let node = Node::new(Way::Mapped);
    let (domain, options) = (&node.domain, Options::default());
    let invalid = |error: Error, words| assert_says(&error, ErrorKind::Invalid, words);
    invalid(Key::unpack(&[0; 31]).unwrap_err(), "31 bytes");
    invalid(Key::unpack(&[0; Key::PACKED_BYTES]).unwrap_err(), "not a packed key");
    invalid(domain.allocate(8, options.alignment(24)).unwrap_err(), "24");
    assert_says(&domain.allocate(usize::MAX, options).unwrap_err(), ErrorKind::System, "allocate");
    let (wrapping, unmapped) = (Span::new(ptr::dangling(), usize::MAX), Span::new(ptr::null(), 8));
    // SAFETY: both are refused.
    unsafe {
        invalid(domain.register(wrapping, options).unwrap_err(), "end of memory");
        invalid(domain.share(unmapped, options).unwrap_err(), "writable memory");
    }
    let stranger = Location::bare(Peer::from_number(99), 0, 0);
    invalid(domain.context().put(stranger, &[1]).unwrap_err(), "peer 99");
    let empty = domain.allocate(0, options).unwrap();
    assert_says(&empty.write(0, &[1]).unwrap_err(), ErrorKind::Access, "range");
}
