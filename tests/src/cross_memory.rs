//! Whether this machine lets one rank read another's memory. Ubuntu's default does not.

use std::io::IoSliceMut;
use std::process::Command;
use std::sync::LazyLock;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use crate::{Output, Run};

/// Whether a process may use cross-memory attach on one that is not its descendant.
pub fn ranks_may_attach() -> bool {
    static ALLOWED: LazyLock<bool> = LazyLock::new(|| {
        // A container may filter the call, and Yama puts the same check on it as on this file.
        let (source, mut copy) = ([1u8], [0]);
        let remote = [RemoteIoVec { base: source.as_ptr().expose_provenance(), len: 1 }];
        process_vm_readv(Pid::this(), &mut [IoSliceMut::new(&mut copy)], &remote).is_ok()
            && Command::new("sh").args(["-c", "true </proc/$PPID/mem"]).run().status.success()
    });
    *ALLOWED
}

impl Output {
    /// Its standard error, less the warning that is due unless [`ranks_may_attach`].
    pub fn complaints(&self) -> String {
        let is_due = |line: &str| line.contains("cross-memory attach") && !ranks_may_attach();
        self.stderr.split_inclusive('\n').filter(|line| !is_due(line)).collect()
    }
}
