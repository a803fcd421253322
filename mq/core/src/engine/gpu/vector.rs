//! A buffer of several parts, some of which are on a GPU. Each copy is waited for.

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use halyard_config::Settings;
use halyard_cuda::Mover;
use halyard_hal::{Error, MemoryKind, Packer, Payload, Result, Span};

struct Vector {
    /// What is left of the parts.
    parts: VecDeque<Span>,
    length: usize,
    mover: Mover,
    failure: Option<Error>,
}

/// `packer` itself if all its spans are the host's, and else one that can copy them.
pub fn settle(
    packer: Box<dyn Packer>,
    mover: &Mover,
    settings: &Settings,
) -> Result<Box<dyn Packer>> {
    let parts =
        packer.spans().iter().map(|&span| mover.inspect(span)).collect::<Result<VecDeque<_>>>()?;
    if parts.iter().all(|part| part.kind() == MemoryKind::Host) {
        return Ok(packer);
    }
    Ok(Box::new(Vector {
        parts,
        length: packer.length(),
        mover: Mover::new(settings),
        failure: None,
    }))
}

impl Vector {
    /// Has `copy` deal with each piece of the next `length` bytes, given its offset among them.
    fn advance(
        &mut self,
        length: usize,
        copy: impl Fn(&mut Mover, Span, usize) -> Result<()>,
    ) -> Result<usize> {
        let mut done = 0;
        while let Some(part) = self.parts.front_mut().filter(|_| done < length) {
            let piece = part.part(0, length - done);
            *part = part.part(piece.len(), usize::MAX);
            self.parts.pop_front_if(|part| part.is_empty());
            copy(&mut self.mover, piece, done)?;
            done += piece.len();
        }
        Ok(done)
    }
}

impl Packer for Vector {
    fn length(&self) -> usize {
        self.length
    }

    fn pack(&mut self, into: &mut [MaybeUninit<u8>]) -> usize {
        let room = Span::new(into.as_mut_ptr().cast(), into.len()).with_kind(MemoryKind::Host);
        // SAFETY: the poster keeps the parts readable, and each piece fits.
        let copy =
            |mover: &mut Mover, piece, at| unsafe { mover.copy(room.part(at, usize::MAX), piece) };
        let explain =
            |why: &Error| halyard_config::error!("cannot read a message from its GPU: {why}");
        self.advance(room.len(), copy).inspect_err(explain).unwrap_or(0)
    }

    fn unpack(&mut self, from: Payload<'_>) {
        let bytes = Span::new(from.address(), from.len()).with_kind(MemoryKind::Host);
        // SAFETY: the poster keeps the parts writable, and the payload holds each piece.
        let copy =
            |mover: &mut Mover, piece, at| unsafe { mover.copy(piece, bytes.part(at, usize::MAX)) };
        if self.failure.is_none() {
            self.failure = self.advance(bytes.len(), copy).err();
        }
    }

    fn failure(&mut self) -> Option<Error> {
        self.failure.take()
    }
}
