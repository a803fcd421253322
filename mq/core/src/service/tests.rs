//! Services that talk to each other in one process, with no engine above them.

use std::time::Instant;

use halyard_hal::Descriptor;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::*;

const PATIENCE: Duration = Duration::from_secs(120);

fn offering(name: &str) -> Offering {
    let descriptor = Descriptor::new(std::fs::File::open("/dev/null").unwrap());
    let card = Card { bytes: name.into(), descriptor: Some(Arc::new(descriptor)) };
    Offering { name: name.into(), card, network: name == "tcp", shortfall: None }
}

fn start(backends: &[&str]) -> Service {
    let offerings = backends.iter().map(|name| offering(name)).collect();
    Service::start(&settings(), None, offerings, Box::new(|channel| Box::new(Echo(channel))))
        .unwrap()
}

fn settings() -> Settings {
    let mut settings = Settings::default();
    settings.set("TCP_INTERFACES", "lo").unwrap();
    settings
}

fn wait_readable(descriptor: impl AsFd) {
    let mut waited = [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)];
    assert_eq!(poll(&mut waited, PollTimeout::try_from(PATIENCE).unwrap()), Ok(1));
}

fn next_news(service: &Service) -> News {
    wait_readable(service.news_descriptor());
    assert!(service.has_news());
    service.shared.update(|directory| directory.news.remove(0))
}

fn linked(service: &Service) -> (Peer, usize, Contact) {
    match next_news(service) {
        News::Linked { peer, backend, contact } => (peer, backend, contact),
        other => panic!("{other:?}"),
    }
}

fn lost(service: &Service) -> (Peer, String) {
    match next_news(service) {
        News::Lost { peer, error } => (peer, error.to_string()),
        other => panic!("{other:?}"),
    }
}

fn dial(service: &Service, address: &Address) -> Peer {
    let peer = service.add_peer(address).unwrap();
    service.dial(peer);
    peer
}

fn assert_joined(from: &Descriptor, to: &Descriptor) {
    nix::unistd::write(from, b"ping").unwrap();
    wait_readable(to);
    assert_eq!(nix::unistd::read(to, &mut [0; 8]), Ok(4));
}

#[test]
fn dialler_picks_the_backend_and_a_stranger_gets_a_number() {
    let (client, server) = (start(&["a", "b", "c"]), start(&["c", "b"]));
    let peer = dial(&client, server.address());
    let (ours, theirs) = (linked(&client), linked(&server));
    assert_eq!((ours.0, ours.1, theirs.1), (peer, 1, 1));
    assert_eq!((ours.2.known_as, theirs.2.known_as), (theirs.0, peer));
    assert_eq!(ours.2.card.bytes, b"b");
    assert!(ours.2.card.descriptor.is_some() && theirs.2.card.descriptor.is_some());
    assert_eq!(theirs.2.process, Some(std::process::id()));
    assert_eq!(server.add_peer(client.address()).unwrap(), theirs.0);
    assert_eq!(server.add_peer(server.address()).unwrap().number(), 0);
}

#[test]
fn crossed_dials_leave_one_connection() {
    for _ in 0..200 {
        let (left, right) = (start(&["a"]), start(&["a"]));
        let peers = (left.add_peer(right.address()).unwrap(), dial(&right, left.address()));
        left.dial(peers.0);
        let (ours, theirs) = (linked(&left), linked(&right));
        assert_eq!((ours.0, theirs.0), peers);
        assert_joined(&ours.2.socket.unwrap(), &theirs.2.socket.unwrap());
        drop(right);
        assert!(lost(&left).1.contains("has closed or died"));
    }
}

#[test]
fn refusals_say_why() {
    let (client, server, closed) = (start(&["a"]), start(&["b"]), start(&["a"]).address().clone());
    let forged = Address::new(server.address().id(), [0; 16]);
    for (address, why) in [
        (server.address(), "no backend in common: it is on this machine and has [b]"),
        (&forged, "the secret in its address is wrong"),
        (&closed, "it has closed or died"),
    ] {
        dial(&client, address);
        let (peer, error) = lost(&client);
        assert!(error.contains(why) && error.contains(&peer.to_string()), "{error}");
    }
    assert!(server.take_news().is_empty());
}

#[test]
fn peer_that_comes_back_gets_a_new_number() {
    let (client, server) = (start(&["a"]), start(&["a"]));
    let mut former = None;
    for _ in 0..100 {
        let peer = dial(&client, server.address());
        linked(&client);
        client.forget(peer);
        assert!(!client.knows(peer) && client.take_news().is_empty());
        if let Some(former) = former {
            assert_eq!(lost(&server).0, former);
        }
        let number = linked(&server).0;
        assert!(former.replace(number) < Some(number));
    }
}

struct Echo(Channel);

impl Served for Echo {
    fn ready(&mut self) -> Next {
        match nix::unistd::read(&self.0.socket, &mut [0; 8]) {
            Ok(0) => Next::Close,
            _ => nix::unistd::write(&self.0.socket, b"pong").map_or(Next::Close, |_| Next::Read),
        }
    }
}

#[test]
fn side_channel_is_served_with_no_call_by_its_owner() {
    let (client, server) = (start(&["a"]), start(&["a"]));
    let peer = client.add_peer(server.address()).unwrap();
    let channel = client.handle().open_channel(peer, Some(Instant::now() + PATIENCE)).unwrap();
    assert_eq!((channel.local, channel.process), (true, Some(std::process::id())));
    assert_joined(&channel.socket, &channel.socket);
    assert!(server.take_news().is_empty());
}
