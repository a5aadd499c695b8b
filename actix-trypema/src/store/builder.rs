use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use trypema::{
    BucketSize, HardLimitFactor, RateLimiterBuilder, SuppressionFactorCachePeriod, TrypemaError,
    WindowSize, local::LocalRateLimiterProvider,
};

use super::{counter::Store, settings::Settings};

/// A place to count: [`Local`](crate::Local) and, with the feature `redis`, `Redis` and `Hybrid`.
/// Clones share their counts. The trait is sealed.
///
/// ```
/// use actix_trypema::{Backend, ConfigError, Registry};
///
/// fn registry(backend: impl Backend) -> Result<Registry, ConfigError> {
///     Registry::builder().backend("default", backend).build()
/// }
/// ```
pub trait Backend: Store + Clone + 'static {}

/// The settings that a backend's `configured` constructor hands to your closure.
///
/// Its methods are those of [`trypema::RateLimiterBuilder`], so bring that trait into scope. The
/// constructor's window is applied last, and `stale_after` is never less than the window.
///
/// ```
/// use actix_trypema::{Local, trypema::WindowSize};
///
/// let backend = Local::configured(WindowSize::minutes(1)?, |builder| builder.max_clients(50_000))?;
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
pub struct BackendBuilder<B: Backend> {
    pub(super) settings: Settings,
    backend: PhantomData<B>,
}

impl<B: Backend> BackendBuilder<B> {
    /// How many clients a namespace tracks one by one. Past that, new ones share 4,096 budgets, so a
    /// flood of invented keys takes no more memory. The default is 1,000,000.
    #[must_use]
    pub fn max_clients(mut self, value: usize) -> Self {
        self.settings.max_clients = value;
        self
    }

    pub(super) fn configure(window: WindowSize, configure: impl FnOnce(Self) -> Self) -> Settings {
        let builder = Self { settings: Settings::new(window), backend: PhantomData };
        configure(builder).window_size(window).settings
    }
}

impl<B: Backend> RateLimiterBuilder for BackendBuilder<B> {
    type Provider = LocalRateLimiterProvider;

    fn window_size(mut self, value: WindowSize) -> Self {
        self.settings.window = value;
        self
    }

    fn bucket_size(mut self, value: BucketSize) -> Self {
        self.settings.bucket = Some(value);
        self
    }

    fn hard_limit_factor(mut self, value: HardLimitFactor) -> Self {
        self.settings.hard_limit_factor = value;
        self
    }

    fn suppression_factor_cache_period(mut self, value: SuppressionFactorCachePeriod) -> Self {
        self.settings.factor_cache = value;
        self
    }

    fn stale_after(mut self, value: Duration) -> Self {
        self.settings.stale_after = value;
        self
    }

    fn cleanup_interval(mut self, value: Duration) -> Self {
        self.settings.cleanup_interval = Some(value);
        self
    }

    fn cleanup_enabled(mut self, enabled: bool) -> Self {
        self.settings.cleanup = enabled;
        self
    }

    fn build(self) -> Result<Arc<Self::Provider>, TrypemaError> {
        self.settings.provider()
    }
}

impl<B: Backend> fmt::Debug for BackendBuilder<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}
