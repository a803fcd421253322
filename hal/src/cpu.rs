//! Barriers, copies and all other code that depends on the processor.

use std::ptr;
use std::sync::OnceLock;

/// Bytes in a cache line.
pub const LINE: usize = 64;

/// Bytes in a page.
pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The NUMA node that this thread runs on.
pub fn numa_node() -> u32 {
    let (mut node, unwanted) = (0u32, std::ptr::null_mut::<u32>());
    // SAFETY: the kernel writes one word, and accepts null for the rest.
    unsafe { libc::syscall(libc::SYS_getcpu, unwanted, &raw mut node, unwanted) };
    node
}

/// Copies `length` bytes, with no call for the few that fit in a cache line.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`], except that an empty copy may have null pointers.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    /// Covers `N` to `2 * N` bytes with two moves that may overlap each other.
    #[inline(always)]
    unsafe fn both_ends<const N: usize>(from: *const u8, to: *mut u8, length: usize) {
        // SAFETY: the caller's ranges hold `length >= N` bytes.
        unsafe {
            ptr::copy_nonoverlapping(from, to, N);
            ptr::copy_nonoverlapping(from.add(length - N), to.add(length - N), N);
        }
    }
    // SAFETY: each arm stays within `length` bytes.
    unsafe {
        match length {
            8..=16 => both_ends::<8>(from, to, length),
            65.. => copy_lines(from, to, length),
            33.. => both_ends::<32>(from, to, length),
            17.. => both_ends::<16>(from, to, length),
            4.. => both_ends::<4>(from, to, length),
            2.. => both_ends::<2>(from, to, length),
            1 => *to = *from,
            0 => {}
        }
    }
}

/// [`copy`] for more than a line.
///
/// # Safety
/// As for [`copy`].
#[inline]
unsafe fn copy_lines(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if length >= 2 << 10 && amd_family().is_some() {
            return copy_on_amd(from, to, length);
        }
        ptr::copy_nonoverlapping(from, to, length);
    }
}

/// The C library chooses badly here. On Zen 5, `rep movsb` writes whole lines without first reading
/// them from another core, which makes it the fastest way into a ring. Before that it gains nothing,
/// and is up to five times slower according to how the two addresses are aligned.
///
/// # Safety
/// As for [`copy`], and `length` is at least a line.
#[cfg(target_arch = "x86_64")]
unsafe fn copy_on_amd(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller's promise, and the check for AVX2.
    unsafe {
        if amd_family() < Some(ZEN_5) && is_x86_feature_detected!("avx2") {
            return copy_by_vectors(from, to, length);
        }
        std::arch::asm!(
            "rep movsb",
            inout("rsi") from => _, inout("rdi") to => _, inout("rcx") length => _,
            options(nostack, preserves_flags),
        );
    }
}

/// # Safety
/// As for [`copy`]; `length` is at least a line, and the processor has AVX2.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_by_vectors(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: each use below lies within `length`.
    let line = |at| unsafe { ptr::copy_nonoverlapping(from.add(at), to.add(at), LINE) };
    line(0);
    let mut at = LINE - to.addr() % LINE;
    while at + LINE <= length {
        line(at);
        at += LINE;
        // Keeps the compiler from turning the loop back into a call to the C library.
        std::hint::black_box(());
    }
    line(length - LINE);
}

/// Copies past the caches, so that a reader on another core need not take the lines from ours.
/// The bytes are ordered before any later release store.
///
/// # Safety
/// As for [`copy`].
#[inline]
pub unsafe fn copy_streaming(from: *const u8, to: *mut u8, length: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE2 is part of x86-64; the stores are aligned and within `length`.
    unsafe {
        use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        let head = (to.addr().wrapping_neg() % LINE).min(length);
        let whole = length - (length - head) % LINE;
        copy(from, to, head);
        for line in (head..whole).step_by(LINE) {
            for at in [line, line + 16, line + 32, line + 48] {
                _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
            }
        }
        copy(from.add(whole), to.add(whole), length - whole);
        // Streaming stores are weakly ordered: without this, a later flag could overtake them.
        _mm_sfence();
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the caller's promise.
    unsafe {
        copy(from, to, length);
    }
}

/// Starts fetching the line at `address` for reading. Any address will do.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) address.addr(), options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nostack, readonly, preserves_flags));
    }
}

/// Starts taking the line at `address` from other cores, for writing. Any address will do.
#[inline(always)]
pub fn prefetch_for_write<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address.addr(), options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address.addr(), options(nostack, readonly, preserves_flags));
    }
}

/// A number, never 0, that no other living thread has. It costs one instruction.
#[inline(always)]
pub fn this_thread() -> usize {
    let pointer;
    // SAFETY: each architecture's ABI keeps a thread's own pointer there.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, preserves_flags));
    }
    pointer
}

/// Whether [`copy_streaming`] is known to beat [`copy`] when the reader shares no cache with us.
pub fn streams_past_distant_caches() -> bool {
    amd_family().is_some_and(|family| family < ZEN_5)
}

/// Whether every long [`copy`] is a `rep movsb`, our own or the C library's.
pub fn copies_by_strings() -> bool {
    cfg!(target_arch = "x86_64") && !streams_past_distant_caches()
}

const ZEN_5: u32 = 0x1a;

/// The processor's family, if it is one of AMD's.
#[inline]
fn amd_family() -> Option<u32> {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid;
        // Asked once, since a hypervisor traps the instruction.
        static FAMILY: OnceLock<Option<u32>> = OnceLock::new();
        *FAMILY.get_or_init(|| {
            let (vendor, signature) = (__cpuid(0).ebx.to_le_bytes(), __cpuid(1).eax);
            (vendor == *b"Auth").then_some((signature >> 8 & 0xf) + (signature >> 20 & 0xff))
        })
    }
    #[cfg(not(target_arch = "x86_64"))]
    None
}

/// Orders earlier accesses before later ones as a device sees them, and pushes out stores to
/// write-combining registers. Without it a NIC could hear a doorbell before it can read the request.
#[inline(always)]
pub fn device_barrier() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a fence has no operands.
    unsafe {
        std::arch::asm!("sfence", options(nostack, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("dsb sy", options(nostack, preserves_flags));
    }
}

/// Keeps later loads behind the one that saw a device's flag, so that they see the device's data.
#[inline(always)]
pub fn device_read_barrier() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::Acquire);
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a fence has no operands.
    unsafe {
        std::arch::asm!("dmb oshld", options(nostack, preserves_flags));
    }
}

const MEMBARRIER_GLOBAL_EXPEDITED: libc::c_int = 1 << 1;
const MEMBARRIER_REGISTER_GLOBAL_EXPEDITED: libc::c_int = 1 << 2;

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: `membarrier` takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Lets [`heavy_barrier`] in other processes reach this one, and says whether it does.
pub fn accept_heavy_barriers() -> bool {
    static ACCEPTED: OnceLock<bool> = OnceLock::new();
    *ACCEPTED.get_or_init(|| membarrier(MEMBARRIER_REGISTER_GLOBAL_EXPEDITED))
}

/// Runs a full fence on every thread of every process that accepts it, or returns `false`.
///
/// A sleeper calls it between raising its flag and looking for work. Then a sender needs only
/// [`light_barrier`] between publishing and loading that flag, and one of the two sees the other.
pub fn heavy_barrier() -> bool {
    membarrier(MEMBARRIER_GLOBAL_EXPEDITED)
}

/// The sender's half of [`heavy_barrier`]: it only stops the compiler from reordering.
#[inline(always)]
pub fn light_barrier() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copy_moves_exactly_its_bytes_at_any_alignment() {
        check_at_every_alignment(copy);
    }

    #[test]
    fn streaming_copy_moves_exactly_its_bytes_at_any_alignment() {
        check_at_every_alignment(copy_streaming);
    }

    fn check_at_every_alignment(copy: unsafe fn(*const u8, *mut u8, usize)) {
        let source = Vec::from_iter((0..5000).map(|at| (at % 251 + 1) as u8));
        for length in (0..130).chain(2040..2180).chain([4097]) {
            for (from, to) in (0..LINE).map(|to| (to * 7 % LINE, to)) {
                let (mut copied, mut expected) = (vec![0; 5000], vec![0; 5000]);
                expected[to..][..length].copy_from_slice(&source[from..][..length]);
                // SAFETY: both vectors have room, as the line above shows.
                unsafe { copy(source[from..].as_ptr(), copied[to..].as_mut_ptr(), length) };
                assert!(copied == expected, "{length} bytes from {from} to {to}");
            }
        }
    }
}
