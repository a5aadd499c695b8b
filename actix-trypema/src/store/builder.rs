use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use trypema::{
    BucketSize, HardLimitFactor, RateLimiterBuilder, SuppressionFactorCachePeriod, TrypemaError,
    WindowSize, local::LocalRateLimiterProvider,
};

use super::{settings::Settings, store::Store};

/// A place to count: [`Local`](crate::Local), [`Custom`](crate::Custom) and, with their features, `Redis`,
/// `Hybrid`, `Postgres` and `Sqlite`.
/// Clones share their counts. The trait is sealed.
///
/// ```
/// use actix_trypema::{Backend, ConfigError, Registry};
///
/// fn registry(backend: impl Backend) -> Result<Registry, ConfigError> {
///     Registry::builder().backend("default", backend).build()
/// }
/// ```
pub trait Backend: Into<AnyBackend> + Clone + Send + Sync + 'static {}

/// A backend of any kind. Users cannot name it, which is what seals [`Backend`].
#[derive(Clone)]
pub struct AnyBackend(pub(crate) Arc<dyn Store>);

impl Backend for AnyBackend {}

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
    #[cfg(feature = "redis")]
    pub(super) access: super::redis::Access,
    backend: PhantomData<B>,
}

impl<B: Backend> BackendBuilder<B> {
    /// How many clients of a namespace this process keeps in memory. To make room past that, it
    /// forgets one of the latest that has little to lose. It takes the place of the default bounds,
    /// which are 1,000,000 a namespace and about 400 MB in all. It does not bound what a shared backend stores.
    #[must_use]
    pub fn max_clients(mut self, value: usize) -> Self {
        self.settings.max_clients = Some(value);
        self
    }

    pub(super) fn configure(window: WindowSize, configure: impl FnOnce(Self) -> Self) -> Self {
        let builder = Self {
            settings: Settings::new(window),
            #[cfg(feature = "redis")]
            access: super::redis::Access::default(),
            backend: PhantomData,
        };
        configure(builder).window_size(window)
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
        let Settings { window, stale_after, cleanup_interval, cleanup, .. } = self.settings;
        // Trypema forgets an idle key after `stale_after`, even if it still has counts.
        let length = Duration::from_secs(window.as_seconds());
        (self.settings.provider(window))
            .stale_after(stale_after.max(length.saturating_add(Duration::from_secs(1))))
            .cleanup_interval(cleanup_interval.unwrap_or(length.min(Duration::from_secs(30))))
            .cleanup_enabled(cleanup)
            .build()
    }
}

impl<B: Backend> fmt::Debug for BackendBuilder<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}
