//! Domains that talk to each other with no engine beside them, and what their tests share.

mod channels;
mod deregistration;
mod forks;
mod operations;
mod processes;
mod refusals;

use std::time::Duration;
use std::{ptr, thread};

use halyard_config::Settings;
use halyard_hal::{Card, Error, ErrorKind, Peer, Result, Span, cpu};
use halyard_tests::{DEADLINE, in_time};

use super::segment::{Pages, READ_WRITE};
use super::wire::CHUNK;
use super::*;
use crate::service::{Offering, Service};

/// A way to reach a region, by the settings and the memory that lead to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Mapped,
    /// Allocated memory, with mapping turned off.
    Unmapped,
    Lent,
    /// Lent memory, with cross-memory attach turned off.
    Served,
}

impl Way {
    const ALL: [Self; 4] = [Self::Mapped, Self::Unmapped, Self::Lent, Self::Served];

    fn of_copies(self) -> Path {
        match self {
            Self::Mapped => Path::Mapped,
            Self::Unmapped | Self::Lent => Path::CrossMemory,
            _ => Path::Served,
        }
    }

    fn of_atomics(self) -> Path {
        if self == Self::Mapped { Path::Mapped } else { Path::Served }
    }
}

struct Node {
    domain: Domain,
    service: Service,
    way: Way,
}

impl Node {
    fn new(way: Way) -> Self {
        let mut settings = Settings::default();
        settings.one_sided_map = way != Way::Unmapped;
        settings.shm_cma = way != Way::Served;
        let offering =
            Offering { name: "shm".into(), card: Card::default(), network: false, shortfall: None };
        let (domain, service) = Domain::start(&settings, None, vec![offering]).unwrap();
        Self { domain, service, way }
    }

    fn meet(&self, other: &Self) -> Peer {
        self.service.add_peer(other.service.address()).unwrap()
    }

    fn open(&self, length: usize, options: Options) -> Window {
        if matches!(self.way, Way::Mapped | Way::Unmapped) {
            return Window { region: self.domain.allocate(length, options).unwrap(), pages: None };
        }
        let pages = pages(length);
        // SAFETY: the pages outlive the region, and nothing borrows them.
        let region = unsafe { self.domain.register(pages.0, options) }.unwrap();
        Window { region, pages: Some(pages) }
    }

    fn open_everything(&self) -> Region {
        let everything = Span::new(ptr::null(), usize::MAX);
        // SAFETY: the tests reach only pages that they mapped for the purpose.
        unsafe { self.domain.register(everything, Options::default()) }.unwrap()
    }

    /// Asserts that operations took these paths and no other.
    #[track_caller]
    fn assert_took(&self, paths: &[Path]) {
        for &path in Path::ALL {
            let traffic = self.domain.traffic(path);
            assert_eq!(traffic.operations > 0, paths.contains(&path), "{path:?}: {traffic:?}");
        }
    }
}

struct Window {
    region: Region,
    pages: Option<Pages>,
}

impl Window {
    fn contents(&self) -> Vec<u8> {
        contents(self.region.span())
    }
}

/// An origin, and a window of a target's that it reaches by an attached or a bare key.
struct Pair {
    context: Context,
    names: Names,
    window: Window,
    origin: Node,
    target: Node,
}

struct Names {
    remote: Remote,
    bare: bool,
}

impl Names {
    fn at(&self, offset: usize) -> Location<'_> {
        let key = self.remote.key();
        let address = key.origin().wrapping_add(offset as u64);
        let bare = Location::bare(self.remote.peer(), key.id(), address);
        if self.bare { bare } else { self.remote.at(offset) }
    }
}

impl Pair {
    fn new(way: Way, bare: bool, length: usize, options: Options) -> Self {
        println!("{way:?}, bare key: {bare}");
        let (origin, target) = (Node::new(way), Node::new(way));
        let window = target.open(length, options);
        let mut context = origin.domain.context();
        let key = Key::unpack(&window.region.key().pack()).unwrap();
        let remote = context.attach(origin.meet(&target), &key).unwrap();
        Self { context, names: Names { remote, bare }, window, origin, target }
    }
}

/// Runs `test` for each way and each kind of key.
fn each_pair(length: usize, options: Options, test: impl Fn(Pair) + Send + 'static) {
    in_time(move || {
        for way in Way::ALL {
            [false, true].into_iter().for_each(|bare| test(Pair::new(way, bare, length, options)));
        }
    });
}

fn pages(length: usize) -> Pages {
    Pages::map(0, length, READ_WRITE, None).unwrap()
}

fn contents(span: Span) -> Vec<u8> {
    let mut bytes = vec![0; span.len()];
    // SAFETY: the tests pass only mapped memory.
    unsafe { cpu::copy(span.address(), bytes.as_mut_ptr(), span.len()) };
    bytes
}

/// Bytes that differ with their offset and with `seed`, and are never zero.
fn pattern(length: usize, seed: usize) -> Vec<u8> {
    (0..length).map(|at| ((at + at / 251 + seed) % 255 + 1) as u8).collect()
}

/// The error of an operation that `started`, whenever it comes to light.
#[track_caller]
fn failure(started: Result<()>, context: &mut Context) -> Error {
    started.and_then(|()| context.quiet()).expect_err("it should have failed")
}

#[track_caller]
fn assert_says(error: &Error, kind: ErrorKind, words: &str) {
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}
