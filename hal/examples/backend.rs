//! A whole backend plugin: frames over the Unix socket of first contact. It is plain, not fast.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use halyard_config::{Settings, info};
use halyard_hal::plugin::Backend;
use halyard_hal::{
    Card, Contact, Descriptor, Endpoint, Error, ErrorKind, Header, Peer, Reach, Rest, Result, Sink,
};
use nix::sys::socket::{MsgFlags, recv, send};

halyard_hal::export_backend!(Example);

/// A frame is its two words, its kind and its length, as four words, and then its payload.
const HEAD: usize = 32;
const MAX_PAYLOAD: usize = 4096;

#[derive(Default)]
struct Example {
    links: HashMap<Peer, Link>,
}

struct Link {
    socket: Arc<Descriptor>,
    unsent: Vec<u8>,
    received: Vec<u8>,
}

impl Link {
    /// Writes what there is room for. Halyard itself notices when a peer has gone.
    fn flush(&mut self) -> bool {
        let written =
            send(self.socket.as_raw_fd(), &self.unsent, MsgFlags::MSG_NOSIGNAL).unwrap_or(0);
        self.unsent.drain(..written);
        written > 0
    }

    fn deliver(&mut self, peer: Peer, sink: &mut impl Sink) -> bool {
        let mut bytes = [0; 4 * MAX_PAYLOAD];
        let count = recv(self.socket.as_raw_fd(), &mut bytes, MsgFlags::empty()).unwrap_or(0);
        self.received.extend(&bytes[..count]);
        let mut rest = &self.received[..];
        while let Some((head, after)) = rest.split_first_chunk::<HEAD>() {
            let word = |index: usize| u64::from_le_bytes(head.as_chunks().0[index]);
            if word(3) > MAX_PAYLOAD as u64 {
                sink.failed(peer, Error::new(ErrorKind::Protocol, "it sent an overlong frame"));
                return false;
            }
            let Some((payload, after)) = after.split_at_checked(word(3) as usize) else { break };
            sink.frame(
                peer,
                Header { words: [word(0), word(1)], kind: word(2) as u8 },
                payload.into(),
            );
            rest = after;
        }
        self.received.drain(..self.received.len() - rest.len());
        count > 0
    }
}

impl Backend for Example {
    const NETWORK: bool = false;

    fn open(settings: &Settings) -> Result<Self> {
        info!("the example backend sees a connect timeout of {:?}", settings.connect_timeout);
        Ok(Self::default())
    }
}

impl Endpoint for Example {
    fn card(&self) -> Card {
        Card::default()
    }

    fn attach(&mut self, peer: Peer, contact: Contact) -> Result<Reach> {
        let socket =
            contact.socket.ok_or_else(|| Error::new(ErrorKind::Unreachable, "no socket"))?;
        self.links.insert(peer, Link { socket, unsent: Vec::new(), received: Vec::new() });
        Ok(Reach::new(MAX_PAYLOAD, 4 * MAX_PAYLOAD))
    }

    fn detach(&mut self, peer: Peer, sink: &mut impl Sink) {
        if let Some(mut link) = self.links.remove(&peer) {
            while link.deliver(peer, sink) {}
        }
    }

    fn send_with(
        &mut self,
        peer: Peer,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool {
        let link = self.links.get_mut(&peer).filter(|link| link.unsent.is_empty());
        let Some(link) = link else { return false };
        let mut room = [MaybeUninit::uninit(); MAX_PAYLOAD];
        let length = fill(&mut room[..capacity]);
        let head = [header.words[0], header.words[1], header.kind.into(), length as u64];
        link.unsent.extend(head.map(u64::to_le_bytes).as_flattened());
        // SAFETY: `fill` has written that many bytes.
        link.unsent.extend(unsafe { room[..length].assume_init_ref() });
        link.flush();
        true
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let links = self.links.iter_mut();
        links.fold(false, |any, (&peer, link)| any | link.flush() | link.deliver(peer, sink))
    }

    fn flushed(&mut self, peer: Peer) -> bool {
        self.links.get(&peer).is_none_or(|link| link.unsent.is_empty())
    }

    fn arm(&mut self) -> Rest {
        // With no descriptor to sleep on, the engine takes short naps.
        Rest::Timed
    }
}
