//! GPUDirect RDMA, with files that the GPU hook passes off as allocations.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use halyard_hal::gpu::{self, GpuMemory, Services};
use halyard_hal::plugin::Fault;
use halyard_hal::{Endpoint, MemoryKind, Operation, Peer, Rights, Span, Transfer};
use halyard_tests::conformance::Network;
use halyard_tests::{Run, again, role, staged};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::rails::{Meter, need_guest, plugin};
use crate::talk::pattern;

const LENGTH: usize = 128 << 10;

/// The newest allocation at an address is the live one. Its place here is its buffer id.
static ALLOCATIONS: Mutex<Vec<(u64, File)>> = Mutex::new(Vec::new());

/// Makes an allocation, in place of the one at `address` unless that is 0.
fn allocate(address: u64, protection: libc::c_int) -> (u64, File) {
    let file = File::from(memfd_create("gpu", MFdFlags::MFD_CLOEXEC).unwrap());
    file.set_len(LENGTH as u64).unwrap();
    let flags = libc::MAP_SHARED | if address == 0 { 0 } else { libc::MAP_FIXED };
    // SAFETY: it replaces only what an earlier call has mapped.
    let base = unsafe { libc::mmap(address as _, LENGTH, protection, flags, file.as_raw_fd(), 0) };
    ALLOCATIONS.lock().unwrap().push((base as u64, file.try_clone().unwrap()));
    (base as u64, file)
}

extern "C" fn inspect(address: u64, memory: &mut GpuMemory) -> bool {
    let all = ALLOCATIONS.lock().unwrap();
    let id = all.iter().rposition(|it| (it.0..it.0 + LENGTH as u64).contains(&address));
    id.map(|id| *memory = GpuMemory::new(all[id].0, LENGTH, id as u64, "none")).is_some()
}

extern "C" fn dma_buf(address: u64, _: usize, _: &mut Fault) -> libc::c_int {
    let all = ALLOCATIONS.lock().unwrap();
    all.iter().rfind(|it| it.0 == address).unwrap().1.try_clone().unwrap().into_raw_fd()
}

/// Reads between two allocations, which are freed and made again half way.
fn transfer(protection: libc::c_int, way: &str) {
    gpu::install(&Services { inspect, dma_buf });
    let (mut network, packets) = (Network::new(&|| plugin(&[]), 1), Meter::packets("rxe0"));
    let mut ends = [0, 0].map(|anywhere| allocate(anywhere, protection));
    for (round, length) in [100_000, 50, 100_000, 50].into_iter().enumerate() {
        if round == 2 {
            ends = ends.map(|(address, _)| allocate(address, protection));
        }
        let (offset, bytes, mut arrived) =
            (5000 + round as u64, pattern(length, round), vec![0; length]);
        ends[0].1.write_all_at(&bytes, offset).unwrap();
        let span =
            |end: usize| Span::new((ends[end].0 + offset) as _, length).with_kind(MemoryKind::Cuda);
        // SAFETY: the allocations stay until the get has finished.
        let registration = unsafe { network.nodes[1].register(span(0), Rights::READ) }.unwrap();
        let (address, key, operation) = (ends[0].0 + offset, registration.key, Operation::Get);
        let get = Transfer { ticket: 0, local: span(1), address, key, operands: [0; 2], operation };
        // SAFETY: as above.
        network.until("room", |it| unsafe { it.nodes[0].start(Peer::from_number(1), &get) });
        network.until("the get", |it| it.finished.pop().inspect(|end| assert!(end.1)).is_some());
        network.nodes[1].deregister(registration);
        ends[1].1.read_exact_at(&mut arrived, offset).unwrap();
        assert!(arrived == bytes, "round {round}");
    }
    let mut counters = HashMap::new();
    network.nodes[0].counters(&mut |name, value| _ = counters.insert(name.to_owned(), value));
    let names = [way, "registration_hits", "registrations_invalidated", "bytes_copied"];
    assert_eq!(names.map(|name| counters[name]), [4, 4, 2, 0]);
    packets.assert_carried(200_000);
}

#[test]
fn memory_that_no_processor_can_touch_is_read_as_a_dma_buf() {
    need_guest!();
    match role() {
        Some(_) => transfer(libc::PROT_NONE, "registrations_by_dma_buf"),
        None => {
            drop(again("with a GPU").env("LD_AUDIT", staged("../dma_buf.so")).run().succeeded())
        }
    }
}

#[test]
fn device_without_dma_buf_falls_to_peer_memory() {
    need_guest!();
    match role() {
        Some(_) => transfer(libc::PROT_READ | libc::PROT_WRITE, "registrations_by_peer_memory"),
        None => drop(again("with a GPU").run().succeeded()),
    }
}
