//! What the clones and limiters of one Redis-based backend share.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use redis::ErrorKind;
use trypema::{TrypemaError, WindowSize, redis::RedisRateLimiterProvider};

use super::{
    background::Background, breaker::Breaker, connection::Connection, ledger::Ledger, link::Link,
    overrides::StoredOverrides, refusals::Refusals,
};
use crate::{
    Backend, BackendBuilder, BackendFailure, ConfigError, Local, Strategy,
    backend::{memo::Memo, settings::Settings},
};

/// How often overrides are polled and memory is freed. The poll also renews a lost connection, so
/// that the first request after Redis's return finds a working one.
pub(super) const UPKEEP: Duration = Duration::from_millis(250);
const START_UP_WAIT: Duration = Duration::from_millis(500);
const MAX_PREFIX: usize = 200;

pub(super) struct Remote {
    pub link: Link,
    pub settings: Settings,
    pub background: Background,
    pub provider: Arc<RedisRateLimiterProvider>,
    pub overrides: StoredOverrides,
    pub refusals: Refusals,
    pub breakers: Memo<Duration, Breaker>,
    ledgers: Memo<(u64, Strategy), Ledger>,
    fallback: OnceLock<Local>,
}

impl Remote {
    pub fn start<B: Backend<Extra = Link>>(
        connection: Connection,
        window: WindowSize,
        configure: impl FnOnce(BackendBuilder<B>) -> BackendBuilder<B>,
    ) -> Result<Arc<Self>, ConfigError> {
        let BackendBuilder { settings, extra: link } =
            BackendBuilder::configure(window, Link::new(connection), configure);
        if link.prefix.len() > MAX_PREFIX {
            return Err(ConfigError::PrefixTooLong);
        }
        let window = settings.window.as_seconds();
        let remote = Arc::new(Self {
            provider: super::ledger::provider(&settings.for_window(window)?, &link)?,
            overrides: StoredOverrides::new(&link),
            link,
            settings,
            background: Background::get()?,
            refusals: Refusals::default(),
            breakers: Memo::default(),
            ledgers: Memo::default(),
            fallback: OnceLock::new(),
        });
        // What is written through `provider()` must be swept too.
        remote.ledger(window, Strategy::Absolute)?;
        remote.ledger(window, Strategy::Suppressed)?;

        // Two jobs, because the first waits for as long as Redis stalls.
        let background = &remote.background;
        background.repeat(&remote, UPKEEP, Self::poll);
        background.repeat(&remote, UPKEEP, |remote| async move { remote.refusals.sweep() });
        Ok(remote)
    }

    async fn poll(self: Arc<Self>) {
        self.link.connection.renew_if_suspect();
        if let Err(error) = self.overrides.refresh().await {
            self.link.connection.note(&error);
        }
    }

    /// Connects if Redis is up. Only wrong credentials are an error: waiting will not mend those.
    pub async fn greet(self: &Arc<Self>) -> Result<(), ConfigError> {
        let remote = Arc::clone(self);
        let load = async move { remote.overrides.refresh().await };
        if let Err(BackendFailure::Error(error)) = self.background.call(START_UP_WAIT, load).await
            && let TrypemaError::RedisError(error) = &*error
            && (error.kind() == ErrorKind::AuthenticationFailed
                || matches!(error.code(), Some("NOAUTH" | "WRONGPASS")))
        {
            return Err(ConfigError::RedisCredentials);
        }
        Ok(())
    }

    pub fn ledger(&self, window: u64, strategy: Strategy) -> Result<Arc<Ledger>, ConfigError> {
        self.ledgers.get_or_try((window, strategy), || {
            let settings = self.settings.for_window(window)?;
            let ledger = Arc::new(Ledger::new(settings, strategy, &self.link)?);
            if settings.cleanup {
                self.background.repeat(&ledger, settings.cleanup_interval(), Ledger::sweep);
            }
            Ok(ledger)
        })
    }

    pub fn fallback(&self) -> Result<Local, ConfigError> {
        if let Some(local) = self.fallback.get() {
            return Ok(local.clone());
        }
        // Cleanup may be off because another instance sweeps Redis; nobody else sweeps this.
        let local = Local::with_settings(Settings { cleanup: true, ..self.settings })?;
        Ok(self.fallback.get_or_init(|| local).clone())
    }
}

impl fmt::Debug for Remote {
    // The connection's `Debug` would print its address.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}, {:?}", self.link.prefix, self.settings)
    }
}
