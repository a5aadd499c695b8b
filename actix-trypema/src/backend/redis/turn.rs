//! Everything that `Hybrid` sends to Redis for a key goes in that key's turn, after the key's unsent
//! counts. That makes one instance exact by itself.

use std::{sync::Arc, time::Instant};

use tokio::sync::OwnedMutexGuard;
use trypema::TrypemaError;

use super::{
    ledger::Ledger,
    shares::{Client, Shares},
};
use crate::{backend::Charge, stored_key::StoredKey};

/// The sole right to talk to Redis about one key.
pub(super) struct Turn<'a> {
    shares: &'a Shares,
    key: StoredKey,
    _guard: OwnedMutexGuard<()>,
}

impl<'a> Turn<'a> {
    pub async fn take(shares: &'a Shares, key: StoredKey) -> Self {
        let turn = shares.with(&key, |client| Arc::clone(&client.turn));
        Self { shares, key, _guard: turn.lock_owned().await }
    }

    /// Notes that the key was taken off the queue.
    pub fn dequeued(&self) {
        self.with(|client| client.queued = false);
    }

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
