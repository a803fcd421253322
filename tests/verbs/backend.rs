//! The conformance suite on `verbs`.

use halyard_tests::conformance::{self, Stalling};

use crate::rails::{Meter, need_guest, plugin};

/// A cache keeps memory readable after it has been deregistered.
const NO_CACHE: [(&str, &str); 1] = [("RDMA_CACHE_BYTES", "0")];

macro_rules! conform {
    ($($test:ident),+) => {$(
        #[test]
        fn $test() {
            need_guest!();
            let packets = Meter::packets("rxe0");
            conformance::$test(&|| plugin(&NO_CACHE));
            conformance::$test(&Stalling::around(|| plugin(&NO_CACHE)));
            packets.assert_reached(1);
        }
    )+};
}

conform!(
    frames_of_every_length_arrive_whole_and_in_order,
    full_backend_refuses_and_then_recovers,
    frame_is_as_long_as_its_filler_says,
    each_of_many_senders_stays_in_order,
    armed_endpoint_is_woken_by_a_frame,
    detaching_delivers_what_has_arrived,
    gets_finish_once_with_the_bytes_asked_for,
    get_beyond_its_registration_fails,
    deregistered_memory_is_no_longer_read
);
