//! The table of settings.
//!
//! A row is its help, `field: Type = "default", Kind;`. The setting's name is `HALYARD_` and the
//! field in capitals. The default is written as a user would write it, and the kind (see
//! [`crate::kind`]) reads values and holds their range.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use crate::backends::{BackendList, Backends};
use crate::kind::{
    Choice, Count, Flag, K, M, Optional, Path, Ports, PowerOfTwo, Size, Time, Words,
};
use crate::log::Level;
use crate::mlx5::{Mapping, Side, Transport};
use crate::row::settings;

settings! {
    /// The backends allowed, in order of preference. `^tcp` allows all but `tcp`.
    backends: Backends = "all", BackendList;
    /// The least severe messages to print on standard error.
    log: Level = "warn", Choice(Level::NAMES);
    /// A directory where each process writes its counters, as one JSON file, when it closes.
    stats: Option<PathBuf> = "", Path;
    /// How long an endpoint may wait with no message moving before it writes what it waits for to a
    /// file, for `halyard inspect`. Unset, it writes none.
    stall_report: Option<Duration> = "", Optional(Time);
    /// The directory for those files.
    stall_dir: Option<PathBuf> = "halyard-stalls", Path;
    /// The site file, with one `NAME = value` on each line. Only the environment can name it.
    config_file: Option<PathBuf> = "/etc/halyard.conf", Path;
    /// The lock around an endpoint that threads may share. `auto` follows the thread level that the
    /// program asked for, and `debug` checks the lock's owner.
    lock: LockPolicy = "auto", Choice(LockPolicy::NAMES);
    /// A directory for the sockets by which local peers meet, for containers that share it but not
    /// a network namespace. Unset, the sockets are abstract.
    socket_dir: Option<PathBuf> = "", Path;
    /// How long a peer may take to answer a first contact.
    connect_timeout: Duration = "60s", Time;
    /// How long closing an endpoint waits for accepted sends to leave.
    close_timeout: Duration = "30s", Time;
    /// How long a wait polls before it sleeps.
    spin_time: Duration = "2ms", Time;
    /// Memory for messages that arrive before their receive. Past it, payloads stay with the sender.
    unexpected_bytes: usize = "64M", Size(0..=usize::MAX);
    /// Messages that may arrive before their receive. Past it, senders are held.
    unexpected_headers: usize = "262144", Count(1..=usize::MAX);

    /// The longest message that `shm` sends without waiting for its receive.
    shm_eager_limit: usize = "128K", Size(0..=8 * M);
    /// How many of its busiest senders an endpoint gives a ring of their own.
    shm_rings: usize = "5", Count(0..=64);
    /// Messages that one `shm` ring holds.
    shm_ring_slots: usize = "256", PowerOfTwo(Count(2..=65536));
    /// Payload bytes that one `shm` ring holds.
    shm_ring_bytes: usize = "256K", PowerOfTwo(Size(K..=64 * M));
    /// Whether large messages may use cross-memory attach, which copies straight between processes.
    shm_cma: bool = "yes", Flag;

    /// Whether each PSM2 endpoint has a thread that makes progress while the program makes no calls.
    psm2_receive_thread: bool = "no", Flag;

    /// Whether local peers map each other's allocated regions for one-sided operations.
    one_sided_map: bool = "yes", Flag;
    /// Whether one-sided operations between machines go by RDMA where they can.
    one_sided_native: bool = "yes", Flag;

    /// The routes by which CUDA kernels may reach other ranks. The fastest that works is used.
    device_routes: Vec<String> = "direct,mlx5,proxy", Words;
    /// How long a wait in a kernel lasts, unless the call has a limit of its own.
    device_timeout: Duration = "60s", Time;
    /// Whether kernels order their accesses for the whole system even when all ranks share one GPU.
    device_system_scope: bool = "no", Flag;
    /// The 16-byte slots in each context's ring to the proxy.
    device_ring_slots: usize = "16384", PowerOfTwo(Count(16..=M));
    /// How long the proxy polls with nothing to do before it naps, for up to 1 ms at a time.
    device_proxy_spin: Duration = "100ms", Time;

    /// How long a peer's machine may stay silent before the peer counts as lost. A peer that is only
    /// busy is not silent.
    link_timeout: Duration = "30s", Time;
    /// Directories to search for backend plugins before the install tree, with colons between them.
    backend_path: Option<PathBuf> = "", Path;
    /// The interfaces for TCP, best first: names, `ib*`, or subnets such as `10.1.0.0/16`. A leading
    /// `^` excludes them instead. Unset, all are used, the fastest and nearest first.
    tcp_interfaces: Vec<String> = "", Words;
    /// The TCP ports to listen on. Each endpoint takes one. Unset, the kernel picks.
    tcp_ports: Option<RangeInclusive<u16>> = "", Ports;
    /// The most interfaces over which `tcp` stripes a large message.
    tcp_rails: usize = "2", Count(1..=7);
    /// The longest message that `tcp` sends without waiting for its receive.
    tcp_eager_limit: usize = "64K", Size(0..=8 * M);
    /// What happens when a peer is reached by `tcp` in place of RDMA.
    tcp_fallback: Fallback = "warn", Choice(Fallback::NAMES);

    /// The RDMA ports to use: `mlx5_0`, `mlx5_0:1` or `mlx5_*`. A leading `^` excludes them instead.
    /// Unset, all are used, the fastest and nearest first.
    rdma_devices: Vec<String> = "", Words;
    /// The first port of each rank on a machine, in order of rank, and repeated if there are more
    /// ranks. Unset, ranks take turns among their nearest ports.
    rdma_rank_map: Vec<String> = "", Words;
    /// The most RDMA ports over which a large message is striped.
    rdma_rails: usize = "2", Count(1..=2);
    /// The entry of a port's GID table to use. Unset, a routable RoCE v2 entry is preferred.
    rdma_gid_index: Option<usize> = "", Optional(Count(0..=255));
    /// The InfiniBand partition key, such as `0x8001`. Unset, the port's first is used.
    rdma_partition_key: Option<usize> = "", Optional(Count(1..=0xffff));
    /// The InfiniBand service level, or on Ethernet the priority.
    rdma_service_level: usize = "0", Count(0..=15);
    /// The traffic class of routed packets. On RoCE v2 it is four times the DSCP, plus the ECN bits.
    rdma_traffic_class: usize = "0", Count(0..=255);
    /// How long a NIC waits for an acknowledgement before it sends a packet again. It is rounded up
    /// to 4.096 us times a power of two.
    rdma_retry_timeout: Duration = "1s", Time;
    /// How often a NIC sends a packet again before the peer counts as lost.
    rdma_retries: usize = "7", Count(0..=7);
    /// The most memory that stays registered between transfers. 0 turns the cache off.
    rdma_cache_bytes: usize = "4G", Size(0..=usize::MAX);
    /// The longest message that `verbs` sends without waiting for its receive.
    verbs_eager_limit: usize = "8K", Size(0..=8 * M);
    /// The most bytes that `verbs` moves by one work request, if the device allows that many.
    verbs_chunk: usize = "1G", Size(16 * K..=1024 * M);
    /// The 8 KiB buffers that a `verbs` endpoint keeps posted for all its peers together.
    verbs_receive_buffers: usize = "512", Count(64..=16384);

    /// Whether to ask CUDA about buffers of no stated kind, once the program has loaded it. With
    /// `no` they count as host memory, which saves about 0.1 us on each.
    cuda_detect: bool = "yes", Flag;
    /// Pinned memory for the bounce buffers through which an endpoint's long messages leave a GPU.
    cuda_pool_bytes: usize = "32M", Size(4 * K..=4096 * M);
    /// The size of one bounce buffer.
    cuda_piece_bytes: usize = "1M", PowerOfTwo(Size(4 * K..=64 * M));
    /// The most bytes that GDRCopy reads from a GPU at once.
    cuda_gdrcopy_read_limit: usize = "1K", Size(0..=M);
    /// The most bytes that GDRCopy writes to a GPU at once.
    cuda_gdrcopy_write_limit: usize = "32K", Size(0..=M);
    /// The most GPU memory that GDRCopy keeps pinned for an endpoint. 0 turns GDRCopy off.
    cuda_gdrcopy_cache_bytes: usize = "64M", Size(0..=usize::MAX);
    /// Whether local peers copy straight between their GPU buffers, by CUDA IPC.
    cuda_ipc: bool = "yes", Flag;
    /// A longer message from a GPU to a local peer waits for its receive, and then may go by IPC.
    cuda_ipc_threshold: usize = "1K", Size(0..=usize::MAX);
    /// Between processes that share one GPU without MPS, only a longer message goes by IPC.
    cuda_ipc_shared_threshold: usize = "4M", Size(0..=usize::MAX);
    /// The most of its peers' GPU memory that an endpoint keeps open, unless one allocation is larger.
    cuda_ipc_cache_bytes: usize = "8G", Size(0..=usize::MAX);
    /// How long a peer's GPU memory stays open unused. It is closed within twice this time.
    cuda_ipc_idle_time: Duration = "1s", Time;
    /// Whether RDMA NICs read and write GPU memory directly.
    cuda_rdma: bool = "yes", Flag;

    /// How kernels reach peers through `mlx5`: `rc` has queues for each rank, and `dc` has queues
    /// that reach any. `auto` takes `dc` for large jobs.
    mlx5_transport: Transport = "auto", Choice(Transport::NAMES);
    /// Where the work queues, completions and doorbell records of kernels are. `auto` tries the GPU first.
    mlx5_placement: Side = "auto", Choice(Side::NAMES);
    /// Who rings the NIC's doorbell for a kernel. `auto` tries the GPU first, and then a host thread.
    mlx5_doorbell: Side = "auto", Choice(Side::NAMES);
    /// The 64-byte blocks in each of those work queues.
    mlx5_depth: usize = "1024", PowerOfTwo(Count(256..=32768));
    /// The queues that a context's posters share: for each rank with `rc`, and in all with `dc`.
    mlx5_shared_queues: usize = "1", Count(1..=128);
    /// Further queues, each of which serves only one of the first blocks, SMs or warps.
    mlx5_exclusive_queues: usize = "0", Count(0..=255);
    /// What decides which of those queues a thread posts to.
    mlx5_mapping: Mapping = "block", Choice(Mapping::NAMES);
    /// The NICs over which a rank spreads those queues.
    mlx5_nics: usize = "1", Count(1..=8);
    /// The most of a window that is registered in one piece.
    mlx5_chunk: usize = "1G", PowerOfTwo(Size(64 * K..=1024 * M));
    /// Whether kernels always have the NIC flush its writes before they read them. Otherwise they do
    /// so only on a GPU that needs it.
    mlx5_always_dump: bool = "no", Flag;
    /// How long the put that checks a new queue may take.
    mlx5_check_timeout: Duration = "5s", Time;
}

/// The lock around an endpoint that threads may share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LockPolicy {
    /// The cheapest that is safe at the program's thread level.
    Auto,
    /// No lock: the program uses the endpoint from one thread at a time.
    None,
    /// Waiters spin, then yield.
    Spin,
    /// Waiters sleep.
    Mutex,
    /// Waiters sleep, and misuse panics.
    Debug,
}

impl LockPolicy {
    const NAMES: &[(&str, Self)] = &[
        ("auto", Self::Auto),
        ("none", Self::None),
        ("spin", Self::Spin),
        ("mutex", Self::Mutex),
        ("debug", Self::Debug),
    ];
}

/// What happens when a peer is reached by `tcp` in place of RDMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fallback {
    /// Nothing.
    Allow,
    /// One warning, if this machine has an RDMA device.
    Warn,
    /// The peer is unreachable.
    Fail,
}

impl Fallback {
    const NAMES: &[(&str, Self)] =
        &[("allow", Self::Allow), ("warn", Self::Warn), ("fail", Self::Fail)];
}
