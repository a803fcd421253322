//! Steady traffic allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use halyard::Selector;

use super::*;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: it forwards to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn steady_traffic_of_every_size_allocates_nothing() {
    in_time(|| {
        let pair = Pair::new(&[]);
        pair.receiver.on_active(0, |_, _| {});
        let mut buffers = LENGTHS.map(|length| (vec![1; length], vec![0; length]));
        let mut round = |number: usize| {
            for (outgoing, incoming) in &mut buffers {
                let send = pair.sender.start_send(pair.to, 0, std::mem::take(outgoing)).unwrap();
                pair.sender.send_active(pair.to, 0, &[0; 100]).unwrap();
                // Every other round, the message is unexpected.
                pair.spin(number % 2 * 20);
                let receive =
                    pair.receiver.start_receive(Selector::ANY, std::mem::take(incoming)).unwrap();
                (*incoming, *outgoing) = (pair.received(receive).buffer, pair.sent(send).buffer);
            }
        };
        (0..20).for_each(&mut round);
        let before = ALLOCATIONS.get();
        (0..100).for_each(&mut round);
        assert!(before > 0);
        assert_eq!(ALLOCATIONS.get() - before, 0);
    });
}
