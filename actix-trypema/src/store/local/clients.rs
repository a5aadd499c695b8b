//! What Trypema does not keep for a client: overrides, blocks, held costs and slots.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::{
    key::StoredKey,
    limit::{Quota, Window},
    store::{ceiling::Ceiling, stripes::Stripes},
};

pub(super) struct Namespace {
    pub stripes: Stripes<Clients>,
    pub ceiling: Ceiling,
}

/// One stripe of one namespace. Trypema checks and adds in two steps, between which threads would
/// overshoot, so every change to a client is made under this stripe's lock.
#[derive(Default)]
pub(super) struct Clients {
    /// By window, in seconds.
    overrides: HashMap<(StoredKey, u64), u64>,
    blocks: HashMap<StoredKey, Block>,
    /// Trypema can only take from its newest or oldest bucket, which may be another request's. So a
    /// cost stays here until it is final.
    holds: HashMap<StoredKey, Vec<Hold>>,
    /// How many requests each client has running under a limit on concurrency.
    slots: HashMap<StoredKey, u64>,
    swept: Option<Instant>,
}

/// The window may stay full after a block ends. The client is told the later of the two times, and
/// until then no refusal starts another block, so retries never move that time.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub ends: Instant,
    pub wait_ends: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Hold {
    pub since: Instant,
    pub cost: u64,
}

impl Clients {
    #[inline]
    pub fn apply_override(&self, key: &StoredKey, quota: &mut Quota) {
        if let Some(&limit) = self.overrides.get(&(*key, quota.window.seconds)) {
            (quota.limit, quota.is_overridden) = (Some(limit), true);
        }
    }

    pub fn set_override(&mut self, key: StoredKey, window: Window, limit: Option<u64>) {
        match limit {
            Some(limit) => self.overrides.insert((key, window.seconds), limit),
            None => self.overrides.remove(&(key, window.seconds)),
        };
    }

    pub fn block(&mut self, key: &StoredKey, now: Instant) -> Option<Block> {
        if self.swept.is_none_or(|swept| now >= swept + Duration::from_secs(1)) {
            self.blocks.retain(|_, block| now < block.wait_ends);
            self.blocks.shrink_to(self.blocks.len() * 2);
            self.swept = Some(now);
        }
        self.blocks.get(key).copied().filter(|block| now < block.wait_ends)
    }

    pub fn start_block(&mut self, key: StoredKey, block: Block) {
        self.blocks.insert(key, block);
    }

    /// The cost of the running requests that were admitted no further back than `reach`.
    #[inline]
    pub fn held(&self, key: &StoredKey, reach: impl FnOnce() -> Duration) -> u64 {
        self.holds.get(key).map_or(0, |holds| {
            let (now, reach) = (Instant::now(), reach());
            holds.iter().filter(|hold| now < hold.since + reach).map(|hold| hold.cost).sum()
        })
    }

    pub fn has_holds(&self, key: &StoredKey) -> bool {
        self.holds.contains_key(key)
    }

    pub fn hold(&mut self, key: StoredKey, hold: Hold) {
        self.holds.entry(key).or_default().push(hold);
    }

    pub fn release(&mut self, key: &StoredKey, hold: Hold) {
        let Some(holds) = self.holds.get_mut(key) else { return };
        if let Some(index) = holds.iter().position(|other| *other == hold) {
            holds.swap_remove(index);
        }
        if holds.is_empty() {
            self.holds.remove(key);
        }
    }

    pub fn slots(&self, key: &StoredKey) -> u64 {
        self.slots.get(key).copied().unwrap_or(0)
    }

    pub fn take_slot(&mut self, key: StoredKey) {
        *self.slots.entry(key).or_default() += 1;
    }

    pub fn free_slot(&mut self, key: &StoredKey) {
        match self.slots.get_mut(key) {
            Some(taken @ 2..) => *taken -= 1,
            _ => drop(self.slots.remove(key)),
        }
    }

    pub fn reset(&mut self, key: &StoredKey) {
        self.blocks.remove(key);
        self.holds.remove(key);
    }
}
