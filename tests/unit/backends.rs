//! The conformance suite on the backends that need no network.

use std::os::fd::OwnedFd;

use halyard_config::Settings;
use halyard_loopback::Loopback;
use halyard_shm::Shm;
use halyard_tests::conformance;
use halyard_tests::conformance::Fixture;

struct Alone;

impl Fixture for Alone {
    type Endpoint = Loopback;

    fn open(&self) -> Loopback {
        Loopback::default()
    }

    fn sockets(&self) -> Option<[OwnedFd; 2]> {
        None
    }
}

pub fn shm(changes: &[(&str, &str)]) -> Shm {
    let mut settings = Settings::default();
    changes.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
    Shm::new(&settings).unwrap()
}

conformance!(loopback, Alone);
conformance!(shm_by_default, || shm(&[]));
conformance!(shm_with_only_an_inbox, || shm(&[("SHM_RINGS", "0"), ("SHM_CMA", "no")]));
conformance!(shm_with_the_smallest_queues, || {
    shm(&[("SHM_RINGS", "1"), ("SHM_RING_SLOTS", "2"), ("SHM_RING_BYTES", "1K")])
});
