use std::{fmt, sync::Arc, time::Duration};

use trypema::{
    BucketSize, HardLimitFactor, RateLimiterBuilder, SuppressionFactorCachePeriod, TrypemaError,
    WindowSize,
};

use super::{Backend, settings::Settings};

/// How a backend makes a Trypema provider.
pub trait Buildable {
    type Provider;
    /// What the backend needs beyond [`Settings`].
    type Extra;

    fn build_provider(
        settings: &Settings,
        extra: &Self::Extra,
    ) -> Result<Arc<Self::Provider>, TrypemaError>;
}

/// The settings that a backend's `configured` constructor hands to your closure.
///
/// Its methods are those of [`trypema::RateLimiterBuilder`], so bring that trait into scope. The
/// constructor's window is applied last, and `stale_after` is never less than the window.
pub struct BackendBuilder<B: Backend> {
    pub(super) settings: Settings,
    pub(super) extra: B::Extra,
}

impl<B: Backend> BackendBuilder<B> {
    pub(super) fn configure(
        window: WindowSize,
        extra: B::Extra,
        configure: impl FnOnce(Self) -> Self,
    ) -> Self {
        configure(Self { settings: Settings::new(window), extra }).window_size(window)
    }
}

impl<B: Backend> RateLimiterBuilder for BackendBuilder<B> {
    type Provider = B::Provider;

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
        B::build_provider(&self.settings, &self.extra)
    }
}

impl<B: Backend> fmt::Debug for BackendBuilder<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}
