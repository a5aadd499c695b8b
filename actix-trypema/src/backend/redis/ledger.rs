//! One window and strategy in Redis. Trypema's provider decides; this is the only module that knows
//! the layout of its keys, which it needs for what the provider cannot do in one atomic step.

use std::{
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::try_join3;
use redis::Script;
use trypema::{
    RateLimitDecision, RateLimiterBuilder, TrypemaError,
    redis::{RedisKey, RedisRateLimiterProvider},
};

use super::link::Link;
use crate::{
    Strategy,
    backend::{
        Quota,
        settings::Settings,
        stripes::{lock, one_in},
    },
};

static SETTLE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("settle.lua")));
static SWEEP: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("sweep.lua")));

pub(super) struct Ledger {
    /// The provider, and which of the backend's connections it is on.
    provider: Mutex<(Arc<RedisRateLimiterProvider>, u64)>,
    pub settings: Settings,
    pub strategy: Strategy,
    link: Link,
    /// A client's keys are `head`, the client, `tail` and a suffix.
    head: String,
    tail: String,
    decisions: AtomicU32,
}

/// A client's standing, recounted from its buckets.
pub(super) struct Standing {
    /// What was admitted.
    pub used: u64,
    /// What was admitted or shed.
    pub offered: u64,
    /// Until the oldest bucket expires; before that nothing gets better.
    pub steady_for: Duration,
    /// Until `used` is down to the target, and what it is then.
    pub wait: Duration,
    pub used_after_waiting: u64,
}

/// Two windows on one prefix would corrupt each other's counts.
fn window_prefix(settings: &Settings, link: &Link) -> String {
    format!("{}.{}s", link.root(), settings.window.as_seconds())
}

/// Trypema's cleanup is off: it logs the text of Redis's errors, and dies with the runtime that
/// built the provider. [`Ledger::sweep`] does its job.
pub(super) fn provider(
    settings: &Settings,
    link: &Link,
) -> Result<Arc<RedisRateLimiterProvider>, TrypemaError> {
    let builder = RedisRateLimiterProvider::builder(link.connection.get())
        .prefix(RedisKey::new(window_prefix(settings, link))?);
    settings.apply(builder).disable_cleanup().build()
}

impl Ledger {
    pub fn new(settings: Settings, strategy: Strategy, link: &Link) -> Result<Self, TrypemaError> {
        let (_, generation) = link.connection.current();
        Ok(Self {
            provider: Mutex::new((provider(&settings, link)?, generation)),
            settings,
            strategy,
            link: link.clone(),
            head: format!("{}:", window_prefix(&settings, link)),
            tail: format!(":{}:", strategy.as_str()),
            decisions: AtomicU32::new(0),
        })
    }

    /// Asks Trypema in one round trip: the three calls share a connection, and are sent in order.
    pub async fn spend(
        &self,
        client: &RedisKey,
        quota: &mut Quota,
        cost: u64,
        wants_usage: bool,
    ) -> Result<RateLimitDecision, TrypemaError> {
        let rate = quota.rate();
        // A key keeps the first limit that Trypema saw for it, and any instance may have set that.
        // `set_rate_limit` would double Redis's work; a plain SET adds little.
        let mut set_limit = redis::cmd("SET");
        set_limit.arg(self.key(client.as_str(), "w")).arg(self.stored_limit(quota));
        set_limit.arg("EX").arg(quota.window);
        let (provider, mut connection) = (self.provider()?, self.link.connection.get());
        let set_limit = async { Ok(set_limit.exec_async(&mut connection).await?) };

        let decision = async {
            match self.strategy {
                Strategy::Absolute => provider.absolute().inc(client, &rate, cost).await,
                Strategy::Suppressed => provider.suppressed().inc(client, &rate, cost).await,
            }
        };

        // Below its limit, the absolute limiter drops expired buckets only on a read. A low limit
        // is reached before they add up.
        let is_absolute = self.strategy == Strategy::Absolute;
        let tidy =
            is_absolute && quota.limit > 256 && one_in(128, self.decisions.fetch_add(1, Relaxed));
        let used = async { if wants_usage || tidy { self.used(client).await } else { Ok(0) } };

        let ((), decision, used) = try_join3(set_limit, decision, used).await?;
        quota.used = used;
        // A read caches the suppression factor, and a 0 from below the limit would let a burst run
        // on to the hard limit.
        let is_unshed = matches!(
            decision,
            RateLimitDecision::Allowed
                | RateLimitDecision::Suppressed { suppression_factor: 0.0, .. }
        );
        if !is_absolute && is_unshed && used >= quota.capacity() {
            redis::cmd("DEL")
                .arg(self.key(client.as_str(), "sf"))
                .exec_async(&mut connection)
                .await?;
        }
        Ok(decision)
    }

    /// The limit as Trypema stores it; under suppression, the hard one.
    pub fn stored_limit(&self, quota: &Quota) -> f64 {
        let limit = self.settings.length().as_secs_f64() * quota.rate().as_per_second();
        match self.strategy {
            Strategy::Absolute => limit,
            Strategy::Suppressed => limit * self.settings.hard_limit_factor.as_multiplier(),
        }
    }

    async fn used(&self, client: &RedisKey) -> Result<u64, TrypemaError> {
        match self.strategy {
            Strategy::Absolute => self.provider()?.absolute().get(client).await,
            Strategy::Suppressed => {
                let counts = self.provider()?.suppressed().get(client).await?;
                Ok(counts.total.saturating_sub(counts.total_declined))
            }
        }
    }

    /// Mends what eviction broke, and tells how long until the client's usage is down to `target`.
    pub async fn audit(&self, client: &str, target: u64) -> Result<Standing, TrypemaError> {
        self.settle(client, 0, Duration::ZERO, target).await
    }

    /// Adds to, or takes from, what was admitted `age` ago, whatever the limit. Returns the usage.
    /// `set_if_preserve_history` needs a read first, and so would have instances retry in turns.
    pub async fn adjust(
        &self,
        client: &str,
        change: i128,
        age: Duration,
    ) -> Result<u64, TrypemaError> {
        Ok(self.settle(client, change, age, u64::MAX).await?.used)
    }

    async fn settle(
        &self,
        client: &str,
        change: i128,
        age: Duration,
        target: u64,
    ) -> Result<Standing, TrypemaError> {
        let mut call = SETTLE.key(&["h", "a", "t", "hd", "d"].map(|part| self.key(client, part)));
        call.key(self.clients_key()).arg(client);
        call.arg(self.settings.window.as_milliseconds());
        call.arg(self.settings.bucket().as_milliseconds());
        call.arg(change).arg(age.as_millis()).arg(target);
        let (used, offered, steady_for, wait, used_after_waiting) =
            call.invoke_async(&mut self.link.connection.get()).await?;
        Ok(Standing {
            used,
            offered,
            steady_for: Duration::from_millis(steady_for),
            wait: Duration::from_millis(wait),
            used_after_waiting,
        })
    }

    pub async fn forget(&self, client: &RedisKey) -> Result<(), TrypemaError> {
        match self.strategy {
            Strategy::Absolute => self.provider()?.absolute().delete(client).await?,
            Strategy::Suppressed => self.provider()?.suppressed().delete(client).await?,
        };
        Ok(())
    }

    /// Deletes idle clients, most of whose keys have no TTL.
    pub async fn sweep(self: Arc<Self>) -> Result<(), TrypemaError> {
        let mut call = SWEEP.key(self.clients_key());
        call.arg(self.settings.stale_after().as_millis()).arg(&self.head).arg(&self.tail);
        while call.invoke_async(&mut self.link.connection.get()).await? {}
        Ok(())
    }

    fn provider(&self) -> Result<Arc<RedisRateLimiterProvider>, TrypemaError> {
        let (_, generation) = self.link.connection.current();
        let mut current = lock(&self.provider);
        if current.1 != generation {
            *current = (provider(&self.settings, &self.link)?, generation);
        }
        Ok(Arc::clone(&current.0))
    }

    fn key(&self, client: &str, suffix: &str) -> String {
        [&self.head, client, &self.tail, suffix].concat()
    }

    fn clients_key(&self) -> String {
        format!("{}{}:active_entities", self.head, self.strategy.as_str())
    }
}
