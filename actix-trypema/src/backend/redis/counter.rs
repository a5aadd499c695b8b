//! A limiter's door to Redis: what is answered at once, and what is sent to the background thread.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use trypema::{TrypemaError, redis::RedisKey};

use super::{
    background::Call,
    blocks,
    breaker::Breaker,
    decision::{Decider, give_back},
    remote::Remote,
    sync::Syncer,
    turn::Turn,
};
use crate::{
    BackendFailure, ConfigError,
    backend::{Answer, Charge, Counter, Overrides, Plan, Reply, Verdict, block::Block},
};

/// No request waits on these calls, so they get more time than `backend_timeout`.
const MANAGEMENT_WAIT: Duration = Duration::from_secs(2);

pub(super) struct RedisCounter {
    _syncer: Option<Arc<Syncer>>,
    decider: Arc<Decider>,
    breaker: Arc<Breaker>,
}

impl RedisCounter {
    pub fn open(
        remote: &Arc<Remote>,
        syncer: Option<Arc<Syncer>>,
        plan: &Plan,
    ) -> Result<Box<dyn Counter>, ConfigError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let ledgers = plan.quotas.iter().map(|quota| remote.ledger(quota.window, plan.strategy));
        let decider = Arc::new(Decider {
            id: NEXT_ID.fetch_add(1, Relaxed),
            plan: plan.clone(),
            remote: Arc::clone(remote),
            ledgers: ledgers.collect::<Result<_, _>>()?,
            shares: syncer.as_ref().map(|syncer| Arc::clone(&syncer.shares)),
        });
        Ok(Box::new(Self { _syncer: syncer, decider, breaker: remote.breakers.get(plan.timeout) }))
    }

    fn call<T, F>(&self, timeout: Duration, work: impl FnOnce(Arc<Decider>) -> F) -> Reply<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, TrypemaError>> + Send + 'static,
    {
        self.decider.remote.background.call(timeout, work(Arc::clone(&self.decider)))
    }
}

impl Counter for RedisCounter {
    fn overrides(&self) -> &Overrides {
        &self.decider.remote.overrides.copy
    }

    fn decide(&self, charge: &mut Charge) -> Answer {
        let probe = match self.breaker.pass() {
            Ok(probe) => probe,
            Err(failure) => return Answer::Failed(failure),
        };
        if probe.is_none()
            && let Some(verdict) = self.decider.in_process(charge)
        {
            return Answer::Now(verdict);
        }

        let (call, reply) = Call::new(self.decider.plan.timeout);
        let (decider, breaker) = (Arc::clone(&self.decider), Arc::clone(&self.breaker));
        let charge = *charge;
        self.decider.remote.background.0.spawn(async move {
            let work = decider.decide(charge, call.deadline.into_std());
            let observe = |failure: Option<&BackendFailure>| {
                breaker.record(failure);
                if let Some(BackendFailure::Error(error)) = failure {
                    decider.remote.link.connection.note(error);
                }
            };
            let late = call.run(work, observe).await;
            // The failure policy has answered this request, perhaps with a 503.
            if let Some((charge, Verdict::Admitted { .. })) = late {
                let _ = give_back(&decider.ledgers, &charge, Duration::ZERO).await;
                decider.remote.refusals.forget(&charge.key);
            }
            drop(probe);
        });
        Answer::Later(reply)
    }

    fn give_back(&self, charge: &Charge, age: Duration) -> Reply<()> {
        let charge = *charge;
        let wait = if self.breaker.is_open() { Duration::ZERO } else { self.decider.plan.timeout };
        self.call(wait, |decider| async move {
            give_back(&decider.ledgers, &charge, age).await?;
            decider.remote.refusals.forget(&charge.key);
            Ok(())
        })
    }

    fn admitted_anyway(&self, charge: &Charge) {
        if let Some(shares) = &self.decider.shares {
            shares.owe(&self.decider.ledgers, charge);
        }
    }

    fn breaker_is_open(&self) -> Option<bool> {
        Some(self.breaker.is_open())
    }

    fn inspect(&self, mut charge: Charge) -> Reply<(Charge, Option<Duration>)> {
        self.call(MANAGEMENT_WAIT, |decider| async move {
            let _turn = caught_up(&decider, &charge).await?;
            decider.remote.overrides.refresh().await?;
            let (key, quotas) = charge.parts();
            for (ledger, quota) in decider.ledgers.iter().zip(quotas) {
                quota.used = ledger.audit(key.as_str(), u64::MAX).await?.used;
            }
            let block = blocks::get(&decider.remote.link, key.as_str()).await?;
            Ok((charge, block.and_then(Block::left)))
        })
    }

    fn reset(&self, charge: Charge) -> Reply<()> {
        self.call(MANAGEMENT_WAIT, |decider| async move {
            let turn = caught_up(&decider, &charge).await?;
            let key = charge.key.as_str();
            for ledger in &decider.ledgers {
                ledger.forget(&RedisKey::try_from(key)?).await?;
            }
            blocks::remove(&decider.remote.link, key).await?;
            decider.remote.refusals.forget(&charge.key);
            turn.inspect(Turn::doubt);
            Ok(())
        })
    }

    fn set_override(&self, key: &str, window: u64, limit: Option<u64>) -> Reply<()> {
        let key = key.to_owned();
        self.call(MANAGEMENT_WAIT, |decider| async move {
            decider.remote.overrides.set(&key, window, limit).await
        })
    }
}

/// On `Hybrid`, the key's turn, once Redis has all of this instance's counts for it.
async fn caught_up<'a>(
    decider: &'a Decider,
    charge: &Charge,
) -> Result<Option<Turn<'a>>, TrypemaError> {
    let Some(shares) = &decider.shares else { return Ok(None) };
    let turn = Turn::take(shares, charge.key).await;
    turn.send().await?;
    Ok(Some(turn))
}
