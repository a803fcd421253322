//! What many peers cost, at once and in turn.

use std::thread;

use halyard::one_sided::{Atomic, Options};
use halyard::{Address, Endpoint, Peer, Selector};
use halyard_tests::{DEADLINE, Footprint, Run, again, role, skip};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::hosts::isolated;
use crate::talk::{LOOPBACK, descriptors, failure, try_open};

const PEERS: usize = 1000;

fn open(backend: &str) -> Endpoint {
    try_open(&[("BACKENDS", backend), LOOPBACK[1]]).unwrap()
}

/// Opens an endpoint that has called `server`, and been answered.
fn call(backend: &str, server: &Address) -> (Endpoint, Peer) {
    let client = open(backend);
    let peer = client.add_peer(server).unwrap();
    client.send(peer, 1, b"question").unwrap();
    client.receive(Selector::tag(2), &mut [0; 8], DEADLINE).unwrap();
    (client, peer)
}

fn answer(server: &Endpoint) -> Peer {
    let peer = server.receive(Selector::tag(1), &mut [0; 8], DEADLINE).unwrap().peer;
    server.send(peer, 2, b"answer").unwrap();
    peer
}

/// Prints and gives the cost of each of `peers` that have exchanged a message by `backend`.
fn cost_of_links(backend: &str, peers: usize) -> Footprint {
    let server = open(backend);
    let _clients = again(format!("{backend} {} {}", peers + 1, server.address())).start();
    answer(&server);
    let before = Footprint::now();
    (0..peers).for_each(|_| _ = answer(&server));
    let cost = before.growth(peers);
    println!("a peer linked by {backend}: {cost}");
    cost
}

/// The same for one-sided operations by TCP. Both ends are here, as where all peers reach all.
fn cost_of_channels(peers: usize) -> Footprint {
    let (origin, targets) = (open("tcp"), Vec::from_iter((0..peers).map(|_| open("tcp"))));
    let allocate = |target: &Endpoint| target.domain().allocate(8, Options::default()).unwrap();
    let regions = Vec::from_iter(targets.iter().map(allocate));
    let reach_all = || {
        let mut context = origin.domain().context();
        let remotes = Vec::from_iter(targets.iter().zip(&regions).map(|(target, region)| {
            let peer = origin.add_peer(&target.address()).unwrap();
            let remote = context.attach(peer, &region.key()).unwrap();
            context.fetch_atomic(remote.at(0), Atomic::Add(1u64)).unwrap();
            remote
        }));
        (context, remotes)
    };
    // The first context pays for what each target sets up only once.
    let (_first, before) = (reach_all(), Footprint::now());
    let _second = reach_all();
    let cost = before.growth(peers);
    println!("a peer with one-sided operations both ways: {cost}");
    cost
}

/// `docs/network.md` quotes what this prints.
#[test]
fn quiet_peer_costs_its_sockets_and_little_memory() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    if most < 12 * PEERS as u64 {
        skip!("a process may open only {most} files");
    }
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let role = role().unwrap_or_default();
    if let [backend, count, server] = role.split(' ').collect::<Vec<_>>()[..] {
        let calls = (0..count.parse().unwrap()).map(|_| call(backend, &server.parse().unwrap()));
        let _clients: Vec<_> = calls.collect();
        return thread::sleep(DEADLINE);
    }
    if role.is_empty() {
        // Alone in a process, so that no other test's memory is counted or used again.
        for part in ["known", "tcp", "shm", "one-sided"] {
            let output = again(part).run().succeeded().stdout;
            println!("a peer {}", output.split("a peer ").nth(1).unwrap().lines().next().unwrap());
        }
    } else if role == "known" {
        let endpoint = open("tcp");
        let (before, mut bytes) = (Footprint::now(), endpoint.address().to_bytes());
        for id in 0..10_000u64 {
            // Nothing is ever sent to these, so it does not matter that they do not exist.
            bytes[4..12].copy_from_slice(&id.to_le_bytes());
            endpoint.add_peer(&Address::from_bytes(&bytes).unwrap()).unwrap();
        }
        let cost = before.growth(10_000);
        println!("a peer that is only known: {cost}");
        assert!(cost.heap < 512 && descriptors() == before.descriptors);
    } else if role == "one-sided" {
        let cost = cost_of_channels(100);
        assert!(cost.heap < 8192 && cost.descriptors == 2, "{cost}");
    } else {
        let cost = cost_of_links(&role, if role == "tcp" { PEERS } else { 100 });
        assert!(cost.heap < 2048 && cost.descriptors == 1, "{cost}");
    }
}

#[test]
fn thousand_clients_in_turn_are_served_and_leave_nothing_though_half_are_killed() {
    if let Some((backend, server)) = role().as_deref().and_then(|role| role.split_once(' ')) {
        let (client, peer) = call(backend, &server.parse().unwrap());
        client.send(peer, 3, &[]).unwrap();
        client.receive(Selector::tag(4), &mut [], DEADLINE).unwrap();
        return;
    }
    isolated(|| {
        let (host, mut before) = (crate::hosts::Host::new(), None);
        // The watch on a closed connection goes at the next look for silence, which this hastens.
        let server = host.open(&[("BACKENDS", "shm,tcp"), LOOPBACK[1], ("LINK_TIMEOUT", "1s")]);
        for turn in 0..PEERS {
            let role = format!("{} {}", ["shm", "tcp"][turn / 2 % 2], server.address());
            let client = host.enter(|| again(role).start());
            let peer = answer(&server);
            server.receive(Selector::tag(3).from(peer), &mut [], DEADLINE).unwrap();
            let last = server.start_receive(Selector::ANY.from(peer), vec![]).unwrap();
            if turn % 2 == 0 {
                server.send(peer, 4, &[]).unwrap();
                client.finish_within(DEADLINE).succeeded();
            } else {
                drop(client);
            }
            assert!(failure(&server, last).to_string().contains("has closed or died"));
            server.remove_peer(peer).unwrap();
            before = before.or((turn == 10).then(Footprint::now));
        }
        // A number is never given out twice, and keeps a word in two tables. The allocator's caches
        // count as growth too. A peer's record, if it were left behind, would take 240 bytes.
        let growth = before.unwrap().growth(1);
        println!("all the clients left {growth}");
        assert!(growth.heap < 128 * PEERS && growth.descriptors == 0, "{growth}");
    });
}
