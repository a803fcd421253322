//! Evenly spaced sets of PEs, which every team and active set is.

use std::ffi::c_int;

/// The PEs `start`, `start + stride` and so on, `size` in all. The stride is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Members {
    pub start: usize,
    pub stride: isize,
    pub size: usize,
}

impl Members {
    /// `size` PEs in a row.
    pub const fn run(start: usize, size: usize) -> Self {
        Self { start, stride: 1, size }
    }

    /// The PEs listed, which rise, if they are evenly spaced.
    pub fn listed(pes: &[usize]) -> Option<Self> {
        let start = *pes.first()?;
        let stride = pes.get(1).map_or(1, |second| (second - start) as isize);
        let members = Self { start, stride, size: pes.len() };
        members.iter().eq(pes.iter().copied()).then_some(members)
    }

    /// The PE that is member number `index`.
    #[inline(always)]
    pub fn pe(self, index: usize) -> usize {
        self.start.wrapping_add_signed(self.stride.wrapping_mul(index as isize))
    }

    /// The number that `pe` has here, if it is a member.
    pub fn index_of(self, pe: usize) -> Option<usize> {
        let distance = pe as isize - self.start as isize;
        let index = usize::try_from(distance / self.stride).ok()?;
        (distance % self.stride == 0 && index < self.size).then_some(index)
    }

    /// The members, in order.
    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..self.size).map(move |index| self.pe(index))
    }

    /// The members that a triplet of indices names, if those are distinct and all exist.
    pub fn subset(self, (start, stride, size): (c_int, c_int, c_int)) -> Option<Self> {
        let stride = if size == 1 { 1 } else { stride as isize };
        let ends = [start as isize, start as isize + stride * (size as isize - 1)];
        let exists = |index| (0..self.size as isize).contains(&index);
        (size > 0 && stride != 0 && ends.into_iter().all(exists)).then(|| Self {
            start: self.pe(start as usize),
            stride: if size == 1 { 1 } else { self.stride * stride },
            size: size as usize,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Members;

    #[test]
    fn subsets_of_subsets_keep_the_jobs_numbers() {
        let odd = Members::run(0, 10).subset((1, 2, 5)).unwrap();
        let backwards = odd.subset((4, -2, 3)).unwrap();
        assert_eq!(backwards.iter().collect::<Vec<_>>(), [9, 5, 1]);
        assert_eq!([5, 3, 13].map(|pe| backwards.index_of(pe)), [Some(1), None, None]);
    }

    #[test]
    fn triplets_that_leave_the_parent_are_refused() {
        for triplet in [(0, 1, 5), (-1, 1, 2), (0, 0, 2), (0, 1, 0), (1, -1, 3), (0, i32::MAX, 3)] {
            assert_eq!(Members::run(0, 4).subset(triplet), None, "{triplet:?}");
        }
    }

    #[test]
    fn only_evenly_spaced_lists_are_sets() {
        assert_eq!(Members::listed(&[1, 4, 7]), Some(Members { start: 1, stride: 3, size: 3 }));
        assert_eq!(Members::listed(&[0, 1, 4]), None);
    }
}
