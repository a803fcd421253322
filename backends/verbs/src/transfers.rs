//! Registers memory for peers, and cuts transfers into a stripe for each port that has a key.

use halyard_hal::{Error, ErrorKind, Peer, Registration, Result, Rights, Span, Transfer, cpu};
use halyard_rdma::{Memory, on_gpu};

use crate::Verbs;
use crate::lane::Job;
use crate::pairing::nearest;
use crate::queue::DEPTH;
use crate::wire::{pack_keys, unpack_keys};

/// The shortest transfer that is worth a second port.
const STRIPED_FROM: usize = 256 << 10;

impl Verbs {
    /// # Safety
    /// As for [`Endpoint::register`](halyard_hal::Endpoint::register).
    pub(crate) unsafe fn expose(&mut self, span: Span, rights: Rights) -> Result<Registration> {
        let (gpu, ports) = (on_gpu(span)?, &self.stations.ports);
        // Order holds only within one lane, and atomics only within one device.
        let port =
            gpu.filter(|_| !self.one_sided).map_or(0, |it| nearest(ports, self.places.of(&it)));
        let striped = !self.one_sided
            && gpu.is_none()
            && span.len() >= STRIPED_FROM
            && self.stations.settings.rdma_rails > 1
            && ports.get(1).is_some_and(|second| second.speed == ports[0].speed);
        let cached = !self.one_sided && rights == Rights::READ;
        let mut pin = |port| -> Result<Memory> {
            let nic = &self.stations.open(port)?.nic;
            // SAFETY: the caller's promise.
            unsafe { if cached { nic.borrow(span, false) } else { nic.register(span, rights) } }
        };
        let first = pin(port)?;
        let explain = |error| halyard_config::warn_once!("long messages lack a rail: {error}");
        let second = striped.then(|| pin(1).map_err(explain).ok()).flatten();
        let key = pack_keys((port, first.remote_key()), second.as_ref().map(Memory::remote_key));
        self.serial += 1;
        self.registrations.insert(self.serial, (first, second));
        Ok(Registration { key, handle: self.serial })
    }

    /// Starts `transfer` unless there is no room. After an error, no part of it has started.
    ///
    /// # Safety
    /// As for [`Endpoint::start`](halyard_hal::Endpoint::start).
    #[inline]
    pub(crate) unsafe fn try_start(&mut self, peer: Peer, transfer: &Transfer) -> Result<bool> {
        let Some(link) = self.links.get(peer) else { return Ok(false) };
        let (stations, length) = (&mut self.stations, transfer.local.len());
        let gpu = if length == 0 { None } else { on_gpu(transfer.local)? };
        let place = gpu.filter(|_| !self.one_sided).map(|gpu| self.places.of(&gpu));
        let most = if length < STRIPED_FROM { 1 } else { stations.settings.rdma_rails };

        let (mut stripes, mut count, mut taken, mut ready) = ([(0, 0); 2], 0, None, true);
        for (theirs, key) in unpack_keys(transfer.key).into_iter().flatten() {
            let pair = link.pairing.for_transfer(&stations.ports, theirs, place, taken);
            let Some(pair) = pair.filter(|_| count < most) else { continue };
            match link.lane(stations, pair) {
                Ok(index) => {
                    let station = stations.at(pair.ours);
                    // Only its own completions resume a stripe, so the first must leave it one.
                    let spared = count == 0 || station.budget.free() > DEPTH.into();
                    ready &= spared && link.lanes[index].has_room(station);
                    (stripes[count], count, taken) = ((index, key), count + 1, Some(pair.ours));
                }
                Err(error) => link.bar(pair, &error),
            }
        }
        if count == 0 {
            let apart = "the peer's memory is on an RDMA port whose network we have no port in";
            let why = link.trouble.as_ref().map_or(apart.into(), Error::to_string);
            return Err(Error::new(ErrorKind::Unreachable, why));
        } else if !ready {
            return Ok(false);
        }

        self.serial += 1;
        let share =
            if count == 1 { length } else { length.div_ceil(2).next_multiple_of(cpu::LINE) };
        let mut jobs: [Option<Job>; 2] = [None, None];
        for (number, &(index, key)) in stripes[..count].iter().enumerate() {
            let (lane, offset) = (&link.lanes[index], number * share);
            let (local, key) = (transfer.local.part(offset, share), key.into());
            let address = transfer.address.wrapping_add(offset as u64);
            let (station, stripe) =
                (stations.at(lane.pair.ours), Transfer { local, address, key, ..*transfer });
            // SAFETY: the caller's promise. Stripes are too long for buffers, so none is lost here.
            let Some(job) = (unsafe { lane.prepare(station, stripe, gpu.is_some()) })? else {
                return Ok(false);
            };
            jobs[number].insert(job).stripe_of = (count > 1).then_some(self.serial);
        }
        let mut posted = Ok(());
        for (job, (index, _)) in jobs.into_iter().flatten().zip(stripes) {
            let lane = &mut link.lanes[index];
            posted = posted.and(lane.start(stations.at(lane.pair.ours), job));
        }
        self.settle(peer, posted);
        Ok(true)
    }
}
