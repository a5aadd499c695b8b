use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex},
};

use super::stripes::lock;

/// Values that a backend makes on first use, and then shares among its limiters.
pub(super) struct OnceMap<K, V>(Mutex<HashMap<K, Arc<V>>>);

impl<K, V> Default for OnceMap<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V> OnceMap<K, V> {
    pub fn get_or(&self, key: K, make: impl FnOnce() -> V) -> Arc<V> {
        Arc::clone(lock(&self.0).entry(key).or_insert_with(|| Arc::new(make())))
    }

    pub fn values(&self) -> Vec<Arc<V>> {
        lock(&self.0).values().cloned().collect()
    }

    pub fn get_or_try<E>(
        &self,
        key: K,
        make: impl FnOnce() -> Result<Arc<V>, E>,
    ) -> Result<Arc<V>, E> {
        let mut values = lock(&self.0);
        if let Some(value) = values.get(&key) {
            return Ok(Arc::clone(value));
        }
        Ok(Arc::clone(values.entry(key).or_insert(make()?)))
    }
}
