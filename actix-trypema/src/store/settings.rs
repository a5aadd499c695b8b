use std::{sync::Arc, time::Duration};

use trypema::{
    BucketSize, HardLimitFactor, RateLimiterBuilder, SuppressionFactorCachePeriod, TrypemaError,
    WindowSize, local::LocalRateLimiterProvider,
};

use crate::error::ConfigError;

/// A backend's settings, kept because Trypema's builders cannot be read back and each window needs
/// a provider of its own.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub(super) window: WindowSize,
    pub(super) bucket: Option<BucketSize>,
    pub(super) hard_limit_factor: HardLimitFactor,
    pub(super) factor_cache: SuppressionFactorCachePeriod,
    pub(super) stale_after: Duration,
    pub(super) cleanup_interval: Option<Duration>,
    pub(super) cleanup: bool,
    pub(super) max_clients: usize,
    #[cfg(feature = "redis")]
    pub(super) prefix: String,
    #[cfg(feature = "redis")]
    pub(super) sync_interval: trypema::hybrid::SyncInterval,
}

impl Settings {
    pub(super) fn new(window: WindowSize) -> Self {
        Self {
            window,
            bucket: None,
            hard_limit_factor: HardLimitFactor::default(),
            factor_cache: SuppressionFactorCachePeriod::default(),
            stale_after: Duration::ZERO,
            cleanup_interval: None,
            cleanup: true,
            max_clients: 1_000_000,
            #[cfg(feature = "redis")]
            prefix: "actix-trypema".into(),
            #[cfg(feature = "redis")]
            sync_interval: trypema::hybrid::SyncInterval::default(),
        }
    }

    pub(super) fn default_window() -> WindowSize {
        WindowSize::minutes_or_panic(1)
    }

    pub(super) fn for_window(&self, seconds: u64) -> Result<Self, ConfigError> {
        ConfigError::check_duration("window", Duration::from_secs(seconds))?;
        if self.max_clients == 0 {
            return Err(ConfigError::ZeroClients);
        }
        let mut settings = Self { window: WindowSize::seconds(seconds)?, ..self.clone() };
        // A bucket that suits the backend's own window may be too coarse for this one.
        if settings.window != self.window {
            let coarsest = Self::new(settings.window).bucket();
            settings.bucket = self.bucket.filter(|bucket| *bucket < coarsest);
        }
        if u128::from(settings.bucket().as_milliseconds()) > settings.window.as_milliseconds() {
            let message = "bucket size must be less than or equal to window size";
            return Err(TrypemaError::InvalidBucketSize(message.into()).into());
        }
        Ok(settings)
    }

    pub(super) fn length(&self) -> Duration {
        Duration::from_secs(self.window.as_seconds())
    }

    /// A bucket expires by its first request's time, so its later requests leave the window early.
    /// The default bounds that at 1% of the window.
    /// Trypema keeps a bucket open for a millisecond longer than its size.
    pub(super) fn bucket(&self) -> BucketSize {
        let one_percent = self.window.as_seconds().saturating_mul(10);
        self.bucket.unwrap_or_else(|| BucketSize::milliseconds_or_panic(one_percent - 1))
    }

    /// In process, half of that time goes to Trypema's buckets, whose age it does not tell, and half
    /// to leases. Returns the bucket's size and a lease's lifetime.
    pub(super) fn local_bucket(&self) -> (BucketSize, Duration) {
        let whole = self.bucket().as_milliseconds();
        let half = (whole / 2).max(1);
        (BucketSize::milliseconds_or_panic(half), Duration::from_millis(whole - half))
    }

    /// Cleanup forgets an idle key whatever its window, which would turn 5 an hour into 5 per
    /// `stale_after`.
    fn stale_after(&self) -> Duration {
        self.stale_after.max(self.length().saturating_add(Duration::from_secs(1)))
    }

    fn cleanup_interval(&self) -> Duration {
        self.cleanup_interval.unwrap_or(self.length().min(Duration::from_secs(30)))
    }

    pub(super) fn provider(&self) -> Result<Arc<LocalRateLimiterProvider>, TrypemaError> {
        LocalRateLimiterProvider::builder()
            .window_size(self.window)
            .bucket_size(self.local_bucket().0)
            .hard_limit_factor(self.hard_limit_factor)
            .suppression_factor_cache_period(self.factor_cache)
            .stale_after(self.stale_after())
            .cleanup_interval(self.cleanup_interval())
            .cleanup_enabled(self.cleanup)
            .build()
    }
}
