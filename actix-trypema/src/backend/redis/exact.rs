use std::sync::Arc;

use redis::aio::ConnectionManager;
use trypema::{TrypemaError, WindowSize, redis::RedisRateLimiterProvider};

use super::{connection::Connection, counter::RedisCounter, ledger, link::Link, remote::Remote};
use crate::{
    Backend, BackendBuilder, ConfigError, Local,
    backend::{Counter, Plan, Store, builder::Buildable, settings::Settings},
};

/// Counts in Redis: exact across instances, for one round trip a window.
#[derive(Clone, Debug)]
pub struct Redis {
    remote: Arc<Remote>,
}

impl Redis {
    /// A backend on the Redis at `url`, whose own window is one minute. It succeeds while Redis is
    /// down, and connects once Redis is up.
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
        Ok(Self { remote })
    }

    /// A backend on a connection of your own, whose retries and timeouts then apply as well.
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
        Ok(Self { remote: Remote::start(connection.into(), window, configure)? })
    }

    /// The Trypema provider of the backend's own window. Its keys are
    /// [`derived_key`](crate::derived_key)s.
    #[must_use]
    pub fn provider(&self) -> &Arc<RedisRateLimiterProvider> {
        &self.remote.provider
    }
}

impl Backend for Redis {}

impl Buildable for Redis {
    type Provider = RedisRateLimiterProvider;
    type Extra = Link;

    fn build_provider(
        settings: &Settings,
        link: &Link,
    ) -> Result<Arc<Self::Provider>, TrypemaError> {
        ledger::provider(settings, link)
    }
}

impl Store for Redis {
    fn window(&self) -> WindowSize {
        self.remote.settings.window
    }

    fn open(&self, plan: &Plan) -> Result<Box<dyn Counter>, ConfigError> {
        RedisCounter::open(&self.remote, None, plan)
    }

    fn fallback(&self) -> Result<Local, ConfigError> {
        self.remote.fallback()
    }
}
