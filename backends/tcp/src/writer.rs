//! Puts frames on one connection without ever mixing the bytes of two.
//!
//! Small frames are joined by the kernel, not in a buffer of ours, so that they leave even if the
//! program makes no further call. A lone frame is sent at once. From the third frame between two
//! polls, the kernel holds a frame until the one before is acknowledged. Such frames are marked,
//! and a receiver that polls acknowledges them within microseconds, not after the kernel's 40 ms.
//! The sender's next poll ends the holding too.

use std::io;

use halyard_hal::{Payload, Span};
use zerocopy::IntoBytes;

use crate::socket::Socket;
use crate::wire::Head;

/// Frames that may follow each other with no poll between before they count as a burst.
const BURST: u32 = 2;
/// Longer frames gain nothing from being joined.
const LONGEST_JOINED: usize = 8 << 10;
/// How many bytes of frames may wait their turn behind a piece of a large message.
const OVERTAKING_BYTES: usize = 16 << 10;

/// Part of a large message, which is sent from where it lies.
pub struct Piece {
    pub head: Head,
    pub bytes: Span,
    /// The region that the bytes are in.
    pub key: u64,
}

#[derive(Default)]
pub struct Writer {
    /// With how much of it has been written, its head included. It goes before `backlog`.
    piece: Option<(Piece, usize)>,
    /// The end of a frame that the kernel had no room for, and frames that must not be refused.
    backlog: Vec<u8>,
    /// The poll that the latest frames came after, and how many they were.
    burst: (u32, u32),
    holding: bool,
}

impl Writer {
    /// Whether the kernel has been given everything.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.piece.is_none() && self.backlog.is_empty()
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        self.holding
    }

    /// Whether [`Writer::send`] should be given another frame.
    #[inline]
    pub fn has_room(&mut self, socket: &Socket) -> io::Result<bool> {
        if !self.is_idle() {
            self.flush(socket)?;
        }
        Ok(self.is_idle() || (self.piece.is_some() && self.backlog.len() < OVERTAKING_BYTES))
    }

    /// Marks `head`, the next to be sent after `polls` polls, if it is part of a burst.
    #[inline]
    pub fn mark(&mut self, head: &mut Head, polls: u32) {
        let before = if self.burst.0 == polls { self.burst.1 } else { 0 };
        self.burst = (polls, before.saturating_add(1));
        head.holding =
            u8::from(self.holding || (before >= BURST && head.length() <= LONGEST_JOINED));
    }

    /// Takes the bytes of a frame with this `head`, in two parts.
    #[inline]
    pub fn send(
        &mut self,
        socket: &Socket,
        head: &Head,
        parts: [Payload<'_>; 2],
    ) -> io::Result<()> {
        let spans = parts.map(|part| Span::new(part.address(), part.len()));
        let written = if self.is_idle() { socket.write(spans)? } else { 0 };
        if written < parts[0].len() + parts[1].len() {
            parts[0].skip(written).append_to(&mut self.backlog);
            parts[1].skip(written.saturating_sub(parts[0].len())).append_to(&mut self.backlog);
        }
        // Only now, since the frame that the kernel will wait on must itself be a marked one.
        if head.holding != 0 && !self.holding {
            self.holding = true;
            socket.hold(true);
        }
        Ok(())
    }

    /// Ends a burst.
    pub fn release(&mut self, socket: &Socket) {
        if std::mem::take(&mut self.holding) {
            socket.hold(false);
        }
    }

    /// Takes a piece, whose bytes stay readable until they are written or given back. It is idle.
    pub fn lend(&mut self, piece: Piece) {
        self.piece = Some((piece, 0));
    }

    /// Copies what it has yet to read from the region with this key.
    pub fn give_back(&mut self, key: u64) {
        let Some((piece, written)) = self.piece.take_if(|(piece, _)| piece.key == key) else {
            return;
        };
        let mut whole = piece.head.as_bytes().to_vec();
        // SAFETY: the bytes are readable until this call returns.
        unsafe { Payload::new(piece.bytes.address(), piece.bytes.len()) }.append_to(&mut whole);
        self.backlog.splice(..0, whole.drain(written..));
    }

    /// Writes what there is room for, and says how much that was.
    pub fn flush(&mut self, socket: &Socket) -> io::Result<usize> {
        let mut total = 0;
        if let Some((piece, written)) = &mut self.piece {
            let head = Span::of(piece.head.as_bytes()).part(*written, usize::MAX);
            let bytes = piece.bytes.part(written.saturating_sub(Head::BYTES), usize::MAX);
            total = socket.write([head, bytes])?;
            *written += total;
            if total < head.len() + bytes.len() {
                return Ok(total);
            }
            self.piece = None;
        }
        if !self.backlog.is_empty() {
            let written = socket.write([Span::of(&self.backlog), Span::of(&[])])?;
            self.backlog.drain(..written);
            if self.backlog.is_empty() {
                // A quiet peer costs no buffer.
                self.backlog = Vec::new();
            }
            total += written;
        }
        Ok(total)
    }
}
