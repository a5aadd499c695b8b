//! What `Hybrid` may spend in process, and what it has yet to tell Redis.
//!
//! Trypema's hybrid provider locks out a client that touches its limit, never frees a key, and
//! repeats or loses counts in a stall. So this stands in front of its Redis provider instead.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::ledger::Ledger;
use crate::{
    backend::{
        Charge,
        stripes::{Stripes, lock},
    },
    stored_key::StoredKey,
};

/// How long a reading from Redis is relied on, and so how soon a reset elsewhere is noticed.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// With 64 stripes, an outage is remembered for about 130,000 clients.
const DEBTORS_PER_STRIPE: usize = 2048;

#[derive(Default)]
pub(super) struct Shares {
    clients: Stripes<HashMap<StoredKey, Client>>,
    /// The clients that have unsent counts.
    pub queue: Mutex<Vec<StoredKey>>,
}

#[derive(Default)]
pub(super) struct Client {
    pub turn: Arc<tokio::sync::Mutex<()>>,
    pub shares: SmallVec<[Share; 1]>,
    pub queued: bool,
    /// Redis is deciding a request that the shares do not know of yet.
    pub deciding: bool,
}

pub(super) struct Share {
    pub ledger: Arc<Ledger>,
    /// The usage that Redis last reported, and until when it is relied on.
    used: u64,
    pub fresh_until: Option<Instant>,
    pub unsent: u64,
    pub spent_at: Instant,
    /// What is on its way to Redis, and since when.
    pub sending: Option<(u64, Instant)>,
}

impl Client {
    pub fn share(&mut self, ledger: &Arc<Ledger>) -> &mut Share {
        let found = self.shares.iter().position(|share| Arc::ptr_eq(&share.ledger, ledger));
        let index = found.unwrap_or_else(|| {
            let (ledger, now) = (Arc::clone(ledger), Instant::now());
            let share = Share {
                ledger,
                used: 0,
                fresh_until: None,
                unsent: 0,
                spent_at: now,
                sending: None,
            };
            self.shares.push(share);
            self.shares.len() - 1
        });
        &mut self.shares[index]
    }
}

impl Share {
    fn unconfirmed(&self) -> u64 {
        self.unsent + self.sending.map_or(0, |(amount, _)| amount)
    }

    fn drop_expired(&mut self, now: Instant) {
        if now > self.spent_at + self.ledger.settings.length() {
            self.unsent = 0;
        }
    }

    pub fn learn(&mut self, used: u64, asked: Instant) {
        (self.used, self.fresh_until) = (used, Some(asked + FRESH_FOR));
    }

    fn is_fresh(&self, now: Instant) -> bool {
        self.fresh_until.is_some_and(|until| now < until)
    }
}

impl Shares {
    /// Admits the charge in process, if it is within half of what was left in every window.
    pub fn spend(&self, ledgers: &[Arc<Ledger>], charge: &mut Charge, timeout: Duration) -> bool {
        let cost = charge.amount();
        let (key, quotas) = charge.parts();
        let mut stripe = self.clients.lock(key);
        let Some(client) = stripe.get_mut(key).filter(|client| !client.deciding) else {
            return false;
        };
        let now = Instant::now();
        for (ledger, quota) in ledgers.iter().zip(quotas) {
            let share = client.share(ledger);
            let allowance = quota.capacity().saturating_sub(share.used).div_ceil(2);
            let stalled = share.sending.is_some_and(|(_, sent)| now > sent + timeout);
            if !share.is_fresh(now) || stalled || share.unconfirmed() + cost > allowance {
                return false;
            }
            quota.used = share.used + share.unconfirmed() + cost;
        }
        for ledger in ledgers {
            let share = client.share(ledger);
            share.unsent += cost;
            share.spent_at = now;
        }
        self.enqueue(key, client);
        true
    }

    /// Counts a request that was admitted during a failure, to tell Redis when it is back. The
    /// debt is dated by its first request, so it never outlives what the client really used.
    pub fn owe(&self, ledgers: &[Arc<Ledger>], charge: &Charge) {
        let key = &charge.key;
        let mut stripe = self.clients.lock(key);
        if !stripe.contains_key(key) && stripe.len() < DEBTORS_PER_STRIPE {
            stripe.insert(*key, Client::default());
        }
        let Some(client) = stripe.get_mut(key) else { return };
        let now = Instant::now();
        for (ledger, quota) in ledgers.iter().zip(charge.quotas()) {
            let share = client.share(ledger);
            share.drop_expired(now);
            if share.unsent == 0 {
                share.spent_at = now;
            }
            share.unsent = (share.unsent + charge.amount()).min(quota.capacity());
        }
        self.enqueue(&charge.key, client);
    }

    /// Whether Redis lately reported the client at its limit, so that there is nothing to share.
    pub fn is_used_up(&self, ledgers: &[Arc<Ledger>], charge: &Charge) -> bool {
        let now = Instant::now();
        self.with(&charge.key, |client| {
            ledgers.iter().zip(charge.quotas()).any(|(ledger, quota)| {
                let share = client.share(ledger);
                share.is_fresh(now) && share.used >= quota.capacity()
            })
        })
    }

    /// Every client that Redis has not heard all about.
    pub fn unconfirmed(&self) -> Vec<StoredKey> {
        let mut keys = Vec::new();
        for stripe in self.clients.each() {
            let behind = |client: &Client| client.shares.iter().any(|s| s.unconfirmed() > 0);
            let clients = stripe.iter().filter(|(_, client)| behind(client));
            keys.extend(clients.map(|(key, _)| *key));
        }
        keys
    }

    /// Frees the clients that there is nothing left to know about.
    pub fn sweep(&self) {
        let now = Instant::now();
        for mut stripe in self.clients.each() {
            stripe.retain(|_, client| {
                let in_use = client.queued || Arc::strong_count(&client.turn) > 1;
                in_use || client.shares.iter().any(|share| share.is_fresh(now))
            });
            let kept = stripe.len();
            stripe.shrink_to(kept * 2);
        }
    }

    pub fn enqueue(&self, key: &StoredKey, client: &mut Client) {
        if !std::mem::replace(&mut client.queued, true) {
            lock(&self.queue).push(*key);
        }
    }

    pub fn with<T>(&self, key: &StoredKey, action: impl FnOnce(&mut Client) -> T) -> T {
        action(self.clients.lock(key).entry(*key).or_default())
    }
}
