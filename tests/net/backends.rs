//! The conformance suite on `tcp` and on the example plugin.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;

use halyard_config::Settings;
use halyard_hal::plugin::Plugin;
use halyard_tcp::Tcp;
use halyard_tests::conformance;
use halyard_tests::conformance::Fixture;
use nix::sys::socket::{setsockopt, sockopt};

/// With socket buffers of this size, or the kernel's choice.
struct OnLoopback(Option<usize>);

impl Fixture for OnLoopback {
    type Endpoint = Tcp;

    fn open(&self) -> Tcp {
        Tcp::new(&Settings::default()).unwrap()
    }

    fn sockets(&self) -> Option<[OwnedFd; 2]> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let dialled = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        Some([dialled, listener.accept().unwrap().0].map(|end| {
            end.set_nonblocking(true).and(end.set_nodelay(true)).unwrap();
            self.0.inspect(|size| setsockopt(&end, sockopt::SndBuf, size).unwrap());
            end.into()
        }))
    }
}

fn example() -> Plugin {
    halyard_select::load_plugin(&crate::plugins::example(), &Settings::default()).unwrap()
}

conformance!(tcp, OnLoopback(None));
conformance!(tcp_with_small_buffers, OnLoopback(Some(40_000)));
conformance!(example_plugin, example);
