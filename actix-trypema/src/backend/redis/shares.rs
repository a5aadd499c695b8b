//! What `Hybrid` may spend in process, and what it has yet to tell Redis.
//!
//! Trypema's hybrid provider locks out a client that touches its limit, never frees a key, and
//! repeats or loses counts in a stall. So this stands in front of its Redis provider instead.
//!
//! Everything that goes to Redis for a key does so in that key's turn, after the key's unsent
//! counts. That makes one instance exact by itself.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use smallvec::SmallVec;
use tokio::sync::OwnedMutexGuard;
use trypema::TrypemaError;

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
struct Client {
    turn: Arc<tokio::sync::Mutex<()>>,
    shares: SmallVec<[Share; 1]>,
    queued: bool,
    /// Redis is deciding a request that the shares do not know of yet.
    deciding: bool,
}

struct Share {
    ledger: Arc<Ledger>,
    /// The usage that Redis last reported, and until when it is relied on.
    used: u64,
    fresh_until: Option<Instant>,
    unsent: u64,
    spent_at: Instant,
    /// What is on its way to Redis, and since when.
    sending: Option<(u64, Instant)>,
}

/// The sole right to talk to Redis about one key.
pub(super) struct Turn<'a> {
    shares: &'a Shares,
    key: StoredKey,
    _guard: OwnedMutexGuard<()>,
}

impl Client {
    fn share(&mut self, ledger: &Arc<Ledger>) -> &mut Share {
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

    fn learn(&mut self, used: u64, asked: Instant) {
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

    pub async fn turn(&self, key: StoredKey) -> Turn<'_> {
        let turn = self.with(&key, |client| Arc::clone(&client.turn));
        Turn { shares: self, key, _guard: turn.lock_owned().await }
    }

    /// Sends the unsent counts of a key that was taken off the queue.
    pub async fn sync(&self, key: StoredKey) -> Result<(), TrypemaError> {
        let turn = self.turn(key).await;
        self.with(&key, |client| client.queued = false);
        turn.send().await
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

    fn enqueue(&self, key: &StoredKey, client: &mut Client) {
        if !std::mem::replace(&mut client.queued, true) {
            lock(&self.queue).push(*key);
        }
    }

    fn with<T>(&self, key: &StoredKey, action: impl FnOnce(&mut Client) -> T) -> T {
        action(self.clients.lock(key).entry(*key).or_default())
    }
}

impl Turn<'_> {
    /// Sends the key's unsent counts, and learns its usage in return.
    pub async fn send(&self) -> Result<(), TrypemaError> {
        let ledgers: Vec<_> = self.with(|client| {
            let behind = client.shares.iter().filter(|share| share.unsent > 0);
            behind.map(|share| Arc::clone(&share.ledger)).collect()
        });
        for ledger in ledgers {
            let asked = Instant::now();
            let (amount, age) = self.with(|client| {
                let share = client.share(&ledger);
                share.sending = Some((share.unsent, asked));
                (std::mem::take(&mut share.unsent), asked.duration_since(share.spent_at))
            });
            let result = ledger.adjust(self.key.as_str(), amount.into(), age).await;
            self.with(|client| {
                let share = client.share(&ledger);
                share.sending = None;
                match &result {
                    Ok(used) => share.learn(*used, asked),
                    Err(error) => {
                        share.fresh_until = None;
                        // When only the reply may be lost, sending again could count twice.
                        share.unsent += if never_ran(error) { amount } else { 0 };
                        self.shares.enqueue(&self.key, client);
                    }
                }
            });
            result?;
        }
        Ok(())
    }

    /// Stops spending in process until the turn ends.
    pub fn hold(&self) {
        self.with(|client| client.deciding = true);
    }

    /// Takes the usage that Redis reported with a decision.
    pub fn learn(&self, ledgers: &[Arc<Ledger>], charge: &Charge, asked: Instant) {
        self.with(|client| {
            for (ledger, quota) in ledgers.iter().zip(charge.quotas()) {
                client.share(ledger).learn(quota.used, asked);
            }
        });
    }

    /// Stops relying on what Redis last reported.
    pub fn doubt(&self) {
        self.with(|client| client.shares.iter_mut().for_each(|share| share.fresh_until = None));
    }

    fn with<T>(&self, action: impl FnOnce(&mut Client) -> T) -> T {
        self.shares.with(&self.key, action)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.with(|client| client.deciding = false);
    }
}

fn never_ran(error: &TrypemaError) -> bool {
    matches!(error, TrypemaError::RedisError(error)
        if error.is_connection_refusal() || error.code().is_some())
}
