//! A mistake or a death ends the job, with a message that names it.

use halyard_tests::{Mpi, require};

use crate::job::{Job, Launcher, Reach, program};

#[test]
fn a_bad_argument_ends_the_job_naming_the_call_and_the_argument() {
    for (mistake, start, rest) in [
        ("private dest", "shmem_long_p: dest is 0x", "not symmetric"),
        ("private source", "shmem_getmem: source is 0x", "not symmetric"),
        ("private atomic", "shmem_long_atomic_add: dest is 0x", "not symmetric"),
        ("private signal", "shmem_long_put_signal: sig_addr is 0x", "not symmetric"),
        ("private wait", "shmem_long_wait_until: ivar is 0x", "not symmetric"),
        ("private lock", "shmem_set_lock: lock is 0x", "not symmetric"),
        ("private collective", "shmem_long_sum_reduce: dest is 0x", "not symmetric"),
        ("null source", "shmem_putmem: source", "is NULL"),
        ("too long", "shmem_long_put: dest is 0x", "symmetric memory ends"),
        ("too wide", "shmem_long_iget: source is 0x", "symmetric memory ends"),
        ("misaligned", "shmem_int_atomic_fetch_inc: dest is 0x", "multiple of 4"),
        ("high pe", "shmem_double_g: pe is 2", "PEs 0 to 1"),
        ("negative pe", "shmem_longdouble_p: pe is -1", "PEs 0 to 1"),
        ("root", "shmem_broadcastmem: PE_root is 9", "0 to 1"),
        ("active set", "shmem_barrier: PE_start 1", "do not fit PEs 0 to 1"),
        ("comparison", "shmem_long_test: cmp is 77", "SHMEM_CMP_"),
        ("signal operation", "shmem_putmem_signal: sig_op is 9", "SHMEM_SIGNAL_SET"),
        ("free", "shmem_free: ptr is 0x", "not a block"),
        ("alignment", "shmem_align: alignment is 24", "power of two"),
        ("team", "shmem_team_sync: team is 0x63", "not a team"),
        ("unheld lock", "shmem_clear_lock: this PE", "does not hold"),
        ("held lock", "shmem_set_lock: this PE", "already holds"),
        ("destroyed context", "shmem_ctx_long_p: ctx is 0x", "not a context"),
        ("too early", "shmem_barrier_all: called", "before shmem_init"),
        ("too late", "shmem_long_p: called", "after shmem_finalize"),
    ] {
        let output = Job::local(2).run(program("misuse"), &[mistake]).output;
        assert_eq!(output.failed_with(start).failed_with(rest).status.code(), Some(1));
    }
}

#[test]
fn heaps_of_different_sizes_are_refused() {
    let script =
        format!("SHMEM_SYMMETRIC_SIZE=1${{HALYARD_RANK}}M {}", program("misuse").display());
    Job::local(2).run("sh", &["-c", &script]).output.failed_with("SHMEM_SYMMETRIC_SIZE differs");
}

#[test]
fn a_wait_on_a_dead_pe_ends_the_job_even_if_the_launcher_does_not_notice() {
    for reach in [Reach::Mapped, Reach::Unmapped, Reach::Tcp] {
        for case in ["in_barrier", "in_wait", "in_test", "before_quiet", "with_lock"] {
            // The shell outlives its PE, which hides the death from the launcher.
            let script = format!("{} death_{case}; sleep 600", program("life").display());
            let job = Job::new(Launcher::Halyard, 2, reach);
            job.run("sh", &["-c", &script]).output.failed_with(": PE 1");
        }
    }
}

#[test]
fn a_wait_on_a_pe_that_has_finished_ends_the_job() {
    let ended = |case| Job::local(3).run(program("life"), &[case]).output;
    ended("exit_before_barrier").failed_with("shmem_barrier_all: PE 2 has called shmem_finalize");
    ended("exit_before_wait").failed_with("shmem_long_wait_until: no other PE is still working");
}

#[test]
fn global_exit_flushes_output_and_sets_the_jobs_status_under_each_launcher() {
    require!(Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich);
    let launchers = [Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich].map(Launcher::Mpi);
    for launcher in launchers.into_iter().chain([Launcher::Halyard]) {
        let output =
            Job::new(launcher, 3, Reach::Mapped).run(program("life"), &["global_exit"]).output;
        assert_eq!(output.status.code(), Some(42), "{output}");
        // Open MPI's launchers promise nothing of what a rank wrote just before it aborted.
        let may_drop = matches!(launcher, Launcher::Mpi(mpi) if mpi.is_open_mpi());
        assert!(may_drop || output.stdout == "buffered", "{output}");
    }
}
