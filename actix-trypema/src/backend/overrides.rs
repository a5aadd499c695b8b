use std::{
    collections::HashMap,
    sync::{
        PoisonError, RwLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use super::Charge;

/// By stored key, then by window.
pub(super) type Table = HashMap<String, HashMap<u64, u64>>;

/// The limits that single clients were given. Always in process, so no request waits for them.
#[derive(Default)]
pub struct Overrides {
    any: AtomicBool,
    table: RwLock<Table>,
}

impl Overrides {
    #[inline]
    pub(crate) fn apply(&self, charge: &mut Charge) {
        if self.any.load(Relaxed) {
            self.look_up(charge);
        }
    }

    fn look_up(&self, charge: &mut Charge) {
        let table = self.table.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(limits) = table.get(charge.key.as_str()) {
            for quota in charge.quotas_mut() {
                quota.limit = limits.get(&quota.window).copied().unwrap_or(quota.limit);
            }
        }
    }

    pub(crate) fn get(&self, key: &str, window: u64) -> Option<u64> {
        let table = self.table.read().unwrap_or_else(PoisonError::into_inner);
        table.get(key)?.get(&window).copied()
    }

    pub(super) fn edit(&self, change: impl FnOnce(&mut Table)) {
        let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
        change(&mut table);
        self.any.store(!table.is_empty(), Relaxed);
    }
}
