use std::{fmt, sync::Arc};

use redis::aio::ConnectionManager;
use trypema::{TrypemaError, WindowSize, hybrid::SyncInterval, redis::RedisRateLimiterProvider};

use super::{
    connection::Connection, counter::RedisCounter, ledger, link::Link, remote::Remote, sync::Syncer,
};
use crate::{
    Backend, BackendBuilder, BackendFailure, ConfigError, Local,
    backend::{Counter, Plan, Store, builder::Buildable, settings::Settings},
};

/// Counts mostly in process, and syncs to Redis each interval.
///
/// Between syncs an instance spends up to half of what it last saw left of a client's limit, and
/// asks Redis for the rest. It can overshoot by what other instances admitted meanwhile.
#[derive(Clone)]
pub struct Hybrid {
    syncer: Arc<Syncer>,
    remote: Arc<Remote>,
}

impl Hybrid {
    /// As [`Redis::connect`](super::Redis::connect).
    ///
    /// # Errors
    ///
    /// If the URL is malformed, or Redis is up and refuses its credentials.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, ConfigError> {
        Self::connect_with(url, Settings::default_window(), |builder| builder).await
    }

    /// As [`connect`](Self::connect), with a window and settings such as a prefix.
    ///
    /// # Errors
    ///
    /// As [`connect`](Self::connect) and [`configured`](Self::configured).
    pub async fn connect_with(
        url: impl AsRef<str>,
        window: WindowSize,
        configure: impl FnOnce(BackendBuilder<Self>) -> BackendBuilder<Self>,
    ) -> Result<Self, ConfigError> {
        let remote = Remote::start(Connection::open(url.as_ref())?, window, configure)?;
        remote.greet().await?;
        Ok(Self::on(remote))
    }

    /// A backend on a connection of your own. A sync that hits the connection's response timeout
    /// is not sent again, so its counts may be lost.
    ///
    /// # Errors
    ///
    /// If the window is longer than 3650 days.
    pub fn new(connection: ConnectionManager, window: WindowSize) -> Result<Self, ConfigError> {
        Self::configured(connection, window, |builder| builder)
    }

    /// As [`new`](Self::new), with settings that apply to every window the backend serves.
    ///
    /// # Errors
    ///
    /// If the window or the prefix is too long, or Trypema refuses a setting.
    pub fn configured(
        connection: ConnectionManager,
        window: WindowSize,
        configure: impl FnOnce(BackendBuilder<Self>) -> BackendBuilder<Self>,
    ) -> Result<Self, ConfigError> {
        Remote::start(connection.into(), window, configure).map(Self::on)
    }

    /// The Trypema provider that the backend's own window syncs to. Its keys are
    /// [`derived_key`](crate::derived_key)s.
    #[must_use]
    pub fn provider(&self) -> &Arc<RedisRateLimiterProvider> {
        &self.remote.provider
    }

    /// Syncs now. This also happens when the backend's last user is dropped, and when the thread
    /// that built it ends.
    ///
    /// # Errors
    ///
    /// If Redis fails, or takes more than a second.
    pub async fn flush(&self) -> Result<(), BackendFailure> {
        self.syncer.flush().await
    }

    fn on(remote: Arc<Remote>) -> Self {
        Self { syncer: Arc::new(Syncer::start(&remote)), remote }
    }
}

impl BackendBuilder<Hybrid> {
    /// How long counts wait in process before they are sent to Redis. The default is 10 ms.
    #[must_use]
    pub fn sync_interval(mut self, value: SyncInterval) -> Self {
        self.extra.sync_interval = value;
        self
    }
}

impl fmt::Debug for Hybrid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Hybrid").field(&self.remote).finish()
    }
}

impl Backend for Hybrid {}

impl Buildable for Hybrid {
    type Provider = RedisRateLimiterProvider;
    type Extra = Link;

    fn build_provider(
        settings: &Settings,
        link: &Link,
    ) -> Result<Arc<Self::Provider>, TrypemaError> {
        ledger::provider(settings, link)
    }
}

impl Store for Hybrid {
    fn window(&self) -> WindowSize {
        self.remote.settings.window
    }

    fn open(&self, plan: &Plan) -> Result<Box<dyn Counter>, ConfigError> {
        // Blocks and reservations protect logins, and must hold on every instance at once.
        let must_be_exact = plan.gives_back || plan.block_for.is_some();
        let syncer = (!must_be_exact).then(|| Arc::clone(&self.syncer));
        RedisCounter::open(&self.remote, syncer, plan)
    }

    fn fallback(&self) -> Result<Local, ConfigError> {
        self.remote.fallback()
    }
}
