//! Connects a link's queue pairs, and connects a pair for transfers again after one was refused.
//!
//! A refusal stops the pairs at both ends, and the origin may send again only once the target's is
//! ready. So the origin counts the repairs that it wants, and the target those that it has granted.

use halyard_hal::Result;
use halyard_rdma::Route;

use super::ring::{GRANTED, Rings, WANTED};
use super::transfers::Transfers;
use crate::bank::Bank;

pub const PAIRS: usize = 3;
/// The pair that carries frames both ways.
pub const FRAMES: usize = 0;
/// The pair on which this end starts transfers.
pub const ORIGIN: usize = 1;
/// The pair that answers the peer's.
const TARGET: usize = 2;

pub struct Repairs {
    route: Route,
    /// For each of our pairs, the number of the peer's.
    partners: [u32; PAIRS],
    wanted: u64,
    is_waiting: bool,
    granted: u64,
}

impl Repairs {
    pub fn new(route: Route) -> Self {
        Self { route, partners: [0; PAIRS], wanted: 0, is_waiting: false, granted: 0 }
    }

    /// Takes the numbers of the peer's pairs.
    pub fn connect(&mut self, bank: &Bank, theirs: [u32; PAIRS]) -> Result<()> {
        self.partners = [FRAMES, TARGET, ORIGIN].map(|pair| theirs[pair] & 0xff_ffff);
        let mut pairs = bank.pairs.iter().zip(self.partners);
        pairs.try_for_each(|(pair, partner)| pair.connect(&bank.adapter, &self.route, partner))
    }

    /// Takes the next step of either end's repair, and says whether there was one.
    #[inline]
    pub fn tend(&mut self, bank: &Bank, rings: &mut Rings, ours: &mut Transfers) -> Result<bool> {
        let theirs = rings.heard(WANTED)?;
        if theirs != self.granted && rings.can_tell(bank) {
            bank.renew(TARGET, &self.route, self.partners[TARGET])?;
            self.granted = theirs;
            rings.tell(bank, GRANTED, theirs)?;
        } else if ours.has_failed() && !self.is_waiting && rings.can_tell(bank) {
            (self.wanted, self.is_waiting) = (self.wanted + 1, true);
            rings.tell(bank, WANTED, self.wanted)?;
        } else if self.is_waiting && rings.heard(GRANTED)? == self.wanted {
            bank.renew(ORIGIN, &self.route, self.partners[ORIGIN])?;
            (*ours, self.is_waiting) = (Transfers::new(ORIGIN), false);
        } else {
            return Ok(false);
        }
        Ok(true)
    }
}
