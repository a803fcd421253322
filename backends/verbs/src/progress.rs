//! Takes completions and notes, and hands the host what has arrived, ended or failed.

use halyard_config::warn_once;
use halyard_hal::{Error, Header, Payload, Peer, Result, Sink};
use halyard_rdma::sys::ibv_wc_status::IBV_WC_SUCCESS;
use halyard_rdma::sys::{ibv_wc, ibv_wc_flags};
use nix::sys::epoll::EpollEvent;

use crate::Verbs;
use crate::completions::{BATCH, Batch};
use crate::link::FRAMES;
use crate::queue::Stamp;
use crate::station::CHANNEL;
use crate::wire::{HEADER_BYTES, Note, nonsense, read_immediate};

impl Verbs {
    /// Delivers one batch of the frames of `port`, and says whether there were any.
    #[inline]
    pub(crate) fn receive(&mut self, port: usize, sink: &mut impl Sink) -> bool {
        let Some(inbox) = self.stations.get(port).and_then(|it| it.inbox.as_ref()) else {
            return false;
        };
        let mut batch = Batch::uninit();
        let completions = inbox.completions.poll(&mut batch);
        let completions = completions.map_err(|error| self.fail_all(&error)).unwrap_or_default();
        completions.iter().for_each(|completion| self.deliver(port, completion, sink));
        !completions.is_empty()
    }

    /// Gives the device its buffers back.
    #[inline]
    pub(crate) fn refill(&mut self, port: usize) {
        if let Some(inbox) = self.stations.get(port).and_then(|it| it.inbox.as_mut()) {
            inbox.refill().unwrap_or_else(|error| self.fail_all(&error));
        }
    }

    /// Delivers every frame that has arrived. It ends, since no buffer goes back meanwhile.
    pub(crate) fn receive_all(&mut self, sink: &mut impl Sink) {
        for port in 0..self.stations.ports.len() {
            while self.receive(port, sink) {}
            self.refill(port);
        }
    }

    /// Gives the device the buffers that went with the destroyed queue pair of `peer`, such as that
    /// of a frame whose sender died after its first packet.
    #[cold]
    pub(crate) fn reclaim(&mut self, port: usize, peer: Peer, sink: &mut impl Sink) {
        // A buffer whose completion came late would otherwise be posted twice.
        self.receive_all(sink);
        let station = self.stations.at(port);
        station.counters.buffers_reclaimed +=
            station.inbox.as_mut().map_or(0, |it| it.reclaim(peer));
        self.refill(port);
    }

    #[inline]
    fn deliver(&mut self, port: usize, completion: &ibv_wc, sink: &mut impl Sink) {
        let inbox = self.stations.at(port).inbox.as_mut().expect("the completion came from it");
        let buffer = inbox.take(completion);
        // A failed receive fails the sender's request too, and that end knows whose it was.
        if completion.status != IBV_WC_SUCCESS
            || completion.wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 == 0
        {
            return;
        }
        // SAFETY: the flag says that the union holds an immediate word.
        let (peer, kind) =
            read_immediate(unsafe { completion.imm_data_invalidated_rkey_union.imm_data });
        let Some(link) = self.links.get(peer) else { return };
        let queue =
            link.outbox.as_ref().map(|outbox| (outbox.queue.port, outbox.queue.end.number.get()));
        if queue != Some((port, completion.qp_num)) {
            return;
        }
        let Some(length) = (completion.byte_len as usize).checked_sub(HEADER_BYTES) else {
            return self.settle(peer, Err(nonsense("frame")));
        };
        // SAFETY: the buffer is aligned, and the device has written that much of it.
        let (words, payload) = unsafe {
            let start = buffer.start();
            (start.cast::<[u64; 2]>().read(), Payload::new(start.add(HEADER_BYTES), length))
        };
        let header = Header { words: words.map(u64::from_le), kind };
        if kind < Header::KINDS {
            // The batch has been fetched, so a pause would save nothing.
            _ = sink.frame(peer, header, payload);
        } else {
            let heard = link.hear(&mut self.stations, Note::of(header), &mut self.ended);
            self.note_later(peer);
            self.settle(peer, heard);
        }
    }

    /// Takes one batch of the completions of what we posted on `port`, and says if there were any.
    #[inline]
    pub(crate) fn reap(&mut self, port: usize) -> bool {
        let Some(station) = self.stations.get(port) else { return false };
        let mut batch = Batch::uninit();
        let completions = station.sent.poll(&mut batch);
        let count = completions.as_ref().map_or(0, |it| it.len());
        station.counters.completions += count as u64;
        if count < BATCH {
            station.budget.drained();
        }
        let completions = completions.map_err(|error| self.fail_all(&error)).unwrap_or_default();
        for completion in completions {
            let stamp = Stamp::of(completion);
            let retired = self.retire(port, stamp, completion);
            self.settle(stamp.peer, retired);
        }
        !completions.is_empty()
    }

    /// An error is one that the whole link cannot outlive.
    #[inline]
    fn retire(&mut self, port: usize, stamp: Stamp, completion: &ibv_wc) -> Result<()> {
        let (Some(link), stations) = (self.links.get(stamp.peer), &mut self.stations) else {
            return Ok(());
        };
        let failure = (completion.status != IBV_WC_SUCCESS)
            .then(|| stations.calls.explain(&stations.ports[port], completion));
        if let (FRAMES, Some(outbox)) = (stamp.serial, &mut link.outbox) {
            failure.map_or(Ok(()), Err)?;
            outbox.retire(stations.at(port), stamp.sequence);
            return Ok(());
        }
        let Some(index) = link.lanes.iter().position(|it| it.queue.stamp.serial == stamp.serial)
        else {
            return Ok(());
        };
        if let Some(error) = failure {
            link.end_lane(stations, index, error, &mut self.ended);
            return Ok(());
        }
        if let Some(job) = link.lanes[index].retire(stations.at(port), stamp.sequence) {
            link.finish(job, &mut self.ended);
        }
        link.lanes[index].resume(stations.at(port))
    }

    /// Whether a note may be waiting on a socket. Asking the kernel is a system call.
    #[inline]
    pub(crate) fn expects_notes(&self) -> bool {
        // One-sided links keep their sockets. A target starts nothing, and so always looks.
        self.listening > 0 && !(self.one_sided && self.is_flowing)
    }

    /// Acts on the notes that have come by socket, and says whether there were any.
    #[cold]
    pub(crate) fn read_sockets(&mut self) -> bool {
        let mut events = [EpollEvent::empty(); 64];
        let count = self.stations.events.wait(&mut events, 0u8).unwrap_or(0);
        let sockets = events[..count].iter().map(EpollEvent::data).filter(|&it| it != CHANNEL);
        sockets.fold(false, |_, number| {
            let peer = Peer::from_number(number as u32);
            if let Some(link) = self.links.get(peer) {
                let read = link.read_socket(&mut self.stations, &mut self.ended);
                self.listening -= usize::from(!link.is_listening());
                self.note_later(peer);
                self.settle(peer, read);
            }
            true
        })
    }

    /// Has polls send the notes that the peer's link still holds.
    pub(crate) fn note_later(&mut self, peer: Peer) {
        if self.links.get(peer).is_some_and(|it| !it.notes.is_empty())
            && !self.noting.contains(&peer)
        {
            self.noting.push(peer);
        }
    }

    #[cold]
    pub(crate) fn send_notes(&mut self) {
        for peer in std::mem::take(&mut self.noting) {
            let sent = self.links.get(peer).map_or(Ok(()), |it| it.send_notes(&mut self.stations));
            self.note_later(peer);
            self.settle(peer, sent);
        }
    }

    /// Has the next poll report the failure of `peer`, if `result` is one.
    #[inline]
    pub(crate) fn settle(&mut self, peer: Peer, result: Result<()>) {
        if let Err(error) = result {
            self.fail(peer, error);
        }
    }

    #[cold]
    fn fail(&mut self, peer: Peer, error: Error) {
        let Some(link) = self.links.get(peer).filter(|link| !link.has_failed) else { return };
        self.listening -= usize::from(link.is_listening());
        link.stop_listening(&self.stations);
        link.outbox.iter_mut().for_each(|outbox| outbox.is_open = false);
        link.has_failed = true;
        self.failures.push((peer, error));
    }

    #[cold]
    fn fail_all(&mut self, error: &Error) {
        warn_once!("verbs gives up on all its peers: {error}");
        (0..self.links.0.len() as u32)
            .for_each(|it| self.fail(Peer::from_number(it), error.clone()));
    }

    /// Passes on what has ended or failed, and says whether anything had.
    #[inline]
    pub(crate) fn report(&mut self, sink: &mut impl Sink) -> bool {
        let any = !self.ended.is_empty() || !self.failures.is_empty();
        while let Some((peer, ticket, result)) = self.ended.pop_front() {
            sink.finished(peer, ticket, result);
        }
        if !self.failures.is_empty() {
            // What a peer sent before it failed is delivered first.
            self.receive_all(sink);
            self.failures.drain(..).for_each(|(peer, error)| sink.failed(peer, error));
        }
        any
    }
}
