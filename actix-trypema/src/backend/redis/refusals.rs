//! Recent refusals, repeated in process so that a flood stays off Redis.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::{
    backend::{Charge, Refusal, stripes::Stripes},
    stored_key::StoredKey,
};

/// With 64 stripes, 65,536 clients. Beyond that, refusals go to Redis until there is room again.
const CLIENTS_PER_STRIPE: usize = 1024;

#[derive(Default)]
pub(super) struct Refusals(Stripes<HashMap<StoredKey, Vec<Remembered>>>);

/// A refusal, and when Redis is sure to give it again.
pub(super) struct Remembered {
    /// Limiters that share a key may differ in windows, strategy or blocking.
    pub counter: u64,
    pub refusal: Refusal,
    pub cost: u64,
    /// The limit that refused, or `None` for a block, which refuses under any.
    pub limit: Option<u64>,
    /// The highest cost that might be admitted.
    pub room: u64,
    /// When the answer arrived, which the wait counts from.
    pub answered: Instant,
    pub expires: Instant,
}

impl Refusals {
    pub fn recall(&self, counter: u64, charge: &Charge) -> Option<Refusal> {
        let key = &charge.key;
        let stripe = self.0.lock(key);
        let known = stripe.get(key)?.iter().find(|known| known.counter == counter)?;
        let quota = charge.quotas()[known.refusal.quota];
        let now = Instant::now();
        let holds = now < known.expires
            && charge.amount() > known.room
            && known.limit.is_none_or(|limit| limit == quota.limit);
        holds.then(|| {
            let mut refusal = known.refusal;
            // The wait was worked out for the remembered cost; for more, only the window is safe.
            let freed = refusal.remaining_after_waiting.unwrap_or(known.cost);
            if refusal.wait.is_some() && charge.amount() > freed {
                refusal.wait = refusal.wait.max(Some(Duration::from_secs(quota.window)));
                refusal.remaining_after_waiting = Some(quota.limit);
            }
            refusal.wait = refusal.wait.map(|wait| wait.saturating_sub(now - known.answered));
            refusal
        })
    }

    pub fn remember(&self, key: &StoredKey, refusal: Remembered) {
        let mut stripe = self.0.lock(key);
        if stripe.len() < CLIENTS_PER_STRIPE || stripe.contains_key(key) {
            let known = stripe.entry(*key).or_insert_with(|| Vec::with_capacity(1));
            known.retain(|known| known.counter != refusal.counter);
            known.push(refusal);
        }
    }

    pub fn forget(&self, key: &StoredKey) {
        self.0.lock(key).remove(key);
    }

    pub fn sweep(&self) {
        let now = Instant::now();
        for mut stripe in self.0.each() {
            stripe.retain(|_, known| known.iter().any(|known| now < known.expires));
            let kept = stripe.len();
            stripe.shrink_to(kept * 2);
        }
    }
}
