//! Addresses, and the peers at them.

use std::ffi::c_char;

use halyard::{Address, Peer};
use halyard_ffi::arguments::{self, Out, Timeout, padded, read_text, required, write_text};
use halyard_ffi::status::{Result, Status, call, invalid};

use crate::endpoint::EndpointHandle;

/// `halyard_address`.
type Bytes = [u8; 64];

fn read_address(bytes: Option<&Bytes>) -> Result<Address> {
    Ok(Address::from_bytes(&required(bytes, "address")?[..Address::LENGTH])?)
}

#[unsafe(no_mangle)]
extern "C" fn halyard_address_of(
    endpoint: EndpointHandle,
    peer: u32,
    address: Out<'_, Bytes>,
) -> Status {
    endpoint.call(|endpoint| {
        let known = endpoint.address_of(Peer::from_number(peer));
        let known = known.ok_or_else(|| invalid(format_args!("there is no peer {peer}")))?;
        required(address, "address")?.write(padded(known.to_bytes()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_format_address(
    address: Option<&Bytes>,
    text: *mut c_char,
    room: Option<&mut usize>,
) -> Status {
    // SAFETY: the header's contract.
    call(|| unsafe { write_text(&read_address(address)?.to_string(), text, room) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_parse_address(text: *const c_char, address: Out<'_, Bytes>) -> Status {
    call(|| {
        // SAFETY: the header's contract.
        let parsed: Address = unsafe { read_text(text, "text") }?.parse()?;
        required(address, "address")?.write(padded(parsed.to_bytes()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_add_peer(
    endpoint: EndpointHandle,
    address: Option<&Bytes>,
    peer: Out<'_, Peer>,
) -> Status {
    endpoint.call(|endpoint| {
        required(peer, "peer")?.write(endpoint.add_peer(&read_address(address)?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_remove_peer(endpoint: EndpointHandle, peer: u32) -> Status {
    endpoint.call(|endpoint| Ok(endpoint.remove_peer(Peer::from_number(peer))?))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_connect(endpoint: EndpointHandle, peer: u32, timeout: Timeout) -> Status {
    endpoint.call(|endpoint| Ok(endpoint.connect(Peer::from_number(peer), timeout)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_backend_of(
    endpoint: EndpointHandle,
    peer: u32,
    text: *mut c_char,
    room: Option<&mut usize>,
) -> Status {
    endpoint.call(|endpoint| {
        let name = endpoint.backend_of(Peer::from_number(peer));
        let name = name.ok_or_else(|| invalid(format_args!("peer {peer} is not connected")))?;
        // SAFETY: the header's contract.
        unsafe { write_text(&name, text, room) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_lost_peers(
    endpoint: EndpointHandle,
    peers: *mut Peer,
    room: usize,
    count: Out<'_, usize>,
) -> Status {
    endpoint.call(|endpoint| {
        // SAFETY: the header's contract.
        let (places, lost) = (unsafe { arguments::room(peers, room) }?, endpoint.lost_peers());
        required(count, "count")?.write(lost.len());
        for (place, (peer, _)) in places.iter_mut().zip(lost) {
            place.write(peer);
        }
        Ok(())
    })
}
