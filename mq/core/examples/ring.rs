//! Passes a counter round a ring of ranks: `halyard run -n 4 ring [LAPS]`.

use halyard::{Address, Deadline, Endpoint, Selector};
use halyard_bootstrap::Job;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let laps: u64 = std::env::args().nth(1).map_or(Ok(1000), |laps| laps.parse())?;
    let job = Job::join()?;
    let endpoint = Endpoint::builder().open()?;
    let addresses = job.all_gather(&endpoint.address().to_bytes())?;
    let neighbour = |step: usize| {
        endpoint.add_peer(&Address::from_bytes(&addresses[(job.rank() + step) % job.size()])?)
    };
    let (next, previous) = (neighbour(1)?, neighbour(job.size() - 1)?);

    let mut hops = 0u64.to_le_bytes();
    for lap in 0..laps {
        let receive = |hops: &mut [u8]| {
            endpoint.receive(Selector::tag(lap).from(previous), hops, Deadline::NEVER)
        };
        if job.rank() != 0 {
            receive(&mut hops)?;
        }
        endpoint.send(next, lap, &(u64::from_le_bytes(hops) + 1).to_le_bytes())?;
        if job.rank() == 0 {
            receive(&mut hops)?;
        }
    }
    if job.rank() == 0 {
        println!("{} hops among {} ranks", u64::from_le_bytes(hops), job.size());
    }
    Ok(endpoint.close()?)
}
