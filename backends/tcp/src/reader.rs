//! Cuts a stream of bytes into frames, wherever the reads happen to end.
//!
//! Whole frames are delivered from the buffer that they were read into. The rest of a frame that a
//! read has cut goes straight to the place where it belongs.

use std::mem::MaybeUninit;

use halyard_hal::{Error, ErrorKind, Payload, Result, Span};
use zerocopy::FromBytes;

use crate::wire::{Head, MAX_PAYLOAD};

/// Where frames go.
pub trait Consumer {
    /// Checks a head, and says where its payload belongs if that is known. `cut` if it is not all
    /// here yet. The span is writable and as long as the payload, until the frame is finished.
    fn begin(&mut self, head: &Head, cut: bool) -> Result<Option<Span>>;

    /// Takes the frame that was begun last.
    fn finish(&mut self, head: &Head, payload: Payload<'_>) -> Result<()>;
}

/// A frame whose payload is still coming.
struct Landing {
    head: Head,
    place: Span,
    filled: usize,
    /// The memory of `place`, if the consumer had none.
    _storage: Vec<MaybeUninit<u8>>,
}

#[derive(Default)]
pub struct Reader {
    /// The start of a head.
    partial: Vec<u8>,
    landing: Option<Landing>,
}

impl Reader {
    /// Where the next bytes of the stream belong. Those that follow go to [`Reader::consume`].
    #[inline]
    pub fn room(&self) -> Span {
        self.landing.as_ref().map_or(Span::of(&[]), |it| it.place.part(it.filled, usize::MAX))
    }

    /// Takes `landed` bytes that were written to [`Reader::room`], and the `bytes` after them.
    #[inline]
    pub fn consume(
        &mut self,
        landed: usize,
        mut bytes: &[u8],
        consumer: &mut impl Consumer,
    ) -> Result<()> {
        if let Some(landing) = &mut self.landing {
            landing.filled += landed;
            if landing.filled < landing.place.len() {
                return Ok(());
            }
            // SAFETY: the place is valid until the frame is finished.
            let payload = unsafe { Payload::new(landing.place.address(), landing.filled) };
            let finished = consumer.finish(&landing.head, payload);
            self.landing = None;
            finished?;
        }
        while let Some(head) = self.next_head(&mut bytes) {
            let (here, rest) = bytes.split_at(head.length().min(bytes.len()));
            let cut = here.len() < head.length();
            let place = consumer.begin(&head, cut)?;
            if place.is_none() && head.length() > MAX_PAYLOAD {
                return Err(nonsense(format_args!("a frame of {} bytes", head.length())));
            }
            if cut {
                self.landing = Some(Landing::new(head, place, here));
                break;
            }
            // SAFETY: the consumer vouches for the place.
            place.inspect(|&place| unsafe { Payload::from(here).copy_to_span(place) });
            consumer.finish(&head, here.into())?;
            bytes = rest;
        }
        Ok(())
    }

    #[inline]
    fn next_head(&mut self, bytes: &mut &[u8]) -> Option<Head> {
        let wanted = bytes.split_off(..bytes.len().min(Head::BYTES - self.partial.len()))?;
        Head::read_from_bytes(wanted).ok().or_else(|| {
            self.partial.extend_from_slice(wanted);
            Head::read_from_bytes(&self.partial).ok().inspect(|_| self.partial.clear())
        })
    }
}

impl Landing {
    fn new(head: Head, place: Option<Span>, start: &[u8]) -> Self {
        let mut storage = Vec::<MaybeUninit<u8>>::new();
        let place = place.unwrap_or_else(|| {
            storage.reserve_exact(head.length());
            Span::new(storage.as_mut_ptr().cast(), head.length())
        });
        // SAFETY: the place is the storage, or the consumer vouches for it.
        unsafe { Payload::from(start).copy_to_span(place) };
        Self { head, place, filled: start.len(), _storage: storage }
    }
}

/// The error for a peer that sent `what`.
pub fn nonsense(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("it sent {what}, which makes no sense"))
}
