//! What `halyard info` says of GPUs, and of each way to their memory.

use anyhow::{Result, bail, ensure};
use halyard::Settings;
use halyard::raw::{MemoryKind, Span};
use halyard_cuda::{Allocation, Context, DeviceMemory, Driver, Export, Gpu, Mover, probe_gdrcopy};
use halyard_report::bytes;
use serde_json::{Value, json};

use crate::output::say;

/// One GPU page, which every path can take.
const LENGTH: usize = 2 << 20;

pub struct Survey {
    driver: String,
    gpus: &'static [Gpu],
    /// Each by name, with what it carries or why it cannot.
    paths: [(&'static str, Result<String>); 4],
}

/// Tries each path on the first GPU. `rdma` names a usable RDMA backend.
pub fn survey(settings: &Settings, rdma: Option<&str>) -> Result<Survey> {
    let ((major, minor), gpus) = (Driver::get()?.version(), Gpu::all()?);
    let memory = DeviceMemory::new(Context::primary(Gpu::get(0)?)?, LENGTH)?;
    let allocation = Allocation::of(memory.address())?;
    let paths = [
        ("bounce", bounce(settings, &memory)),
        ("gdrcopy", gdrcopy(settings, &memory)),
        ("ipc", ipc(settings, &allocation)),
        ("rdma", gpu_direct(settings, &allocation, rdma)),
    ];
    Ok(Survey { driver: format!("{major}.{minor}"), gpus, paths })
}

/// Copies `length` bytes to the GPU and back a few times, and gives the bytes that went by GDRCopy.
fn round_trips(settings: &Settings, memory: &DeviceMemory, length: usize) -> Result<u64> {
    let (mut mover, sent, mut seen) = (Mover::new(settings), vec![0xa5; length], vec![0; length]);
    let on_gpu = Span::new(memory.address() as *const u8, length).with_kind(MemoryKind::Cuda);
    for _ in 0..2 {
        // SAFETY: the three are that long, and each copy has ended when it returns.
        unsafe {
            mover
                .copy(on_gpu, Span::of(&sent))
                .and_then(|()| mover.copy(Span::of_mut(&mut seen), on_gpu))
        }?;
    }
    ensure!(sent == seen, "bytes came back from the GPU changed");
    Ok(mover.counters().into_iter().find(|(name, _)| *name == "gdrcopy_bytes").map_or(0, |it| it.1))
}

fn bounce(settings: &Settings, memory: &DeviceMemory) -> Result<String> {
    round_trips(settings, memory, LENGTH)?;
    Ok(format!(
        "all that no other path takes, through {} of pinned memory",
        bytes(settings.cuda_pool_bytes)
    ))
}

fn gdrcopy(settings: &Settings, memory: &DeviceMemory) -> Result<String> {
    probe_gdrcopy()?;
    let (read, write) = (settings.cuda_gdrcopy_read_limit, settings.cuda_gdrcopy_write_limit);
    ensure!(
        round_trips(settings, memory, 1)? > 0,
        "it cannot pin GPU memory, or HALYARD_CUDA_GDRCOPY_* turns it off"
    );
    Ok(format!("reads of up to {}, and writes of up to {}", bytes(read), bytes(write)))
}

fn ipc(settings: &Settings, allocation: &Allocation) -> Result<String> {
    ensure!(settings.cuda_ipc, "HALYARD_CUDA_IPC turns it off");
    Export::new(allocation)?;
    let usual = format!(
        "messages above {} between GPUs of this machine",
        bytes(settings.cuda_ipc_threshold)
    );
    Ok(match allocation.gpu.under_mps() {
        true => usual,
        false => format!(
            "{usual}; above {} on one GPU, since MPS is off",
            bytes(settings.cuda_ipc_shared_threshold)
        ),
    })
}

fn gpu_direct(settings: &Settings, allocation: &Allocation, rdma: Option<&str>) -> Result<String> {
    ensure!(settings.cuda_rdma, "HALYARD_CUDA_RDMA turns it off");
    let Some(backend) = rdma else { bail!("no RDMA backend is usable") };
    let modules = ["/sys/module/nvidia_peermem", "/sys/kernel/mm/memory_peers/nv_mem"];
    let way = match allocation.dma_buf(allocation.base, LENGTH) {
        Ok(_) => "dma-buf",
        Err(_) if modules.iter().any(|module| std::path::Path::new(module).exists()) => {
            "peer memory"
        }
        Err(why) => bail!("{why}; use NVIDIA's open kernel modules, or load nvidia_peermem"),
    };
    Ok(format!("long messages over {backend}, by {way}, if the NIC accepts that"))
}

pub fn to_json(survey: &Result<Survey>) -> Value {
    let Survey { driver, gpus, paths } = match survey {
        Ok(survey) => survey,
        Err(reason) => return json!({ "usable": false, "reason": reason.to_string() }),
    };
    let gpu = |Gpu { name, uuid, pci_address, .. }: &Gpu| {
        let uuid = uuid.to_string();
        json!({ "name": name, "uuid": uuid, "pci_address": pci_address })
    };
    let path = |(name, finding): &(&str, Result<String>)| match finding {
        Ok(carries) => json!({ "name": name, "usable": true, "carries": carries }),
        Err(reason) => json!({ "name": name, "usable": false, "reason": reason.to_string() }),
    };
    let (gpus, paths) =
        (Value::from_iter(gpus.iter().map(gpu)), Value::from_iter(paths.iter().map(path)));
    json!({ "usable": true, "driver": driver, "gpus": gpus, "paths": paths })
}

pub fn print(survey: &Result<Survey>) {
    let Survey { driver, gpus, paths } = match survey {
        Ok(survey) => survey,
        Err(reason) => return say!("\nGPU buffers: not usable\n  {reason}"),
    };
    say!("\nGPU buffers: usable, with a driver for CUDA {driver}");
    for gpu in *gpus {
        say!("  {:16}{} ({})", format!("GPU {}", gpu.ordinal), gpu.name, gpu.uuid);
    }
    for (name, finding) in paths {
        match finding {
            Ok(carries) => say!("  {name:16}{carries}"),
            Err(reason) => say!("  {name:16}not usable: {reason}"),
        }
    }
}
