//! The slots that this instance's running requests hold. A slot expires in Redis unless it is renewed,
//! so those of a killed instance come free.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{
    job::Job,
    router::Router,
    script::{Operation, ScriptPolicy},
};
use crate::{
    key::StoredKey,
    store::{counter::Limits, stripes::lock},
};

/// A quarter of a slot's lifetime, so that one outlives a few renewals that fail.
const RENEW_AFTER: Duration = Duration::from_secs(5);

pub(super) struct Slots {
    router: Arc<Router>,
    /// By id.
    held: Mutex<HashMap<u64, Held>>,
}

struct Held {
    policy: Arc<ScriptPolicy>,
    key: StoredKey,
    renewed: Instant,
    /// Whether Redis may know of it. One that a failure policy admitted is stored when it is renewed.
    is_stored: bool,
}

/// Dropping it frees the slot.
pub(super) struct Slot {
    pub id: u64,
    slots: Arc<Slots>,
}

impl Slots {
    pub fn new(router: Arc<Router>) -> Self {
        Self { router, held: Mutex::default() }
    }

    pub fn add(self: &Arc<Self>, policy: &Arc<ScriptPolicy>, key: StoredKey) -> Slot {
        let mut held = lock(&self.held);
        // The ids of a record's slots must add up to less than the script's largest total.
        let mut ids = std::iter::repeat_with(|| fastrand::u64(1..1 << 35));
        let id = ids.find(|id| !held.contains_key(id)).unwrap_or(1);
        held.insert(
            id,
            Held { policy: Arc::clone(policy), key, renewed: Instant::now(), is_stored: true },
        );
        Slot { id, slots: Arc::clone(self) }
    }

    pub fn renew(&self) {
        let now = Instant::now();
        // Under the lock, so that no renewal is queued behind the freeing of its slot.
        for (&id, held) in lock(&self.held).iter_mut() {
            if now >= held.renewed + RENEW_AFTER && self.submit(held, Operation::RenewSlot(id)) {
                (held.renewed, held.is_stored) = (now, true);
            }
        }
    }

    fn submit(&self, held: &Held, operation: Operation) -> bool {
        let (job, _) = Job::new(&held.policy, held.key, Limits::new(), operation, RENEW_AFTER);
        self.router.submit(job).is_ok()
    }
}

impl Slot {
    /// Notes that Redis did not take it.
    pub fn not_stored(self) -> Self {
        lock(&self.slots.held).entry(self.id).and_modify(|held| held.is_stored = false);
        self
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let held = lock(&self.slots.held).remove(&self.id);
        if let Some(held) = held.filter(|held| held.is_stored) {
            self.slots.submit(&held, Operation::FreeSlot(self.id));
        }
    }
}
