//! The guest's devices: endpoints on them, their counters, and faults on their wires.

use std::process::Command;
use std::{env, fs};

use halyard::{Endpoint, Result, Settings};
use halyard_hal::plugin::Plugin;
use halyard_tests::{Run, staged};

/// A device gives up after about a second.
pub const IMPATIENT: [(&str, &str); 2] = [("RDMA_RETRY_TIMEOUT", "250ms"), ("RDMA_RETRIES", "3")];

/// Skips the test outside the guest.
macro_rules! need_guest {
    () => {
        if !crate::rails::in_guest() {
            halyard_tests::skip!("it needs the guest of `make test SUITE=verbs`, on x86-64 Debian");
        }
    };
}
pub(crate) use need_guest;

pub fn in_guest() -> bool {
    env::var_os("TEST_GUEST").is_some()
}

/// An endpoint that reaches every peer by `verbs`, unless `settings` say otherwise.
pub fn try_open(devices: &str, settings: &[(&str, &str)]) -> Result<Endpoint> {
    let plugins = staged("lib/halyard/backends");
    let usual = [
        ("BACKENDS", "self,verbs"),
        ("BACKEND_PATH", plugins.to_str().unwrap()),
        ("TCP_INTERFACES", "lo"),
        ("RDMA_DEVICES", devices),
        ("VERBS_RECEIVE_BUFFERS", "64"),
    ];
    crate::talk::try_open(&[&usual, settings].concat())
}

#[track_caller]
pub fn open(devices: &str, settings: &[(&str, &str)]) -> Endpoint {
    try_open(devices, settings).unwrap()
}

/// Endpoints at the two ends of the first rail.
pub fn pair(settings: &[(&str, &str)]) -> [Endpoint; 2] {
    ["rxe0", "rxe1"].map(|device| open(device, settings))
}

/// The bare backend on `rxe0`.
pub fn plugin(changes: &[(&str, &str)]) -> Plugin {
    let mut settings = Settings::default();
    (settings.rdma_devices, settings.verbs_receive_buffers) = (vec!["rxe0".into()], 64);
    changes.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
    let file = staged("lib/halyard/backends/libhalyard_backend_verbs.so");
    halyard_select::load_plugin(&file, &settings).unwrap()
}

/// One of the backend's counters at `endpoint`.
pub fn count(endpoint: &Endpoint, name: &str) -> u64 {
    endpoint.statistics().get(&format!("backends.verbs.{name}"))
}

/// One of a device's own counters, from now on.
pub struct Meter {
    file: String,
    start: u64,
}

impl Meter {
    pub fn new(device: &str, counter: &str) -> Self {
        let file = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/{counter}");
        let from_boot = Self { file, start: 0 };
        Self { start: from_boot.read(), ..from_boot }
    }

    /// The packets that `device` sends.
    pub fn packets(device: &str) -> Self {
        Self::new(device, "sent_pkts")
    }

    pub fn read(&self) -> u64 {
        fs::read_to_string(&self.file).unwrap().trim().parse::<u64>().unwrap() - self.start
    }

    #[track_caller]
    pub fn assert_reached(&self, least: u64) {
        assert!(self.read() >= least, "{} rose by {}, not {least}", self.file, self.read());
    }

    /// Asserts that the packets were enough to hold `bytes`.
    #[track_caller]
    pub fn assert_carried(&self, bytes: usize) {
        self.assert_reached(bytes.div_ceil(4096) as u64);
    }
}

/// Drops a share of the packets that leave by a wire, for as long as it lives.
pub struct Loss(&'static str);

impl Loss {
    pub fn on(wire: &'static str, share: &str) -> Self {
        let arguments = ["qdisc", "add", "dev", wire, "root", "netem", "loss", share];
        Command::new("tc").args(arguments).run().succeeded();
        Self(wire)
    }
}

impl Drop for Loss {
    fn drop(&mut self) {
        Command::new("tc").args(["qdisc", "delete", "dev", self.0, "root"]).run();
    }
}
