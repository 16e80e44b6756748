//! A map of bounded size, which forgets what has not been put into it for the longest.

use std::{collections::HashMap, hash::Hash};

pub struct Generations<K, V> {
    /// Of each generation.
    limit: usize,
    young: HashMap<K, V>,
    old: HashMap<K, V>,
}

impl<K: Hash + Eq, V> Generations<K, V> {
    pub fn new(limit: usize) -> Self {
        Self { limit, young: HashMap::new(), old: HashMap::new() }
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.young.get(key).or_else(|| self.old.get(key))
    }

    /// Those that are put in together are forgotten together.
    pub fn extend(&mut self, entries: impl ExactSizeIterator<Item = (K, V)>) {
        if self.young.len() + entries.len() > self.limit {
            std::mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        entries.for_each(|(key, value)| _ = self.young.insert(key, value));
    }
}
