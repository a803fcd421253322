//! The fall from RDMA to TCP.

use std::fs;

use halyard::one_sided::Options;
use halyard_tests::Scratch;

use crate::hosts::{Host, isolated, isolated_output};
use crate::talk::{converse, refusal};

#[test]
fn falling_back_fails_if_either_end_is_so_set_and_spares_local_peers() {
    isolated(|| {
        let [near, far] = Host::pair();
        let (strict, remote) = (near.open(&[("TCP_FALLBACK", "fail")]), far.open(&[]));
        for (from, to) in [(&strict, &remote), (&remote, &strict)] {
            let region = to.domain().allocate(8, Options::default()).unwrap();
            let (peer, mut context) =
                (from.add_peer(&to.address()).unwrap(), from.domain().context());
            let attached = context.attach(peer, &region.key());
            let get = attached.and_then(|remote| context.get(remote.at(0), &mut [0; 8]));
            for error in [get.unwrap_err().to_string(), refusal(from, &to.address())] {
                let expected = "HALYARD_TCP_FALLBACK=fail rules out tcp, and no RDMA plugin";
                assert!(error.contains(expected), "{error}");
            }
        }
        converse(&strict, &near.open(&[]), "shm");
    });
}

/// Talks to two remote peers from a host whose RDMA plugin is broken, and gives the warnings.
fn warnings_under(policy: &str, counted: u64) -> Option<usize> {
    let output = isolated_output(|| {
        let ([near, far], plugins) = (Host::pair(), Scratch::new());
        fs::write(plugins.join("libhalyard_backend_verbs.so"), "").unwrap();
        let path = ("BACKEND_PATH", plugins.to_str().unwrap());
        let fallen = near.open(&[path, ("TCP_FALLBACK", policy)]);
        (0..2).for_each(|_| converse(&fallen, &far.open(&[]), "tcp"));
        assert_eq!(fallen.statistics().get("backends.tcp.connections_in_place_of_rdma"), counted);
    });
    Some(output?.stderr.matches("using tcp in place of RDMA: verbs is unusable").count())
}

#[test]
fn falling_back_is_counted_and_explained_once() {
    warnings_under("warn", 2).inspect(|&warnings| assert_eq!(warnings, 1));
}

#[test]
fn falling_back_is_silent_where_it_is_allowed() {
    warnings_under("allow", 0).inspect(|&warnings| assert_eq!(warnings, 0));
}
