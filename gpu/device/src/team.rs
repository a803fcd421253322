//! Teams: evenly spaced ranks, which a kernel can name with no table.

use halyard::Result;

use crate::invalid;

/// The world ranks `first`, `first + stride`, and so on. Pass it to kernels by value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Team {
    first: i32,
    stride: i32,
    size: i32,
    index: i32,
}

impl Team {
    const EMPTY: Self = Self { first: 0, stride: 1, size: 0, index: -1 };

    pub(crate) fn world(rank: usize, ranks: usize) -> Self {
        Self { first: 0, stride: 1, size: ranks as i32, index: rank as i32 }
    }

    /// The ranks on the host of `rank`, and those that have its place on their own hosts.
    pub(crate) fn node_and_rail<Host: Eq + std::hash::Hash>(
        rank: usize,
        hosts: &[Host],
    ) -> (Self, Self) {
        let mut counts = std::collections::HashMap::new();
        let place = |host| *counts.entry(host).and_modify(|count| *count += 1).or_insert(0);
        let places: Vec<usize> = hosts.iter().map(place).collect();
        (Self::of_equals(rank, hosts), Self::of_equals(rank, &places))
    }

    /// The ranks whose key is that of `rank`, or no ranks if those are not evenly spaced.
    fn of_equals(rank: usize, keys: &[impl Eq]) -> Self {
        let members: Vec<_> = (0..keys.len()).filter(|&other| keys[other] == keys[rank]).collect();
        let stride = members.get(1).map_or(1, |second| second - members[0]);
        let team = Self::world(rank, keys.len()).strided(members[0], stride, members.len());
        team.ok().filter(|team| team.members().eq(members)).unwrap_or(Self::EMPTY)
    }

    /// How many members it has.
    pub fn size(&self) -> usize {
        self.size.max(0) as usize
    }

    /// The caller's place among the members, if it is one.
    pub fn index(&self) -> Option<usize> {
        self.index.try_into().ok()
    }

    /// The members' world ranks.
    pub fn members(&self) -> impl Iterator<Item = usize> + use<> {
        let Self { first, stride, size, .. } = *self;
        (0..size).map(move |index| (first + index * stride) as usize)
    }

    /// The members `first`, `first + stride`, and so on, of this team. It is not collective.
    pub fn strided(&self, first: usize, stride: usize, size: usize) -> Result<Self> {
        let last = size.wrapping_sub(1).saturating_mul(stride).saturating_add(first);
        if stride == 0 || last >= self.size() {
            return Err(invalid(format_args!(
                "a team of {} has no {size} members from {first} with a stride of {stride}",
                self.size
            )));
        }
        let past = self.index().and_then(|index| index.checked_sub(first));
        let index = past.filter(|past| past % stride == 0 && past / stride < size);
        Ok(Self {
            first: self.first + first as i32 * self.stride,
            stride: if size == 1 { 1 } else { self.stride * stride as i32 },
            size: size as i32,
            index: index.map_or(-1, |past| (past / stride) as i32),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn teams(rank: usize, hosts: &str) -> [Vec<usize>; 2] {
        <[_; 2]>::from(Team::node_and_rail(rank, hosts.as_bytes())).map(|t| t.members().collect())
    }

    #[test]
    fn nodes_and_rails_follow_block_and_cyclic_placement() {
        assert_eq!(teams(4, "aaabbb"), [vec![3, 4, 5], vec![1, 4]]);
        assert_eq!(teams(3, "ababab"), [vec![1, 3, 5], vec![2, 3]]);
    }

    #[test]
    fn unevenly_spaced_ranks_make_an_empty_team() {
        assert_eq!(teams(0, "aaba"), [vec![], vec![0, 2]]);
    }

    #[test]
    fn strided_team_nests_and_stays_inside_its_parent() {
        let odd = Team::world(7, 12).strided(1, 2, 6).unwrap();
        let some = odd.strided(1, 2, 3).unwrap();
        assert_eq!((some.members().collect::<Vec<_>>(), some.index()), (vec![3, 7, 11], Some(1)));
        assert_eq!(odd.strided(0, 2, 3).unwrap().index(), None);
        for (first, stride, size) in [(0, 1, 7), (0, 0, 1), (0, 1, 0), (6, 1, 1)] {
            assert!(odd.strided(first, stride, size).is_err());
        }
    }
}
