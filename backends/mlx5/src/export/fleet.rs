//! All of a rank's queues: made, checked, and connected to those of the other ranks.

use halyard_hal::{Error, ErrorKind, Result};
use halyard_rdma::{unsupported, with_room_to_pin};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use super::check::Check;
use super::plan::{Mode, Plan, Seat};
use super::rail::{Rail, RailAddress};
use crate::bank::Entry;
use crate::formats::direct::mlx5_wqe_av;
use crate::sender::Sender;

/// What must be the same on all ranks.
const TERMS: [&str; 4] =
    ["use of DC", "number of NICs", "number of queues in a context", "size of a chunk"];

pub struct Fleet {
    pub rails: Vec<Rail>,
    pub seats: Vec<Seat>,
    pub mode: Mode,
    /// For each NIC, how far the check took its queue.
    pub checked: Vec<Sender>,
}

/// The address vector of each rank's NICs, and how many segments of them requests hold.
pub struct Vectors(pub Vec<mlx5_wqe_av>, pub usize);

impl Fleet {
    /// A `thorough` check tries each kind of request, and not only a put.
    pub fn new(plan: &Plan, mode: Mode, thorough: bool) -> Result<Self> {
        let mut this = Self { rails: Vec::new(), seats: plan.seats(), mode, checked: Vec::new() };
        for nic in 0..plan.adapters.len() {
            let seats = this.seats.iter().filter(|seat| seat.nic == nic);
            let rail = with_room_to_pin(|| Rail::new(plan, mode, nic, seats.clone().count()))?;
            for seat in seats.filter(|seat| seat.rank.is_none_or(|rank| rank == plan.job.rank)) {
                rail.connect(seat.pair, &rail.address().port, rail.bank.pairs[seat.pair].number)?;
            }
            let mut check = Check::new(plan, &rail, this.seats[plan.loopback(nic)].pair)?;
            check.put()?;
            if thorough {
                check.the_rest()?;
            }
            this.checked.push(check.sender);
            this.rails.push(rail);
        }
        Ok(this)
    }

    /// The first mode that works, with why each before it did not.
    pub fn best(plan: &Plan) -> Result<(Self, Vec<(Mode, Error)>)> {
        let mut refusals = Vec::new();
        for mode in plan.modes() {
            match Self::new(plan, mode, false) {
                Ok(this) => return Ok((this, refusals)),
                Err(error) => refusals.push((mode, error)),
            }
        }
        let mut reasons = Vec::from_iter(refusals.iter().map(|refusal| refusal.1.to_string()));
        reasons.dedup();
        Err(Error::new(ErrorKind::Unreachable, reasons.join("; ")))
    }

    pub fn describe(&self, plan: &Plan) -> String {
        let ports = Vec::from_iter(plan.adapters.iter().map(|adapter| adapter.port.to_string()));
        let (transport, way) = (plan.transport(), self.rails[0].bank.work.way);
        format!("{transport} on {}, {} ({way})", ports.join(" and "), self.mode)
    }

    pub fn number(&self, seat: &Seat) -> u32 {
        self.rails[seat.nic].bank.pairs[seat.pair].number
    }

    pub fn entry(&self, seat: &Seat) -> Result<Entry> {
        self.rails[seat.nic].bank.entry(seat.pair)
    }

    fn terms(plan: &Plan) -> [U32; TERMS.len()] {
        let terms = [plan.is_dc.into(), plan.adapters.len(), plan.lanes, plan.settings.mlx5_chunk];
        terms.map(|term| U32::new(term as u32))
    }

    /// What the other ranks need in order to connect.
    pub fn card(&self, plan: &Plan) -> Vec<u8> {
        let rails = Vec::from_iter(self.rails.iter().map(Rail::address));
        let numbers = Vec::from_iter(self.seats.iter().map(|seat| U32::new(self.number(seat))));
        [Self::terms(plan).as_bytes(), rails.as_bytes(), numbers.as_bytes()].concat()
    }

    /// Takes each rank's card. That of a rank that has failed is empty.
    pub fn connect(&self, plan: &Plan, cards: &[Vec<u8>]) -> Result<Vectors> {
        let read = cards.iter().enumerate().map(|(rank, card)| self.read_card(plan, rank, card));
        let peers = read.collect::<Result<Vec<_>>>()?;
        for (index, seat) in self.seats.iter().enumerate() {
            if let Some(rank) = seat.rank.filter(|&rank| rank != plan.job.rank) {
                let (rails, numbers) = peers[rank];
                let number = numbers[index - rank + plan.job.rank].get() & 0xff_ffff;
                self.rails[seat.nic].connect(seat.pair, &rails[seat.nic].port, number)?;
            }
        }
        let paths = || peers.iter().flat_map(|(theirs, _)| self.rails.iter().zip(*theirs));
        let widest = |most: usize, (rail, peer): (&Rail, _)| {
            rail.vector_segments(peer).map(|it| it.max(most))
        };
        let segments = paths().try_fold(0, widest)?;
        let vectors = paths().map(|(rail, peer)| rail.vector(peer, segments));
        Ok(Vectors(vectors.collect::<Result<_>>()?, segments))
    }

    fn read_card<'a>(
        &self,
        plan: &Plan,
        rank: usize,
        card: &'a [u8],
    ) -> Result<(&'a [RailAddress], &'a [U32])> {
        let (terms, rest) = <[U32; TERMS.len()]>::read_from_prefix(card)
            .map_err(|_| unsupported(format_args!("rank {rank} cannot use it")))?;
        if let Some(((name, theirs), ours)) =
            TERMS.iter().zip(terms).zip(Self::terms(plan)).find(|it| it.0.1 != it.1)
        {
            let why = format_args!(
                "the {name} is {theirs} on rank {rank}, and {ours} here; set HALYARD_MLX5_* alike"
            );
            return Err(Error::new(ErrorKind::Setting, why));
        }
        let parts = <[RailAddress]>::ref_from_prefix_with_elems(rest, self.rails.len()).ok();
        let numbers = |(rails, rest)| {
            Some((rails, <[U32]>::ref_from_bytes_with_elems(rest, self.seats.len()).ok()?))
        };
        parts.and_then(numbers).ok_or_else(|| super::malformed(rank))
    }
}
