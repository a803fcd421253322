//! Connecting, disconnecting, and what an id tells.
//!
//! An id is a short address, and the job's UUID is its secret. As in the real library, a
//! disconnection is one-sided: the peer may go on sending, so the link stays until either closes.

use std::ffi::{c_char, c_int};
use std::net::SocketAddr;
use std::ptr;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use halyard::{Address, Deadline, ErrorKind, Peer};
use halyard_config::Origin;

use crate::abi::{Out, array, given, room};
use crate::endpoint::{Endpoint, State, Uuid};
use crate::error::{Code, Result, call, failure};
use crate::library::{FORCE, call_on, endpoints, started};
use crate::remote::{Remote, THIS};

/// A timeout in nanoseconds. With none, the limits in Halyard's settings still hold.
pub fn limit(timeout: i64) -> Option<Duration> {
    u64::try_from(timeout).ok().filter(|&timeout| timeout > 0).map(Duration::from_nanos)
}

/// The places among `count` that `mask` leaves.
///
/// # Safety
/// The mask is null, or has `count` entries.
unsafe fn unmasked(mask: *const c_int, count: usize) -> Vec<usize> {
    // SAFETY: the caller's promise.
    (0..count).filter(|&at| mask.is_null() || unsafe { *mask.add(at) } != 0).collect()
}

impl State {
    /// Starts or continues connecting, and gives the peer once that is done.
    fn reach(&mut self, id: u64, uuid: Uuid) -> halyard::Result<Option<Peer>> {
        let peer = self.engine.add_peer(&Address::from_short(id, uuid))?;
        let linked = match self.engine.connect(peer) {
            Ok(linked) => linked,
            // It needed no call of ours to connect, send and close, and its messages are waiting.
            Err(error) if error.kind() == ErrorKind::PeerLost => true,
            Err(error) => {
                // So that a later try dials again.
                if peer != THIS && self.remotes.get(peer).is_none() {
                    self.engine.remove_peer(peer)?;
                }
                return Err(error);
            }
        };
        if linked {
            self.remote(peer);
            self.remotes.by_id.insert(id, peer);
        }
        Ok(linked.then_some(peer))
    }

    fn connect_deadline(&self, timeout: i64) -> Deadline {
        let entries = self.engine.settings().entries();
        let overridden =
            entries.iter().any(|it| it.origin == Origin::Alias("PSM2_CONNECT_TIMEOUT"));
        limit(timeout).filter(|_| !overridden).map_or(Deadline::NEVER, Deadline::from)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_ep_connect(
    handle: *const Endpoint,
    count: c_int,
    ids: *const u64,
    mask: *const c_int,
    codes: *mut Code,
    remotes: *mut *const Remote,
    timeout: i64,
) -> Code {
    call_on(handle, |endpoint| {
        // SAFETY: the header's contract.
        let (ids, codes, remotes) = unsafe {
            let ids = array(ids, count, "array_of_epid")?;
            (ids, room(codes, count, "array_of_errors")?, room(remotes, count, "array_of_epaddr")?)
        };
        // SAFETY: as above.
        let mut waiting = unsafe { unmasked(mask, ids.len()) };
        let (deadline, mut first) = (endpoint.shared.lock().connect_deadline(timeout), None);
        endpoint.shared.wait(deadline, |state| {
            waiting.retain(|&at| {
                let reached = state.reach(ids[at], endpoint.uuid);
                let (code, remote) = match &reached {
                    Ok(None) => (Code::TIMEOUT, ptr::null()),
                    Ok(Some(peer)) => (Code::OK, ptr::from_ref(state.remote(*peer))),
                    Err(error) => {
                        let text = format_args!("connecting to epid {:#x}: {error}", ids[at]);
                        first.get_or_insert(failure(error.into(), text));
                        (error.into(), ptr::null())
                    }
                };
                codes[at].write(code);
                remotes[at].write(remote);
                matches!(reached, Ok(None))
            });
            waiting.is_empty().then_some(())
        });
        let late = waiting.first().map(|&at| {
            let (id, late) = (ids[at], waiting.len());
            let text = format!("epid {id:#x} did not answer in {timeout} ns ({late} in all)");
            failure(Code::TIMEOUT, text)
        });
        first.or(late).map_or(Ok(Code::OK), Err)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_ep_disconnect2(
    handle: *const Endpoint,
    count: c_int,
    remotes: *mut Option<&Remote>,
    mask: *const c_int,
    codes: *mut Code,
    mode: c_int,
    timeout: i64,
) -> Code {
    call_on(handle, |endpoint| {
        // SAFETY: the header's contract.
        let (remotes, codes) = unsafe {
            (room(remotes, count, "array_of_epaddr")?, room(codes, count, "array_of_errors")?)
        };
        // SAFETY: as above.
        let mut waiting = unsafe { unmasked(mask, remotes.len()) };
        let forced = mode == FORCE || timeout < 0;
        let limit =
            limit(timeout).unwrap_or(endpoint.shared.lock().engine.settings().close_timeout);
        endpoint.shared.wait(limit, |state| {
            waiting.retain(|&at| {
                // SAFETY: the program has filled the entries that are not masked.
                let remote = unsafe { remotes[at].assume_init() };
                let done = remote.is_none_or(|it| forced || state.engine.is_drained(it.peer));
                codes[at].write(if done { Code::OK } else { Code::TIMEOUT });
                if let Some(remote) = remote.filter(|_| done) {
                    state.remotes.by_id.remove(&remote.id);
                    remote.context.store(ptr::null_mut(), Release);
                    remotes[at].write(None);
                }
                !done
            });
            waiting.is_empty().then_some(())
        });
        match waiting.len() {
            0 => Ok(Code::OK),
            late => Err(failure(
                Code::TIMEOUT,
                format_args!("messages had not left after {limit:?}, for {late} of the peers"),
            )),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_ep_disconnect(
    handle: *const Endpoint,
    count: c_int,
    remotes: *mut Option<&Remote>,
    mask: *const c_int,
    codes: *mut Code,
    timeout: i64,
) -> Code {
    // SAFETY: the two have one contract.
    unsafe { psm2_ep_disconnect2(handle, count, remotes, mask, codes, 0, timeout) }
}

/// `psm2_epconn_t`: the remote, its endpoint, and that one's queue.
#[repr(C)]
struct Connection(*const Remote, *const Endpoint, *const Endpoint);

fn look_up<'a>(
    endpoints: impl IntoIterator<Item = &'a Endpoint>,
    id: u64,
    connection: Out<'_, Connection>,
) -> Result {
    let connection = given(connection, "epconn")?;
    for endpoint in endpoints {
        let mut state = endpoint.shared.lock();
        if let Some(&peer) = state.remotes.by_id.get(&id) {
            connection.write(Connection(state.remote(peer), endpoint, endpoint));
            return Ok(Code::OK);
        }
    }
    Err(failure(Code::UNKNOWN_PEER, format_args!("epid {id:#x} is not connected")))
}

#[unsafe(no_mangle)]
extern "C" fn psm2_ep_epid_lookup(id: u64, connection: Out<'_, Connection>) -> Code {
    call(None, || look_up(endpoints()?.iter().map(|open| &**open), id, connection))
}

#[unsafe(no_mangle)]
extern "C" fn psm2_ep_epid_lookup2(
    handle: *const Endpoint,
    id: u64,
    connection: Out<'_, Connection>,
) -> Code {
    call_on(handle, |endpoint| look_up([endpoint], id, connection))
}

/// Where the endpoint listens, unless it has no network backend.
fn listener(id: u64) -> Option<SocketAddr> {
    Address::from_short(id, Uuid::default()).listeners().next()
}

#[unsafe(no_mangle)]
extern "C" fn psm2_ep_epid_share_memory(
    handle: *const Endpoint,
    id: u64,
    shares: Out<'_, c_int>,
) -> Code {
    call_on(handle, |endpoint| {
        let own: Vec<_> = endpoint.shared.lock().engine.address().listeners().collect();
        let here = |theirs: SocketAddr| own.iter().any(|own| own.ip() == theirs.ip());
        given(shares, "result")?.write((own.is_empty() || listener(id).is_none_or(here)).into());
        Ok(Code::OK)
    })
}

/// The machine's IPv4 address, or 0.
#[unsafe(no_mangle)]
extern "C" fn psm2_epid_nid(id: u64) -> u64 {
    match listener(id) {
        Some(SocketAddr::V4(listener)) => listener.ip().to_bits().into(),
        _ => 0,
    }
}

/// What tells the endpoint from others on its machine.
#[unsafe(no_mangle)]
extern "C" fn psm2_epid_context(id: u64) -> u64 {
    listener(id).map_or(id, |listener| listener.port().into())
}

#[unsafe(no_mangle)]
extern "C" fn psm2_epid_port(id: u64) -> u64 {
    psm2_epid_context(id)
}

/// The names are for error messages, and Halyard's already have each peer's own host name.
#[unsafe(no_mangle)]
extern "C" fn psm2_map_nid_hostname(
    _count: c_int,
    ids: Option<&u64>,
    names: Option<&*const c_char>,
) -> Code {
    call(None, || {
        started()?;
        Ok(if ids.and(names).is_some() { Code::OK } else { Code::PARAMETER })
    })
}
