//! A hash table from keys under one mask to lists of the entries that have them, oldest first.

use hashbrown::HashTable;

use super::Key;
use crate::list::{List, Nodes};

#[derive(Default)]
pub struct Table {
    pub ignore: Key,
    lists: HashTable<(Key, List)>,
}

/// Two rounds of multiply-and-fold, so that tags which differ in any bits spread over all of them.
#[inline]
fn hash(Key([low, high]): Key) -> u64 {
    let fold = |word: u64| {
        let product = u128::from(word) * 0x9e37_79b9_7f4a_7c15;
        product as u64 ^ (product >> 64) as u64
    };
    fold(fold(low) ^ high)
}

impl Table {
    pub fn is_empty(&self) -> bool {
        self.lists.is_empty()
    }

    /// The oldest entry whose key equals `key` outside the ignored bits.
    #[inline]
    pub fn oldest(&self, key: Key) -> Option<u32> {
        let key = key.without(self.ignore);
        self.lists.find(hash(key), |(other, _)| *other == key).map(|(_, list)| list.head)
    }

    #[inline]
    pub fn push<T: Copy + Default>(
        &mut self,
        nodes: &mut Nodes<T>,
        key: Key,
        index: u32,
        value: T,
    ) {
        let key = key.without(self.ignore);
        let entry = self.lists.entry(hash(key), |(other, _)| *other == key, |(key, _)| hash(*key));
        nodes.push(&mut entry.or_insert((key, List::default())).into_mut().1, index, value);
    }

    #[inline]
    pub fn remove<T: Copy + Default>(&mut self, nodes: &mut Nodes<T>, key: Key, index: u32) {
        let key = key.without(self.ignore);
        if let Ok(mut entry) = self.lists.find_entry(hash(key), |(other, _)| *other == key) {
            let (_, list) = entry.get_mut();
            nodes.remove(list, index);
            if list.is_empty() {
                entry.remove();
            }
        }
    }
}
