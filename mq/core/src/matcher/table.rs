//! A hash table from keys under one mask to lists of the entries that have them, oldest first.
//!
//! It holds no keys, and reads them from the entries, so that a deep table still fits in a cache.

use hashbrown::HashTable;

use super::Key;
use crate::list::List;

#[derive(Default)]
pub struct Table {
    pub ignore: Key,
    lists: HashTable<Bucket>,
}

struct Bucket {
    list: List,
    /// Kept so that growing the table visits no entry.
    hash: u32,
}

/// Two rounds of multiply-and-fold, so that tags which differ in any bits spread over all of them.
#[inline]
fn hash(Key(low, high): Key) -> u32 {
    let fold = |word: u64| {
        let product = u128::from(word) * 0x9e37_79b9_7f4a_7c15;
        product as u64 ^ (product >> 64) as u64
    };
    (fold(fold(low) ^ high) >> 32) as u32
}

/// The table takes a position from a hash's low bits, and a tag from its top ones.
#[inline]
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl Table {
    pub fn is_empty(&self) -> bool {
        self.lists.is_empty()
    }

    /// The hash of `key`, and the test for its bucket.
    #[inline(always)]
    fn locate<F: Fn(u32) -> Key>(
        &self,
        key: Key,
        key_of: F,
    ) -> (u32, impl Fn(&Bucket) -> bool + use<F>) {
        let (ignore, key) = (self.ignore, key.without(self.ignore));
        let hash = hash(key);
        (hash, move |bucket: &Bucket| {
            bucket.hash == hash && key_of(bucket.list.head).without(ignore) == key
        })
    }

    /// The oldest entry whose key equals `key` outside the ignored bits.
    #[inline(always)]
    pub fn oldest(&self, key: Key, key_of: impl Fn(u32) -> Key) -> Option<u32> {
        let (hash, is_it) = self.locate(key, key_of);
        self.lists.find(widen(hash), is_it).map(|bucket| bucket.list.head)
    }

    /// The list for `key`, to which the caller must add an entry.
    #[inline(always)]
    pub fn list(&mut self, key: Key, key_of: impl Fn(u32) -> Key) -> &mut List {
        let (hash, is_it) = self.locate(key, key_of);
        let entry = self.lists.entry(widen(hash), is_it, |bucket| widen(bucket.hash));
        &mut entry.or_insert(Bucket { list: List::default(), hash }).into_mut().list
    }

    /// Has `unlink` take the entry `index`, which has `key`, out of its list.
    #[inline(always)]
    pub fn remove(&mut self, key: Key, index: u32, unlink: impl FnOnce(&mut List)) {
        let hash = widen(hash(key.without(self.ignore)));
        match self.lists.find_entry(hash, |bucket| bucket.list.has_at_an_end(index)) {
            Ok(mut entry) => {
                unlink(&mut entry.get_mut().list);
                if entry.get().list.is_empty() {
                    entry.remove();
                }
            }
            // From the middle of a list, whose ends stay as they are.
            Err(_) => unlink(&mut List::default()),
        }
    }
}
