//! Counting in this process.

mod blocks;
mod counter;
mod lane;

use std::{fmt, sync::Arc};

use trypema::{RateLimiterBuilder, TrypemaError, WindowSize, local::LocalRateLimiterProvider};

use self::{
    counter::{LocalCounter, Stripe},
    lane::{Lane, SoleLimit},
};
use super::{
    Backend, BackendBuilder, Counter, Overrides, Plan, Quota, Store, builder::Buildable,
    memo::Memo, settings::Settings, stripes::Stripes,
};
use crate::ConfigError;

/// Counts in this process, exactly, across all of its workers.
///
/// Build it outside `HttpServer::new`'s closure and clone it in: each `Local` has its own counts.
#[derive(Clone)]
pub struct Local {
    provider: Arc<LocalRateLimiterProvider>,
    state: Arc<State>,
}

struct State {
    settings: Settings,
    providers: Memo<u64, LocalRateLimiterProvider>,
    sole_limits: Memo<(Arc<str>, u64), SoleLimit>,
    stripes: Stripes<Stripe>,
    overrides: Overrides,
}

impl Local {
    /// A backend whose own window, the one that the middleware uses, is `window`.
    ///
    /// # Errors
    ///
    /// If the window is longer than 3650 days.
    pub fn new(window: WindowSize) -> Result<Self, ConfigError> {
        Self::configured(window, |builder| builder)
    }

    /// As [`new`](Self::new), with settings that apply to every window the backend serves.
    ///
    /// ```
    /// use actix_trypema::Local;
    /// use actix_trypema::trypema::{HardLimitFactor, RateLimiterBuilder, WindowSize};
    ///
    /// let backend = Local::configured(WindowSize::minutes_or_panic(1), |builder| {
    ///     builder.hard_limit_factor(HardLimitFactor::new_or_panic(1.5))
    /// })?;
    /// # Ok::<_, actix_trypema::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the window is too long, or Trypema refuses a setting.
    pub fn configured(
        window: WindowSize,
        configure: impl FnOnce(BackendBuilder<Self>) -> BackendBuilder<Self>,
    ) -> Result<Self, ConfigError> {
        Self::with_settings(BackendBuilder::configure(window, (), configure).settings)
    }

    /// The Trypema provider of the backend's own window. Its keys are
    /// [`derived_key`](crate::derived_key)s. Read from it freely, but change a client through
    /// [`Client`](crate::Client), which takes the lock that keeps counts exact.
    #[must_use]
    pub fn provider(&self) -> &Arc<LocalRateLimiterProvider> {
        &self.provider
    }

    pub(super) fn with_settings(settings: Settings) -> Result<Self, ConfigError> {
        let state = State {
            settings,
            providers: Memo::default(),
            sole_limits: Memo::default(),
            stripes: Stripes::default(),
            overrides: Overrides::default(),
        };
        let provider = state.provider(settings.window.as_seconds())?;
        Ok(Self { provider, state: Arc::new(state) })
    }
}

impl State {
    fn provider(&self, window: u64) -> Result<Arc<LocalRateLimiterProvider>, ConfigError> {
        self.providers.get_or_try(window, || {
            Ok(Local::build_provider(&self.settings.for_window(window)?, &())?)
        })
    }
}

/// A backend whose own window is one minute.
impl Default for Local {
    fn default() -> Self {
        Self::new(Settings::default_window()).expect("the default settings are valid")
    }
}

impl fmt::Debug for Local {
    // The provider's `Debug` would print every client.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Local").field(&self.state.settings).finish()
    }
}

impl Backend for Local {}

impl Buildable for Local {
    type Provider = LocalRateLimiterProvider;
    type Extra = ();

    fn build_provider(settings: &Settings, (): &()) -> Result<Arc<Self::Provider>, TrypemaError> {
        settings.apply(LocalRateLimiterProvider::builder()).build()
    }
}

impl Store for Local {
    fn window(&self) -> WindowSize {
        self.state.settings.window
    }

    fn open(&self, plan: &Plan) -> Result<Box<dyn Counter>, ConfigError> {
        let lane = |quota: &Quota| -> Result<Lane, ConfigError> {
            let window = quota.window;
            Ok(Lane {
                provider: self.state.provider(window)?,
                settings: self.state.settings.for_window(window)?,
                strategy: plan.strategy,
                usual: (quota.limit, quota.rate()),
                sole_limit: self.state.sole_limits.get((Arc::clone(&plan.namespace), window)),
            })
        };
        Ok(Box::new(LocalCounter {
            state: Arc::clone(&self.state),
            lanes: plan.quotas.iter().map(lane).collect::<Result<_, _>>()?,
            block_for: plan.block_for,
        }))
    }

    fn fallback(&self) -> Result<Local, ConfigError> {
        Ok(self.clone())
    }
}
