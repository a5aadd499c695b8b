use std::{fmt, sync::Arc};

use trypema::{WindowSize, local::LocalRateLimiterProvider};

use super::workers::Counts;
use crate::{
    clock::{Clock, TestClock},
    error::ConfigError,
    store::{
        builder::{AnyBackend, Backend, BackendBuilder},
        settings::Settings,
        store::Store,
    },
};

/// Counts in this process, exactly, across all of its workers.
///
/// Clones share their counts, and so do the backends that one server's workers build at one place in
/// `HttpServer::new`'s closure. Any other `Local`, such as one made in a handler, has counts of its own.
///
/// ```
/// use actix_trypema::{Local, Registry};
///
/// let registry = Registry::builder().backend("default", Local::default()).build()?;
/// # Ok::<_, actix_trypema::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Local(Counts);

impl Local {
    /// A backend whose own window, the one that the middleware uses, is `window`.
    ///
    /// # Errors
    ///
    /// If the window is longer than 3650 days.
    #[track_caller]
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
    #[track_caller]
    pub fn configured(
        window: WindowSize,
        configure: impl FnOnce(BackendBuilder<Self>) -> BackendBuilder<Self>,
    ) -> Result<Self, ConfigError> {
        let settings = BackendBuilder::configure(window, configure).settings;
        settings.check()?;
        Ok(Self(Counts::new(settings)))
    }

    /// A backend for tests, whose time is the clock's. It cannot serve the suppressed strategy,
    /// because Trypema sheds by a clock of its own.
    #[must_use]
    #[track_caller]
    pub fn with_clock(clock: TestClock) -> Self {
        let settings = Settings::new(Settings::default_window());
        Self(Counts::new(Settings { clock: Clock::Test(clock), ..settings }))
    }

    /// The Trypema provider of the backend's own window. Its keys are
    /// [`derived_key`](crate::derived_key)s. Read from it freely, but change a client through
    /// [`Client`](crate::Client), which takes the lock that keeps counts exact.
    ///
    /// From the first call on, the provider is told of each cost at once, which is slower for busy
    /// clients. It lacks the windows whose time buckets had to be taken out of it, to amend a cost or
    /// to find a wait. [`Client::usage`](crate::Client::usage) has everything.
    #[must_use]
    pub fn provider(&self) -> &Arc<LocalRateLimiterProvider> {
        self.0.current().watch()
    }
}

impl BackendBuilder<Local> {
    /// The clock of [`Local::with_clock`], for a test that needs other settings too.
    #[must_use]
    pub fn clock(mut self, clock: TestClock) -> Self {
        self.settings.clock = Clock::Test(clock);
        self
    }
}

/// A backend whose own window is one minute.
impl Default for Local {
    #[track_caller]
    fn default() -> Self {
        Self(Counts::new(Settings::new(Settings::default_window())))
    }
}

impl fmt::Debug for Local {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Local").field(self.0.current().settings()).finish()
    }
}

impl Backend for Local {}

impl From<Local> for AnyBackend {
    fn from(local: Local) -> Self {
        Self(local.0.into_store())
    }
}
