use std::time::Duration;

use trypema::{
    BucketSize, HardLimitFactor, RateLimiterBuilder, SuppressionFactorCachePeriod, TrypemaError,
    WindowSize,
    local::{LocalRateLimiterBuilder, LocalRateLimiterProvider},
};

use crate::{
    clock::{Clock, nanos},
    error::ConfigError,
    record::Config,
};

const MAX_PREFIX: usize = 200;

/// A backend's settings. They apply to every window that it serves.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The window of the middleware's `rate`.
    pub(crate) window: WindowSize,
    pub(crate) clock: Clock,
    pub(super) bucket: Option<BucketSize>,
    pub(super) hard_limit_factor: HardLimitFactor,
    pub(super) factor_cache: SuppressionFactorCachePeriod,
    pub(super) stale_after: Duration,
    pub(super) cleanup_interval: Option<Duration>,
    pub(super) cleanup: bool,
    pub(super) max_clients: Option<usize>,
    pub(super) prefix: String,
    pub(super) sync_interval: Duration,
}

impl Settings {
    pub(super) fn new(window: WindowSize) -> Self {
        Self {
            window,
            clock: Clock::system(),
            bucket: None,
            hard_limit_factor: HardLimitFactor::default(),
            factor_cache: SuppressionFactorCachePeriod::default(),
            stale_after: Duration::ZERO,
            cleanup_interval: None,
            cleanup: true,
            max_clients: None,
            prefix: "actix-trypema".into(),
            sync_interval: Duration::from_millis(10),
        }
    }

    pub(super) fn default_window() -> WindowSize {
        WindowSize::minutes_or_panic(1)
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        ConfigError::check_duration("window", Duration::from_secs(self.window.as_seconds()))?;
        if self.prefix.len() > MAX_PREFIX {
            return Err(ConfigError::PrefixTooLong);
        }
        if self.max_clients == Some(0) {
            return Err(ConfigError::ZeroClients);
        }
        if u128::from(self.config(None).bucket_size(self.window.as_seconds()))
            > self.window.as_milliseconds()
        {
            let message = "bucket size must be less than or equal to window size";
            return Err(TrypemaError::InvalidBucketSize(message.into()).into());
        }
        let interval = self.cleanup_interval;
        interval.map_or(Ok(()), |length| ConfigError::check_duration("cleanup_interval", length))
    }

    /// What every key in a shared store starts with.
    pub(super) fn root(&self) -> String {
        format!("{}.v2:", self.prefix)
    }

    /// How its records are counted. `instance` is the caller's id in a store that instances share.
    pub(super) fn config(&self, instance: Option<u32>) -> Config {
        Config {
            window: self.window.as_seconds(),
            bucket_size: self.bucket.map(BucketSize::as_milliseconds),
            hard_limit_factor: self.hard_limit_factor.as_multiplier(),
            factor_lifetime: nanos(Duration::from_millis(self.factor_cache.as_milliseconds())),
            instance,
        }
    }

    /// Trypema's buckets are half as wide as ours, so that each of ours starts a new one there.
    pub(super) fn provider(&self, window: WindowSize) -> LocalRateLimiterBuilder {
        let half =
            (self.config(None).bucket_size(window.as_seconds().min(u32::MAX.into())) / 2).max(1);
        LocalRateLimiterProvider::builder()
            .window_size(window)
            .bucket_size(BucketSize::milliseconds_or_panic(half))
            .hard_limit_factor(self.hard_limit_factor)
            .suppression_factor_cache_period(self.factor_cache)
    }
}
