//! A process's place among the ranks that a launcher started.

use std::ffi::{c_char, c_int};

use halyard_bootstrap::Job;
use halyard_ffi::arguments::{Out, array, read_text, required, room};
use halyard_ffi::handles::{Handle, Handles};
use halyard_ffi::status::{Result, Status, call, invalid};

static JOBS: Handles<Job> = Handles::new("job");

fn with_job(job: Handle, body: impl FnOnce(&Job) -> Result<()>) -> Status {
    // SAFETY: the header forbids leaving a job while another thread is in a call on it.
    call(|| body(unsafe { JOBS.get(job) }?))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_job_join(
    job: Out<'_, Handle>,
    rank: Out<'_, usize>,
    ranks: Out<'_, usize>,
) -> Status {
    call(|| {
        let job = required(job, "job")?;
        let (rank, ranks) = (required(rank, "rank")?, required(ranks, "ranks")?);
        let joined = Job::join()?;
        rank.write(joined.rank());
        ranks.write(joined.size());
        job.write(JOBS.insert(joined)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_job_all_gather(
    job: Handle,
    mine: *const u8,
    length: usize,
    all: *mut u8,
) -> Status {
    with_job(job, |job| {
        // SAFETY: the header's contract. `mine` may lie within `all`, so it is copied first.
        let (mine, all) = unsafe {
            (array(mine, length)?.to_vec(), room(all, length.saturating_mul(job.size()))?)
        };
        let shares = job.all_gather(&mine)?;
        if let Some(rank) = shares.iter().position(|share| share.len() != length) {
            let theirs = shares[rank].len();
            return Err(invalid(format_args!("rank {rank} gave {theirs} bytes, not {length}")));
        }
        for (place, byte) in all.iter_mut().zip(shares.concat()) {
            place.write(byte);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_job_barrier(job: Handle) -> Status {
    with_job(job, |job| Ok(job.barrier()?))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_job_leave(job: Handle) -> Status {
    call(|| JOBS.remove(job).map(drop))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_job_abort(job: Handle, code: c_int, message: *const c_char) -> Status {
    // SAFETY: the header's contract.
    with_job(job, |job| job.abort(code, unsafe { read_text(message, "message") }.unwrap_or("")))
}
