//! Fetches a descriptor from a local peer's service thread, on a thread of its own, so that a peer
//! which is slow to answer holds up no other.

use std::sync::mpsc::{self, Receiver, TryRecvError};

use halyard_hal::{Descriptor, Error, ErrorKind, Peer, Result};

use crate::one_sided::Domain;

pub struct Errand(Receiver<Result<Descriptor>>);

impl Errand {
    /// Asks `peer` for what it offered as `token`.
    pub fn start(domain: &Domain, peer: Peer, token: u64) -> Result<Self> {
        let (domain, (answer, answered)) = (domain.clone(), mpsc::channel());
        halyard_cuda::spawn(move || _ = answer.send(domain.fetch_descriptor(peer, token)))?;
        Ok(Self(answered))
    }

    /// `None` while it is under way.
    pub fn outcome(&self) -> Result<Option<Descriptor>> {
        match self.0.try_recv() {
            Ok(answer) => answer.map(Some),
            Err(TryRecvError::Empty) => Ok(None),
            Err(cause) => {
                Err(Error::new(ErrorKind::System, format_args!("no descriptor came: {cause}")))
            }
        }
    }
}
