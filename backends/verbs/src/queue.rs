//! A reliable connection, and the count of what has been posted on it.

use std::hash::{BuildHasher, RandomState};
use std::{mem, ptr};

use halyard_hal::{Peer, Result};
use halyard_rdma::sys::{ibv_access_flags as Access, ibv_qp_attr_mask as Mask, *};
use halyard_rdma::{Owned, PortAddress, Route, check, with_room_to_pin};

use crate::station::{Station, Stations};
use crate::wire::End;

/// The requests that a queue holds.
pub const DEPTH: u16 = 64;
/// Inline bytes to ask for, until the device agrees. The first fills a ConnectX request of 256.
const INLINE_WISHES: [u32; 3] = [220, 64, 0];
/// The code for 0.64 ms: how long a sender waits when we have no receive buffer.
const NOT_READY_PAUSE: u8 = 12;
const RETRY_FOR_EVER: u8 = 7;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Sends and receives frames.
    Frames,
    /// Starts gets.
    Gets,
    /// Starts any transfer.
    OneSided,
    /// Answers a peer's transfers.
    Target,
}

/// What a completion says of its request: the peer, which of its queues, and the place in that.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub peer: Peer,
    /// Below [`Stamp::SERIALS`], so that a completion for an ended queue fits no other.
    pub serial: u32,
    pub sequence: u16,
}

impl Stamp {
    pub const SERIALS: u32 = 1 << 24;

    #[inline]
    pub fn of(completion: &ibv_wc) -> Self {
        let (word, serial) = (completion.wr_id, (completion.wr_id >> 16) as u32 % Self::SERIALS);
        Self { peer: Peer::from_number((word >> 40) as u32), serial, sequence: word as u16 }
    }

    #[inline]
    fn word(self) -> u64 {
        u64::from(self.peer.number()) << 40
            | u64::from(self.serial) << 16
            | u64::from(self.sequence)
    }
}

/// A request for `opcode` on `entries`, with nothing else set.
#[inline]
pub fn request(opcode: ibv_wr_opcode::Type, entries: &mut [ibv_sge]) -> ibv_send_wr {
    let (sg_list, num_sge) = (entries.as_mut_ptr(), entries.len() as i32);
    // SAFETY: zeroes are valid in every field.
    ibv_send_wr { opcode, sg_list, num_sge, ..unsafe { mem::zeroed() } }
}

pub struct Queue {
    pair: Owned<ibv_qp>,
    /// The index of its station.
    pub port: usize,
    pub end: End,
    /// The most bytes that may lie in a request itself.
    pub inline: usize,
    /// Of the last request posted.
    pub stamp: Stamp,
    /// The sequence numbers of the last request that asked for a completion, and that had one.
    signalled: u16,
    retired: u16,
    /// The completions that are due.
    signals: usize,
}

impl Queue {
    pub fn new(
        stations: &mut Stations,
        port: usize,
        role: Role,
        peer: Peer,
        serial: u32,
    ) -> Result<Self> {
        let calls = stations.calls;
        let station = stations.open(port)?;
        // SAFETY: zeroes are valid attributes.
        let mut wish: ibv_qp_init_attr = unsafe { mem::zeroed() };
        wish.qp_type = ibv_qp_type::IBV_QPT_RC;
        (wish.send_cq, wish.recv_cq) = (station.sent.as_ptr(), station.sent.as_ptr());
        wish.cap.max_send_wr = if role == Role::Target { 1 } else { DEPTH.into() };
        wish.cap.max_send_sge = if role == Role::Frames { 2 } else { 1 };
        match station.inbox.as_ref().filter(|_| role == Role::Frames) {
            Some(inbox) => {
                (wish.srq, wish.recv_cq) = (inbox.queue.as_ptr(), inbox.completions.as_ptr())
            }
            None => (wish.cap.max_recv_wr, wish.cap.max_recv_sge) = (1, 1),
        }
        let mut make = |inline| {
            wish.cap.max_inline_data = inline;
            // SAFETY: an endpoint drops its queues before their stations.
            with_room_to_pin(|| unsafe {
                let made = (calls.ibv_create_qp)(station.nic.protection_domain(), &mut wish);
                Owned::new(made, calls.ibv_destroy_qp, "make a queue pair").map(|it| (it, inline))
            })
        };
        let [most, fewer @ ..] = INLINE_WISHES;
        let first = make(if matches!(role, Role::Frames | Role::OneSided) { most } else { 0 });
        let (pair, inline) =
            fewer.into_iter().fold(first, |made, less| made.or_else(|_| make(less)))?;
        station.counters.queue_pairs += 1;
        // SAFETY: the pair is live.
        let number = unsafe { (*pair.as_ptr()).qp_num };
        // A number is used again, and a late packet for its last holder must not fit.
        let first_packet = (RandomState::new().hash_one(number) as u32 >> 8).into();
        let end = End { number: number.into(), first_packet };
        let (stamp, inline) = (Stamp { peer, serial, sequence: 0 }, inline as usize);
        let this = Self { pair, port, end, inline, stamp, signalled: 0, retired: 0, signals: 0 };
        this.initialise(stations, role).map(|()| this)
    }

    fn initialise(&self, stations: &mut Stations, role: Role) -> Result<()> {
        let has_atomics = stations.at(self.port).has_atomics();
        let mut access = Access::IBV_ACCESS_REMOTE_WRITE;
        if role == Role::Target {
            access |= Access::IBV_ACCESS_REMOTE_READ;
            access |= if has_atomics { Access::IBV_ACCESS_REMOTE_ATOMIC } else { Access(0) };
        }
        let port = &stations.ports[self.port];
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        self.change(stations, ibv_qp_state::IBV_QPS_INIT, mask, |state| {
            (state.pkey_index, state.port_num) = (port.partition_index, port.number);
            state.qp_access_flags = access.0;
        })
    }

    /// Joins it to the queue `end` on the port `peer`.
    pub fn connect(&self, stations: &Stations, peer: &PortAddress, end: End) -> Result<()> {
        let route = Route::new(&stations.ports[self.port], peer, &stations.settings);
        let receiving = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        self.change(stations, ibv_qp_state::IBV_QPS_RTR, receiving, |state| {
            (state.ah_attr, state.path_mtu) = (route.path, route.mtu.into());
            (state.dest_qp_num, state.rq_psn) = (end.number.get(), end.first_packet.get());
            (state.max_dest_rd_atomic, state.min_rnr_timer) = (route.reads, NOT_READY_PAUSE);
        })
        .map_err(|error| {
            halyard_hal::Error::new(error.kind(), format_args!("{error}; has it a path to {peer}?"))
        })?;
        let sending = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.change(stations, ibv_qp_state::IBV_QPS_RTS, sending, |state| {
            (state.sq_psn, state.max_rd_atomic) = (self.end.first_packet.get(), route.reads);
            (state.timeout, state.retry_cnt) = (route.timeout, route.retries);
            // A receiver may make no calls for hours. If it dies, its socket tells.
            state.rnr_retry = RETRY_FOR_EVER;
        })
    }

    /// Makes it take no more frames.
    pub fn stop(&self, stations: &Stations) {
        _ = self.change(stations, ibv_qp_state::IBV_QPS_ERR, Mask(0), |_| {});
    }

    /// Destroys it, after which the device touches no memory for it.
    pub fn close(self, stations: &mut Stations) {
        stations.at(self.port).budget.abandon(self.under_way().into());
    }

    fn change(
        &self,
        stations: &Stations,
        qp_state: ibv_qp_state::Type,
        mask: Mask,
        set: impl FnOnce(&mut ibv_qp_attr),
    ) -> Result<()> {
        // SAFETY: zeroes are valid attributes.
        let mut state = ibv_qp_attr { qp_state, ..unsafe { mem::zeroed() } };
        set(&mut state);
        let mask = (mask | Mask::IBV_QP_STATE).0 as i32;
        // SAFETY: the pair is live.
        let status =
            unsafe { (stations.calls.ibv_modify_qp)(self.pair.as_ptr(), &mut state, mask) };
        check(status, format_args!("set up a queue pair on {}", stations.ports[self.port]))
    }

    /// The requests that it is not known to have carried out.
    #[inline]
    pub fn under_way(&self) -> u16 {
        self.stamp.sequence.wrapping_sub(self.retired)
    }

    /// The requests since the last that asked for a completion.
    #[inline]
    pub fn unsignalled(&self) -> u16 {
        self.stamp.sequence.wrapping_sub(self.signalled)
    }

    /// How many requests may be posted now.
    #[inline]
    pub fn room(&self, station: &Station) -> usize {
        station.budget.room(self.signals > 0).min((DEPTH - self.under_way()).into())
    }

    /// Posts `requests` under one doorbell. With `signal`, the last one will have a completion.
    ///
    /// # Safety
    /// There is room, and their memory stays valid until they are retired or the queue is closed.
    #[inline]
    pub unsafe fn post(
        &mut self,
        station: &mut Station,
        requests: &mut [ibv_send_wr],
        signal: bool,
    ) -> Result<()> {
        let (first, count) = (requests.as_mut_ptr(), requests.len());
        // SAFETY: each index is within the slice; for the rest, the caller's promise.
        let status = unsafe {
            for index in 0..count {
                self.stamp.sequence = self.stamp.sequence.wrapping_add(1);
                let request = &mut *first.add(index);
                request.wr_id = self.stamp.word();
                if index + 1 < count {
                    request.next = first.add(index + 1);
                } else if signal {
                    request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
                }
            }
            ibv_post_send(self.pair.as_ptr(), first, &mut ptr::null_mut())
        };
        if signal {
            (self.signalled, self.signals) = (self.stamp.sequence, self.signals + 1);
        }
        station.budget.take(count);
        station.counters.work_requests += count as u64;
        station.counters.doorbells += 1;
        check(status, "post a work request")
    }

    /// The request with this number has completed, and so have all before it.
    #[inline]
    pub fn retire(&mut self, station: &mut Station, sequence: u16) {
        station.budget.give_back(sequence.wrapping_sub(self.retired).into());
        (self.retired, self.signals) = (sequence, self.signals - 1);
    }
}
