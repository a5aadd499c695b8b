use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use trypema::{WindowSize, local::LocalRateLimiterProvider};

use super::{clients::Namespace, counter::LocalCounter, window::LocalWindow, workers::PerServer};
use crate::{
    error::ConfigError,
    limit::{Rate, Strategy},
    store::{
        builder::{Backend, BackendBuilder},
        ceiling::Ceiling,
        counter::{Opened, Plan, Store},
        leases::{LeasedCounter, Leases},
        once_map::OnceMap,
        settings::Settings,
        stripes::Stripes,
    },
};

/// Counts in this process, exactly, across all of its workers.
///
/// Clones share their counts, and so do the backends that one server's workers build at one place in
/// `HttpServer::new`'s closure. Any other `Local` has counts of its own.
///
/// ```
/// use actix_trypema::{Local, Registry};
///
/// let registry = Registry::builder().backend("default", Local::default()).build()?;
/// # Ok::<_, actix_trypema::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Local {
    provider: Arc<LocalRateLimiterProvider>,
    state: Arc<State>,
}

struct State {
    settings: Settings,
    /// By window, in seconds.
    providers: OnceMap<u64, LocalRateLimiterProvider>,
    namespaces: OnceMap<Arc<str>, Namespace>,
    leases: OnceMap<Arc<str>, Leases>,
    /// Whether the provider has been handed out, and so must show only what was really spent.
    is_watched: AtomicBool,
}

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
        Self::with_settings(&BackendBuilder::configure(window, configure))
    }

    /// The Trypema provider of the backend's own window. Its keys are
    /// [`derived_key`](crate::derived_key)s. Read from it freely, but change a client through
    /// [`Client`](crate::Client), which takes the lock that keeps counts exact. From the first call
    /// on, the backend charges nothing in advance, which makes it slower for busy clients.
    #[must_use]
    pub fn provider(&self) -> &Arc<LocalRateLimiterProvider> {
        if !self.state.is_watched.swap(true, SeqCst) {
            self.state.leases.values().iter().for_each(|leases| leases.stop());
        }
        &self.provider
    }

    #[track_caller]
    pub(in crate::store) fn with_settings(settings: &Settings) -> Result<Self, ConfigError> {
        static STATES: PerServer<State> = PerServer::new();
        let state = STATES.get_or(settings, || {
            let (providers, namespaces, leases, is_watched) = Default::default();
            State { settings: settings.clone(), providers, namespaces, leases, is_watched }
        });
        let provider = state.provider(settings.window.as_seconds())?;
        Ok(Self { provider, state })
    }
}

impl State {
    fn provider(&self, seconds: u64) -> Result<Arc<LocalRateLimiterProvider>, ConfigError> {
        self.providers.get_or_try(seconds, || Ok(self.settings.for_window(seconds)?.provider()?))
    }
}

/// A backend whose own window is one minute.
impl Default for Local {
    #[track_caller]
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

impl Store for Local {
    fn window(&self) -> WindowSize {
        self.state.settings.window
    }

    fn id(&self) -> usize {
        Arc::as_ptr(&self.state).addr()
    }

    fn open(&self, plan: &Plan) -> Result<Opened, ConfigError> {
        let state = &self.state;
        let window = |rate: &Rate| {
            let hard_limit_factor = state.settings.hard_limit_factor.as_multiplier();
            // A period is a key of its own, whose counts must last until it ends.
            let seconds = rate.window.longest().as_secs() + u64::from(rate.window.is_calendar());
            let provider = state.provider(seconds)?;
            let (_, lease_lifetime) = state.settings.for_window(seconds)?.local_bucket();
            Ok(LocalWindow { provider, strategy: plan.strategy, hard_limit_factor, lease_lifetime })
        };
        let windows = plan.timed_rates().map(window).collect::<Result<_, ConfigError>>()?;
        let namespace = state.namespaces.get_or(Arc::clone(&plan.namespace), || Namespace {
            stripes: Stripes::default(),
            ceiling: Ceiling::new(state.settings.max_clients),
        });
        let leases = state.leases.get_or(Arc::clone(&plan.namespace), Leases::default);
        // Trypema cannot take a cost out of the load that the suppressed strategy has seen.
        let may_lease = plan.strategy == Strategy::Absolute && !state.is_watched.load(SeqCst);
        let counter = LocalCounter::new(plan.clone(), windows, namespace);
        Ok(LeasedCounter::open(counter, leases, plan, may_lease, Arc::<State>::clone(state)))
    }

    fn fallback(&self) -> Result<Arc<dyn Store>, ConfigError> {
        Ok(Arc::new(self.clone()))
    }
}
