//! Each rank learns what all the others have to say. Start it under any launcher, or alone.

use halyard_bootstrap::Job;

fn main() -> halyard_hal::Result<()> {
    let job = Job::join()?;
    let greeting = |rank: usize| vec![rank as u8; rank % 3 * 700];
    let all = job.all_gather(&greeting(job.rank()))?;
    if !all.into_iter().eq((0..job.size()).map(greeting)) {
        job.abort(1, "the greetings came back changed");
    }
    job.barrier()?;
    println!("rank {} of {} heard from everyone", job.rank(), job.size());
    Ok(())
}
