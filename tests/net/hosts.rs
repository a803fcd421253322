//! Test hosts: network namespaces, joined by virtual cables.
//!
//! A test that needs them runs again in a user namespace with no network, so it needs no privilege
//! and nothing that it sends can leave.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::{self, Command};
use std::thread;

use halyard::Endpoint;
use halyard_tests::{DEADLINE, Output, Run, again, report_skip, role};
use nix::sched::{CloneFlags, setns, unshare};

/// Runs `test` in a process of its own, where [`Host::new`] works.
pub fn isolated(test: impl FnOnce()) {
    isolated_output(test).inspect(|output| print!("{}", output.stdout));
}

/// The same, and gives what that process printed: `None` within it, or if the test is skipped.
pub fn isolated_output(test: impl FnOnce()) -> Option<Output> {
    if role().is_some() {
        test();
        return None;
    }
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net"]);
        command
    };
    let trial = unshare().args(["ip", "link", "add", "type", "veth"]).run();
    if !trial.status.success() {
        report_skip(&format!("cannot make network namespaces here: {}", trial.stderr.trim()));
        return None;
    }
    let again = again("isolated");
    let variables = again.get_envs().filter_map(|(name, value)| Some((name, value?)));
    let mut command = unshare();
    command.arg(again.get_program()).args(again.get_args()).envs(variables);
    // Each of the test's waits has the usual limit, and some tests have thousands.
    let output = command.run_within(4 * DEADLINE).succeeded();
    assert!(output.stdout.contains("1 passed"), "{output}");
    Some(output)
}

/// A network namespace.
pub struct Host(File);

fn current() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

impl Host {
    /// A host with only its loopback interface.
    pub fn new() -> Self {
        let make = || unshare(CloneFlags::CLONE_NEWNET).map(|()| current()).unwrap();
        let host = Self(thread::spawn(make).join().unwrap());
        host.run("ip link set lo up");
        host
    }

    /// Two hosts, 192.0.2.1 and 192.0.2.2, on the cable `rail0`.
    pub fn pair() -> [Self; 2] {
        let hosts = [Self::new(), Self::new()];
        hosts[0].join(&hosts[1], "rail0", "192.0.2.{}/24");
        hosts
    }

    /// A path by which other processes can enter it.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd())
    }

    /// Lays a cable with this `name` at both ends. The `{}` of `subnet` is 1 here and 2 there.
    pub fn join(&self, other: &Self, name: &str, subnet: &str) {
        self.run(&format!("ip link add {name} type veth peer name {name} netns {}", other.path()));
        for (host, number) in [(self, "1"), (other, "2")] {
            let at_once = if subnet.contains(':') { "nodad" } else { "" };
            host.run(&format!(
                "ip address add {} dev {name} {at_once}",
                subnet.replace("{}", number)
            ));
            host.run(&format!("ip link set {name} up"));
        }
        for host in [self, other] {
            crate::talk::until("a carrier", || {
                host.run(&format!("ip link show {name}")).contains("state UP")
            });
        }
    }

    /// Runs `action` on this host. Threads and processes that it starts stay here.
    pub fn enter<T>(&self, action: impl FnOnce() -> T) -> T {
        let home = current();
        setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
        let result = action();
        setns(home, CloneFlags::CLONE_NEWNET).unwrap();
        result
    }

    /// Runs a command on this host, and gives its output.
    pub fn run(&self, line: &str) -> String {
        let words: Vec<_> = line.split_whitespace().collect();
        self.enter(|| Command::new(words[0]).args(&words[1..]).run().succeeded().stdout)
    }

    /// Opens an endpoint on this host.
    pub fn open(&self, settings: &[(&str, &str)]) -> Endpoint {
        self.enter(|| crate::talk::try_open(settings).unwrap())
    }

    /// Bytes that have left through `interface`.
    pub fn bytes_sent(&self, interface: &str) -> u64 {
        let report = self.run(&format!("ip -json -stats link show {interface}"));
        let report: serde_json::Value = serde_json::from_str(&report).unwrap();
        report[0]["stats64"]["tx"]["bytes"].as_u64().unwrap()
    }
}
