//! The first frame of a message from a GPU.

use std::mem::MaybeUninit;

use halyard_config::warn_once;
use halyard_cuda::Share;
use halyard_hal::{Payload, Peer, Result, Rights, SendMode, Span};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::super::flow::Throttle;
use super::super::link::Route;
use super::super::pool::Pool;
use super::super::send::{Send, Stage};
use super::super::transmit::{Stop, Way};
use super::super::wire::{Frame, Offer};
use super::{Gpu, feed, is_local};
use crate::slab::Handle;

/// An eager message is copied from its GPU while the caller waits. A longer one gains by overlap.
const LONGEST_EAGER: usize = 32 << 10;

/// What an offer to a local peer says. Its shares follow.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Head {
    length: u64,
    send: u64,
    /// Where the payload is in the sender's process.
    pub address: u64,
    /// The token of the sender's bounce buffers, or 0.
    pub pool: u64,
}

pub struct Note {
    pub head: Head,
    /// The allocations that hold the payload, or none if it cannot go by IPC.
    pub shares: Vec<Share>,
}

impl Way<'_> {
    /// Sends the first frame of the send at the head of the queue, whose buffer is `span`.
    pub(in super::super) fn advance_from_gpu(
        &mut self,
        (gpu, copies): (&mut Gpu, &mut Pool),
        (send, span): (&mut Send, Span),
        handle: Handle,
        throttle: Throttle,
    ) -> std::result::Result<(), Stop> {
        let (tag, length, local) = (send.envelope.tag, span.len(), is_local(self.route.lane));
        let short = length <= self.eager_limit(throttle).min(LONGEST_EAGER)
            && !(local && gpu.settings.cuda_ipc && length > gpu.settings.cuda_ipc_threshold);
        if short && send.stage == Stage::Queued(SendMode::Standard) {
            let mut copy = copies.take(length);
            // SAFETY: the poster keeps the span readable, and the read fills that much of the copy.
            // If it fails, so will the stream, and that tells the receiver too.
            if unsafe { gpu.mover.read(span, copy.as_mut_ptr()).map(|()| copy.set_len(length)) }
                .is_ok()
            {
                (send.buffer, send.copy) = (Span::of(&copy).into(), copy);
                return self.advance_queued(send, handle, throttle);
            }
        }
        if local {
            let (head, shares) = gpu.describe(self.route, self.peer, handle, span);
            let parts = [head.as_bytes(), shares.as_bytes()];
            let fill = |room: &mut [MaybeUninit<u8>]| {
                parts.iter().fold(0, |at, &part| at + Payload::from(part).write_to(&mut room[at..]))
            };
            let (header, size) = (Frame::GpuOffer(tag).header(), parts[0].len() + parts[1].len());
            let sent = self.backends.send_with(self.route.lane, self.peer, header, size, fill);
            self.count(sent)?;
        } else {
            let (address, key) = self.expose_gpu(gpu, send, span);
            self.notify(Frame::Offer(tag, Offer { length, send: handle, address, key }))?;
            if address == 0 {
                gpu.prefetch(handle, span);
            }
        }
        send.stage = Stage::Offered;
        Ok(())
    }

    /// Where the receiver's NIC may read the payload and with which key, or zeros if it may not.
    fn expose_gpu(&mut self, gpu: &mut Gpu, send: &mut Send, span: Span) -> (u64, u64) {
        let lane = self.route.lane;
        if send.registration.is_none() && gpu.nic_reaches(Some(self.route), span) {
            // SAFETY: the poster keeps the span readable until it has seen the send complete.
            match unsafe { self.backends.register(lane, span, Rights::READ) } {
                Ok(registration) => send.registration = Some((lane, registration)),
                Err(why) => gpu.count_rdma(0, Err(&why)),
            }
        }
        send.registration.map_or((0, 0), |(_, it)| (span.address() as u64, it.key))
    }
}

impl Gpu {
    fn describe(
        &mut self,
        route: Route,
        peer: Peer,
        send: Handle,
        span: Span,
    ) -> (Head, Vec<Share>) {
        let pool = feed::pool_of(&mut self.pool, &self.settings).map_or(0, |pool| pool.token());
        let head =
            Head { length: span.len() as u64, send: send.0, address: span.address() as u64, pool };
        let wanted = self.settings.cuda_ipc
            && span.len() > self.settings.cuda_ipc_threshold
            && !self.kin.contains(&peer);
        let room = (route.reach.max_payload - size_of::<Head>()) / size_of::<Share>();
        let fitting = |shares: Vec<Share>| match shares.len() {
            count if count > room => Err(super::super::invalid(format_args!(
                "a buffer lies in {count} chunks, and an offer holds {room}; raise HALYARD_SHM_RING_BYTES"
            ))),
            _ => Ok(shares),
        };
        let shares: Result<_> =
            if wanted { Share::all_of(span).and_then(fitting) } else { Ok(Vec::new()) };
        (
            head,
            shares.unwrap_or_else(|why| {
                warn_once!(
                    "some GPU messages take bounce buffers, which is slower than CUDA IPC: {why}"
                );
                self.counters.ipc_refused += 1;
                Vec::new()
            }),
        )
    }

    /// Keeps what an offer from a GPU says, and gives what any offer would. `None` if it makes no sense.
    pub fn note_offer(&mut self, peer: Peer, payload: Payload<'_>) -> Option<Offer> {
        let mut bytes = Vec::new();
        payload.append_to(&mut bytes);
        let (head, rest) = Head::read_from_prefix(&bytes).ok()?;
        let shares =
            rest.chunks(size_of::<Share>()).map(|share| Share::read_from_bytes(share).ok());
        self.notes.insert((peer, head.send), Note { head, shares: shares.collect::<Option<_>>()? });
        Some(Offer { length: head.length as usize, send: Handle(head.send), address: 0, key: 0 })
    }

    /// Takes what came with an offer, if that was from a local peer's GPU.
    #[inline]
    pub fn take_note(&mut self, peer: Peer, send: Handle) -> Option<Note> {
        if self.notes.is_empty() { None } else { self.notes.remove(&(peer, send.0)) }
    }
}
