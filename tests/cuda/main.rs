//! The `cuda` suite: GPU buffers, on stand-ins for libcuda and libgdrapi.
//!
//! The programs are those that `make gpu-kit` takes to a real GPU. `main.c` says what their words mean.

mod command;
mod faces;
#[path = "../mlx5/fork.rs"]
mod fork;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use halyard_cuda::{Context, Gpu, HostMemory, Pool};
use halyard_tests::{DEADLINE, Output, Run, again, compile, halyard, linking, role, standin};

/// The flags that link a program to the stand-in.
fn cuda_flags() -> [String; 3] {
    [standin::cuda_headers(), format!("-L{}", standin::cuda().display()), "-lcuda".into()]
}

/// Runs the two-rank program, with `libraries` found before the usual stand-in.
fn run_with(libraries: &Path, settings: &str, words: &str) -> Output {
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
        let flags = [&linking("halyard")[..], &cuda_flags()].concat();
        compile(Command::new("cc"), "tests/cuda/main.c", &flags)
    });
    let search = std::env::join_paths([libraries, standin::cuda()]).unwrap();
    let mut command = halyard();
    command.envs(settings.split_whitespace().map(|setting| setting.split_once('=').unwrap()));
    command.env("LD_LIBRARY_PATH", search).args(["run", "-n", "2"]).arg(&*PROGRAM);
    command.args(words.split(' ')).run()
}

#[track_caller]
fn run(settings: &str, words: &str) -> Output {
    run_with(standin::cuda(), settings, words).succeeded()
}

#[track_caller]
fn run_silently(settings: &str, words: &str) {
    let output = run(settings, words);
    assert_eq!(output.complaints(), "", "{output}");
}

/// Panics unless exactly one line of the log holds `text`.
#[track_caller]
fn assert_explains_once(output: &Output, text: &str) {
    assert_eq!(output.stderr.matches(text).count(), 1, "wanted {text:?} once of {output}");
}

const TCP: &str = "HALYARD_BACKENDS=self,tcp";
const SMALL_POOL: &str = "HALYARD_CUDA_POOL_BYTES=128K HALYARD_CUDA_PIECE_BYTES=64K";
const QUICK_SWEEPS: &str = "HALYARD_CUDA_IPC_IDLE_TIME=20ms";

#[test]
fn every_pair_of_kinds_arrives_over_shm() {
    let output =
        run("", "pairs +ipc_bytes +shared_bytes +ipc_refused -pool_exhausted -unpinned_bytes");
    assert_explains_once(&output, "slower than CUDA IPC");
}

#[test]
fn every_pair_of_kinds_arrives_over_tcp_without_mps() {
    run_silently(&format!("{TCP} STANDIN_MPS=0"), "pairs +bounce_bytes -ipc_bytes -shared_bytes");
}

#[test]
fn every_pair_of_kinds_arrives_with_gdrcopy() {
    let settings = "HALYARD_CUDA_IPC=no HALYARD_CUDA_GDRCOPY_CACHE_BYTES=256K";
    run_with(standin::gdrcopy(), settings, "pairs +gdrcopy_bytes -gdrcopy_refused -ipc_bytes")
        .succeeded();
}

#[test]
fn size_and_topology_choose_the_path() {
    run_silently("", "brief -ipc_bytes -shared_bytes medium +ipc_bytes -shared_bytes");
    run_silently("STANDIN_GPUS=1", "medium +ipc_bytes -shared_bytes");
    run_silently("STANDIN_GPUS=1 STANDIN_MPS=0", "medium -ipc_bytes +shared_bytes huge +ipc_bytes");
    run_silently("HALYARD_CUDA_IPC_THRESHOLD=100", "brief +ipc_bytes");
    run_silently("HALYARD_CUDA_IPC=no", "huge -ipc_bytes +shared_bytes -ipc_refused");
}

#[test]
fn ranks_that_each_see_only_gpu_zero_know_that_theirs_differ() {
    run_silently("OWN_GPU_ONLY=1 STANDIN_MPS=0", "medium +ipc_bytes -shared_bytes");
}

#[test]
fn buffer_across_several_chunks_goes_by_ipc() {
    run_silently("", "chunks +ipc_bytes -bounce_bytes");
}

#[test]
fn every_call_takes_gpu_buffers() {
    run_silently("", "calls overrun");
    run(TCP, "calls to_self");
}

#[test]
fn many_messages_keep_their_order_on_a_small_pool() {
    for settings in ["", "HALYARD_CUDA_IPC=no", TCP, "HALYARD_UNEXPECTED_BYTES=0"] {
        run(&format!("{SMALL_POOL} {settings}"), "crowd");
    }
}

#[test]
fn peer_that_holds_the_whole_pool_stops_no_other() {
    let output = run(SMALL_POOL, "stalled_peer +pool_exhausted");
    assert_explains_once(&output, "raise HALYARD_CUDA_POOL_BYTES");
}

#[test]
fn any_thread_and_context_may_transfer() {
    run(QUICK_SWEEPS, "contexts");
}

#[test]
fn reused_address_gets_new_bytes_and_imports_stay_under_the_cap() {
    let capped = "HALYARD_CUDA_IPC_CACHE_BYTES=12000000";
    run_with(standin::gdrcopy(), capped, "reuse +ipc_closes +gdrcopy_bytes").succeeded();
}

#[test]
fn idle_imports_are_closed() {
    run_silently(QUICK_SWEEPS, "sweep");
}

#[test]
fn bounce_buffers_pass_a_kernel_that_fills_the_gpu() {
    run(QUICK_SWEEPS, "huge +ipc_opens full_gpu");
    run(TCP, "full_gpu");
}

#[test]
fn streams_order_messages_among_their_work() {
    run("", "streams +ipc_bytes");
    run(TCP, "streams");
}

#[test]
fn puts_and_gets_reach_every_kind_of_region() {
    run(QUICK_SWEEPS, "regions +ipc_bytes +bounce_bytes");
    run(TCP, "regions");
}

#[test]
fn atomics_on_a_gpu_lose_no_update() {
    run_silently("", "atomics +ipc_bytes");
    let output = run("STANDIN_PEER_ACCESS=0", "atomics -ipc_bytes");
    assert!(output.stderr.contains("its service thread copies for puts and gets"), "{output}");
}

#[test]
fn failed_path_falls_to_the_next_and_is_explained_once() {
    let by_bounce = "+ipc_refused +shared_bytes -ipc_bytes";
    for (settings, case, counters, why) in [
        ("STANDIN_PEER_ACCESS=0", "huge", by_bounce, "has no peer access to GPU-"),
        ("STANDIN_PEER_ACCESS=0 OWN_GPU_ONLY=1", "huge", by_bounce, "PEER_ACCESS_UNSUPPORTED"),
        ("STANDIN_FAIL=cuIpcGetMemHandle", "medium", by_bounce, "cuIpcGetMemHandle gave"),
        ("STANDIN_FAIL=cuIpcOpenMemHandle_v2", "medium", by_bounce, "cuIpcOpenMemHandle_v2 gave"),
        ("STANDIN_FAIL=cuMemExportToShareableHandle", "chunks", by_bounce, "could not export it"),
        (
            "STANDIN_FAIL=cuMemImportFromShareableHandle",
            "chunks",
            by_bounce,
            "cuMemImportFromShareableHandle gave",
        ),
    ] {
        assert_explains_once(&run(settings, &format!("{case} {counters}")), why);
    }
    for function in ["gdr_pin_buffer", "gdr_map", "gdr_copy_to_mapping"] {
        let failing = format!("STANDIN_FAIL={function} HALYARD_CUDA_GDRCOPY_READ_LIMIT=0");
        let output =
            run_with(standin::gdrcopy(), &failing, "brief +gdrcopy_refused -gdrcopy_bytes");
        assert_explains_once(&output.succeeded(), function);
    }
}

#[test]
fn pool_that_cannot_be_pinned_still_carries_messages() {
    let output = run("HALYARD_CUDA_IPC=no", "unpinned_pool +unpinned_bytes");
    assert!(output.stderr.contains("cannot pin bounce buffers"), "{output}");
}

#[test]
fn driver_without_stream_writes_still_carries_messages() {
    let failing = "STANDIN_FAIL=cuStreamWriteValue64_v2,cuStreamBatchMemOp_v2,cuMemcpy2DAsync_v2";
    run_silently(&format!("{failing} STANDIN_MPS=0 STANDIN_GPUS=1"), "calls medium huge");
}

#[test]
fn failed_copy_fails_only_its_own_message() {
    run("", "failed_copies");
    run(TCP, "failed_copies");
}

#[test]
fn lost_peer_ends_every_transfer() {
    run("", "lost_peer");
    run(TCP, "lost_peer");
}

#[test]
fn forked_child_that_drops_bounce_buffers_or_pinned_memory_keeps_its_own() {
    /// Pinned memory is unmapped later, by another thread.
    struct Settle;
    impl Drop for Settle {
        fn drop(&mut self) {
            assert!(halyard_cuda::settle(DEADLINE));
        }
    }
    if role().is_none() {
        return drop(again("alone").env("LD_LIBRARY_PATH", standin::cuda()).run().succeeded());
    }
    let context = Context::primary(Gpu::get(0).unwrap()).unwrap();
    let (pinned, pool) = (HostMemory::new(context, 1 << 20), Pool::new(1 << 20, 1 << 16));
    fork::assert_child_keeps_its_memory((pinned.unwrap(), pool.unwrap(), Settle));
}

#[test]
fn unusable_driver_gives_an_error_and_no_crash() {
    run_with(standin::cuda(), "STANDIN_VERSION=11080", "brief").failed_with("is for CUDA 11.8");
    run_with(&standin::cuda_without("cuCtxGetId"), "", "brief")
        .failed_with("libcuda has no cuCtxGetId");
}
