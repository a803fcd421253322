//! Growth for the vectors that deep queues fill.
//!
//! Matching visits their entries in no order, so with small pages nearly every visit would also
//! miss the TLB. That costs more than the cache miss itself, most of all in a virtual machine.

use halyard_hal::cpu;

/// The usual size of a huge page. A smaller vector cannot hold one.
const HUGE_PAGE: usize = 2 << 20;

/// Makes room for `length` items in all, on huge pages if that many can use them.
pub fn make_room<T>(items: &mut Vec<T>, length: usize) {
    let capacity = length.max(2 * items.capacity());
    if length <= items.capacity() || capacity * size_of::<T>() < HUGE_PAGE {
        return;
    }
    // Afresh, since pages that have been touched stay small.
    let mut larger = Vec::<T>::with_capacity(capacity);
    let start = larger.as_mut_ptr().cast::<u8>();
    let skipped = start.align_offset(cpu::page_size());
    let bytes = (capacity * size_of::<T>() - skipped) / cpu::page_size() * cpu::page_size();
    // SAFETY: the range lies within the vector, and the advice changes no contents.
    unsafe { libc::madvise(start.add(skipped).cast(), bytes, libc::MADV_HUGEPAGE) };
    larger.append(items);
    *items = larger;
}
