//! The host's recovery of DC queues, with the test posting as a kernel would.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::Duration;

use halyard_hal::plugin::queues::ExportedQueues;
use halyard_tests::in_time;

use crate::backend::open_queues;
use crate::formats::firmware::*;
use crate::formats::kernels::{POSITION, Port, Root, SendQueue};
use crate::loaded::Model;

/// A context's one queue. It must not outlive the queues.
#[derive(Clone, Copy)]
struct Queue(*mut SendQueue);

impl Queue {
    fn of(queues: &ExportedQueues, context: usize) -> Self {
        let first = queues.state()[0] as usize + size_of::<Root>() + size_of::<Port>();
        Self((first as *mut SendQueue).wrapping_add(context))
    }

    fn read(self) -> SendQueue {
        // SAFETY: it is host memory, which the host changes only within a call.
        unsafe { self.0.read() }
    }

    /// Posts a bare control segment, and leaves the doorbell to the host.
    fn post(self, opcode: u32) {
        let SendQueue { blocks, record, number, reserved, .. } = self.read();
        let position = (reserved & POSITION) as u32;
        let control =
            [position << 8 | opcode, number << 8 | 1, WQE_CTRL_CQ_UPDATE, 0].map(u32::to_be);
        // SAFETY: as above, and no test posts enough to come to the queue's end.
        unsafe {
            (blocks as *mut [u32; 4]).add(4 * position as usize).write(control);
            ((*self.0).reserved, (*self.0).turn) = (reserved + 1, reserved + 1);
            AtomicU32::from_ptr(record as _).store((position + 1).to_be(), Release);
        }
    }

    /// Waits for the latest request, and says whether it succeeded.
    fn succeeds(self) -> bool {
        let SendQueue { entry, reserved, .. } = self.read();
        loop {
            // SAFETY: it is the last word of the completion entry.
            let end = u32::from_be(unsafe { AtomicU32::from_ptr((entry + 60) as _) }.load(Acquire));
            let (counter, opcode) = (end >> 16, end >> 4 & 15);
            if opcode != CQE_INVALID && counter + 1 == reserved as u32 {
                return opcode == CQE_REQ;
            }
            thread::yield_now();
        }
    }

    fn works(self) -> bool {
        self.post(OPCODE_NOP);
        self.succeeds()
    }

    fn fail(self, model: &Model) {
        model.set("fail_request", 1);
        self.post(OPCODE_RDMA_WRITE);
        assert!(!self.succeeds());
    }
}

fn rung_by_the_host(model: &Model) -> (ExportedQueues, [Queue; 3]) {
    let mut settings = model.settings();
    settings.set("MLX5_TRANSPORT", "dc").and(settings.set("MLX5_DOORBELL", "host")).unwrap();
    settings.device_proxy_spin = Duration::ZERO;
    let queues = open_queues(&settings, 3, None);
    let each = [0, 1, 2].map(|context| Queue::of(&queues, context));
    (queues, each)
}

#[test]
fn request_that_awaits_its_doorbell_survives_the_recovery_of_another_queue() {
    in_time(|| {
        let model = Model::take();
        let (mut queues, [failing, healthy, _]) = rung_by_the_host(&model);
        for _ in 0..20 {
            failing.fail(&model);
            healthy.post(OPCODE_NOP);
            queues.recover().unwrap();
            assert!(healthy.succeeds());
        }
    });
}

#[test]
fn recovery_that_fails_half_way_spares_the_other_queues_and_can_be_repeated() {
    in_time(|| {
        let model = Model::take();
        let (mut queues, all @ [first, second, healthy]) = rung_by_the_host(&model);
        // Each queue takes four commands.
        for call in 1..=8 {
            first.fail(&model);
            second.fail(&model);
            model.set("fail_call", call);
            assert!(queues.recover().is_err());
            let (refused, revived) = if call <= 4 { (first, second) } else { (second, first) };
            assert!(refused.read().failure != 0 && revived.works() && healthy.works());
            assert!(queues.recover().unwrap());
            assert!(all.iter().all(|queue| queue.read().failure == 0 && queue.works()));
        }
    });
}
