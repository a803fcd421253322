//! The places where an endpoint listens, and how to listen or connect at each.

use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use halyard_hal::Descriptor;
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, Backlog, SockFlag, SockType, SockaddrLike, SockaddrStorage, UnixAddr, bind,
    connect, getsockname, listen, setsockopt, socket, sockopt,
};

use super::line::Line;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Route {
    /// A Unix socket that all processes of a network namespace can see.
    Abstract(String),
    /// A Unix socket for containers, which share a directory and no network namespace.
    File(PathBuf),
    Tcp(SocketAddr),
}

impl Route {
    /// The Unix sockets of the endpoint `id`.
    pub fn local(id: u64, directory: Option<&Path>) -> impl Iterator<Item = Self> + use<> {
        let name = format!("halyard-{id:016x}");
        let file = directory.map(|directory| Self::File(directory.join(&name)));
        [Self::Abstract(name)].into_iter().chain(file)
    }

    pub fn is_local(&self) -> bool {
        self.host().is_none()
    }

    pub fn host(&self) -> Option<IpAddr> {
        if let Self::Tcp(address) = self { Some(address.ip()) } else { None }
    }

    /// Starts to connect. `WouldBlock` means that the listener's queue is full.
    pub fn connect(&self) -> io::Result<Line> {
        let (socket, address) = self.socket()?;
        match connect(socket.as_raw_fd(), &address) {
            Ok(()) | Err(Errno::EINPROGRESS) => Line::new(socket, self.is_local()),
            Err(cause) => Err(cause.into()),
        }
    }

    pub fn listen(self) -> io::Result<Listener> {
        let (socket, address) = self.socket()?;
        if !self.is_local() {
            // A narrow range of ports must not be used up by the last job's closed connections.
            setsockopt(&socket, sockopt::ReuseAddr, &true)?;
        }
        bind(socket.as_raw_fd(), &address)?;
        let listener = Listener { socket, route: self };
        listen(&listener.socket, Backlog::MAXALLOWABLE)?;
        Ok(listener)
    }

    fn socket(&self) -> nix::Result<(Descriptor, SockaddrStorage)> {
        let widen = |address: UnixAddr| {
            // SAFETY: the pointer and the length describe one valid address.
            unsafe { SockaddrStorage::from_raw(address.as_ptr().cast(), Some(address.len())) }
                .ok_or(Errno::EINVAL)
        };
        let address = match self {
            Self::Abstract(name) => widen(UnixAddr::new_abstract(name.as_bytes())?)?,
            Self::File(path) => widen(UnixAddr::new(path)?)?,
            Self::Tcp(address) => (*address).into(),
        };
        let family = address.family().unwrap_or(AddressFamily::Unix);
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        Ok((Descriptor::new(socket(family, SockType::Stream, flags, None)?), address))
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Abstract(name) => write!(f, "Unix socket @{name}"),
            Self::File(path) => write!(f, "Unix socket {}", path.display()),
            Self::Tcp(address) => write!(f, "TCP {address}"),
        }
    }
}

/// A listening socket. Its file, if it has one, goes with it.
pub(super) struct Listener {
    pub socket: Descriptor,
    pub route: Route,
}

impl Listener {
    pub fn port(&self) -> Option<u16> {
        let address: SockaddrStorage = getsockname(self.socket.as_raw_fd()).ok()?;
        let version_4 = address.as_sockaddr_in().map(|address| address.port());
        version_4.or(address.as_sockaddr_in6().map(|address| address.port()))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Route::File(path) = &self.route {
            _ = std::fs::remove_file(path);
        }
    }
}
