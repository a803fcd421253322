//! The receives that wait for a message.
//!
//! Invariant: every filed receive is older than every unfiled one. So the tables are asked first.

use super::table::Table;
use super::{Key, MAX_TABLES, Pattern, SHORT_SEARCH};
use crate::list::{List, Nodes};

#[derive(Default)]
pub struct Posted {
    nodes: Nodes<Entry>,
    unfiled: List,
    filed: usize,
    posts: u64,
    tables: Vec<Table>,
    /// Filed when every table was taken by another mask.
    overflow: List,
    /// Searches that had to walk `overflow`.
    pub linear_searches: u64,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    pattern: Pattern,
    age: u64,
    home: Home,
}

#[derive(Clone, Copy, Default)]
enum Home {
    #[default]
    Unfiled,
    Table(u8),
    Overflow,
}

impl Posted {
    #[inline(always)]
    pub fn push(&mut self, index: u32, pattern: Pattern) {
        self.posts += 1;
        let entry = Entry { pattern, age: self.posts, home: Home::Unfiled };
        self.nodes.push(&mut self.unfiled, index, entry);
    }

    /// The pattern with which `index` was last posted.
    pub fn pattern(&self, index: u32) -> Pattern {
        self.nodes.value(index).pattern
    }

    /// The place of `index` in the order of posting, from 1.
    pub fn number(&self, index: u32) -> u64 {
        self.nodes.value(index).age
    }

    pub fn last_number(&self) -> u64 {
        self.posts
    }

    /// Removes and returns the oldest receive that accepts `key`.
    #[inline(always)]
    pub fn take(&mut self, key: Key) -> Option<u32> {
        let head = self.unfiled.head;
        if self.filed == 0 && self.nodes.get(head)?.pattern.accepts(key) {
            self.nodes.remove(&mut self.unfiled, head);
            return Some(head);
        }
        self.search(key)
    }

    #[inline(never)]
    fn search(&mut self, key: Key) -> Option<u32> {
        let index = self.search_filed(key).or_else(|| self.search_unfiled(key))?;
        self.remove(index);
        Some(index)
    }

    fn search_filed(&mut self, key: Key) -> Option<u32> {
        if self.filed == 0 {
            return None;
        }
        self.linear_searches += u64::from(!self.overflow.is_empty());
        let overflowed = self.nodes.walk(self.overflow.head).find(|(_, e)| e.pattern.accepts(key));
        let tables = self.tables.iter().filter(|table| !table.is_empty());
        let candidates = tables
            .filter_map(|table| table.oldest(key, |index| self.nodes.value(index).pattern.key));
        candidates
            .chain(overflowed.map(|(index, _)| index))
            .min_by_key(|&i| self.nodes.value(i).age)
    }

    fn search_unfiled(&mut self, key: Key) -> Option<u32> {
        let mut passed = 0;
        for (index, entry) in self.nodes.walk(self.unfiled.head).take(SHORT_SEARCH) {
            if entry.pattern.accepts(key) {
                return Some(index);
            }
            passed += 1;
        }
        while passed == SHORT_SEARCH && !self.nodes.get(self.unfiled.head)?.pattern.accepts(key) {
            self.file(self.unfiled.head);
        }
        (passed == SHORT_SEARCH).then_some(self.unfiled.head)
    }

    fn file(&mut self, index: u32) {
        let mut entry = self.nodes.value(index);
        self.nodes.remove(&mut self.unfiled, index);
        self.filed += 1;
        if let Some(table) = self.table_for(entry.pattern.ignore) {
            entry.home = Home::Table(table as u8);
            let key_of = |index| self.nodes.value(index).pattern.key;
            let list = self.tables[table].list(entry.pattern.key, key_of);
            self.nodes.push(list, index, entry);
        } else {
            entry.home = Home::Overflow;
            self.nodes.push(&mut self.overflow, index, entry);
        }
    }

    fn table_for(&mut self, ignore: Key) -> Option<usize> {
        if let Some(table) = self.tables.iter().position(|table| table.ignore == ignore) {
            return Some(table);
        }
        if self.tables.len() < MAX_TABLES && !self.tables.iter().any(Table::is_empty) {
            self.tables.push(Table::default());
        }
        let table = self.tables.iter().position(Table::is_empty)?;
        self.tables[table].ignore = ignore;
        Some(table)
    }

    #[inline]
    pub fn remove(&mut self, index: u32) {
        let Entry { pattern, home, .. } = self.nodes.value(index);
        match home {
            Home::Unfiled => return self.nodes.remove(&mut self.unfiled, index),
            Home::Table(at) => self.tables[usize::from(at)]
                .remove(pattern.key, index, |list| self.nodes.remove(list, index)),
            Home::Overflow => self.nodes.remove(&mut self.overflow, index),
        }
        self.filed -= 1;
    }
}
