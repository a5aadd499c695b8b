//! A map that keeps the keys that were used most recently.

use std::hash::Hash;

use foldhash::HashMap;

/// It has two generations. When the newer is full, the older is dropped.
pub(super) struct RecentMap<K, V> {
    newer: HashMap<K, V>,
    older: HashMap<K, V>,
    generation: usize,
}

impl<K: Copy + Eq + Hash, V> RecentMap<K, V> {
    /// It keeps at least half of `capacity`.
    pub fn new(capacity: usize) -> Self {
        Self {
            newer: HashMap::default(),
            older: HashMap::default(),
            generation: capacity.div_ceil(2),
        }
    }

    /// This counts as a use.
    pub fn get(&mut self, key: &K) -> Option<&mut V> {
        if let Some(value) = self.older.remove(key) {
            self.insert(*key, value);
        }
        self.newer.get_mut(key)
    }

    pub fn insert(&mut self, key: K, value: V) {
        self.remove(&key);
        if self.newer.len() == self.generation {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(key, value);
    }

    pub fn remove(&mut self, key: &K) {
        self.newer.remove(key);
        self.older.remove(key);
    }

    /// It also frees the room that a flood has grown.
    pub fn retain(&mut self, keep: impl Fn(&V) -> bool) {
        for map in [&mut self.newer, &mut self.older] {
            map.retain(|_, value| keep(value));
            map.shrink_to(2 * map.len());
        }
    }
}
