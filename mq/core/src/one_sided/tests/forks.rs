//! Processes that fork. Each test runs in a process of its own, where no other test holds a lock.

use std::cell::UnsafeCell;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};

use super::processes::{attach, card, roles, spawn};
use super::*;

fn alone(test: fn(&Node, &str)) {
    roles(|| _ = spawn(Way::Mapped, "").finish_within(DEADLINE).succeeded(), test);
}

fn forked(work: impl FnOnce()) -> Pid {
    // SAFETY: the child touches only what its own thread owns, and never returns.
    unsafe {
        let ForkResult::Parent { child } = fork().unwrap() else {
            libc::alarm(DEADLINE.as_secs() as u32);
            libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into())
        };
        child
    }
}

#[track_caller]
fn assert_succeeds(child: Pid) {
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
}

#[test]
fn endpoints_opened_on_both_sides_of_a_fork_share_no_identity_or_key() {
    alone(|earlier, _| {
        // A thread that is just starting holds a lock which the child's threads would need.
        earlier.domain.context().check_peer(earlier.meet(earlier)).unwrap();
        let open = || {
            let node = Node::new(Way::Lent);
            (node.open(8, Options::default()), node)
        };
        let (ours, theirs) = UnixStream::pair().unwrap();
        let child = forked(|| {
            let (window, node) = open();
            writeln!(&theirs, "{}", card(&node, window.region.key())).unwrap();
            io::copy(&mut &theirs, &mut io::sink()).unwrap();
            assert_eq!(window.contents(), b"for them");
        });
        drop(theirs);
        let ((window, node), mut line) = (open(), String::new());
        BufReader::new(&ours).read_line(&mut line).unwrap();
        let mut context = node.domain.context();
        let remote = attach(&node, &mut context, &line);
        context.put(remote.at(0), b"for them").and_then(|()| context.quiet()).unwrap();
        ours.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(window.contents(), [0; 8]);
        assert_succeeds(child);
        assert_ne!(remote.key().id(), window.region.key().id());
    });
}

#[test]
fn a_forked_child_is_refused_a_connection_by_its_parents_endpoint() {
    alone(|node, _| {
        let other = Node::new(Way::Mapped);
        let (peer, mut context) = (node.meet(&other), node.domain.context());
        assert_succeeds(forked(|| {
            assert_says(&context.check_peer(peer).unwrap_err(), ErrorKind::Invalid, "forked");
        }));
        context.check_peer(peer).unwrap();
    });
}

#[test]
fn a_forked_child_that_drops_a_context_leaves_its_operations_alone() {
    alone(|_, _| {
        let (mut pair, counter) =
            (Pair::new(Way::Served, false, 8, Options::default()), Counter::default());
        let notify = Notify::NONE.counting(&counter);
        // SAFETY: the source is static.
        unsafe { pair.context.start_put(pair.names.at(0), Span::of(&[1]), notify) }.unwrap();
        let mut context = Some(pair.context);
        assert_succeeds(forked(|| {
            context = None;
            assert_eq!((counter.done(), counter.failed()), (0, 0));
        }));
        context.unwrap().quiet().unwrap();
        assert_eq!(counter.done(), 1);
    });
}

/// Static data with pages to itself, whatever their size.
#[repr(C, align(65536))]
struct Statics(UnsafeCell<[u8; 1 << 17]>);

// SAFETY: one test uses it, through raw pointers.
unsafe impl Sync for Statics {}

#[test]
fn shared_static_data_is_mapped_and_a_forked_child_has_its_own() {
    static STATICS: Statics = Statics(UnsafeCell::new([7; 1 << 17]));
    alone(|owner, _| {
        let whole = Span::new(STATICS.0.get().cast(), 1 << 17);
        let span = whole.part(24, 70_000);
        // SAFETY: static data that no other thread uses.
        let share = || unsafe { owner.domain.share(span, Options::default()) };
        let region = share().unwrap();
        assert_says(&share().unwrap_err(), ErrorKind::Invalid, "shared already");

        let origin = Node::new(Way::Mapped);
        let mut context = origin.domain.context();
        let remote = context.attach(origin.meet(owner), &region.key()).unwrap();
        let mut swap = |value| context.fetch_atomic(remote.at(69_992), Atomic::Swap(value));
        assert_eq!(swap(0u64).unwrap(), u64::from_ne_bytes([7; 8]));
        let mut model = vec![7; whole.len()];
        model[24 + 69_992..][..8].fill(0);

        let mut region = Some(region);
        assert_succeeds(forked(|| {
            assert!(contents(whole) == model);
            region.take().unwrap().write(0, &vec![9; span.len()]).unwrap();
        }));
        assert_eq!(swap(0).unwrap(), 0);
        drop(region);
        assert_says(&swap(1).unwrap_err(), ErrorKind::Access, "deregistered");
        assert!(contents(whole) == model);
        origin.assert_took(&[Path::Mapped]);
        share().expect("it is private again");
    });
}
