//! The two public backends on Redis.

use std::{error::Error, sync::Arc};

use redis::{BasicAuth, aio::ConnectionManager};
use trypema::{WindowSize, hybrid::SyncInterval, redis::RedisKey};

use super::{
    connect::{Connector, Credentials, url},
    remote::RedisTransport,
};
use crate::{
    error::{BackendFailure, ConfigError},
    store::{
        builder::{AnyBackend, Backend, BackendBuilder},
        remote::RemoteHandle,
        settings::Settings,
    },
};

/// Counts in Redis: exact across instances, for one round trip.
///
/// Needs the feature `redis`.
///
/// ```no_run
/// # async fn run() -> Result<(), actix_trypema::ConfigError> {
/// use actix_trypema::{Redis, Registry};
///
/// let redis = Redis::connect("redis://127.0.0.1/").await?;
/// let registry = Registry::builder().backend("default", redis).build()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Redis(Arc<RemoteHandle>);

/// Counts in Redis, and serves busy clients in process from leases that Redis has already charged.
/// A fleet never exceeds a limit.
///
/// Needs the feature `redis`.
///
/// ```no_run
/// # async fn run() -> Result<(), actix_trypema::ConfigError> {
/// use actix_trypema::{Hybrid, Registry};
///
/// let hybrid = Hybrid::connect("redis://127.0.0.1/").await?;
/// let registry = Registry::builder().backend("default", hybrid).build()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Hybrid(Arc<RemoteHandle>);

macro_rules! backends {
    ($($backend:ident: $may_lease:literal),*) => {$(
        impl $backend {
            /// A backend on the Redis at `url`, whose own window is one minute. It succeeds while
            /// Redis is down, and connects once Redis is up. Besides `redis://`, it takes
            /// `redis+cluster://host:port,host:port` and `redis+sentinel://host:port,host:port/service`.
            ///
            /// # Errors
            ///
            /// If the URL is malformed or has a part that would be ignored, or if Redis is up and
            /// cannot be reached with it or cannot run the limiter's script.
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
                let builder = BackendBuilder::configure(window, configure);
                let seeds = url::parse(url.as_ref(), &builder.access)?;
                let transport = RedisTransport::start(seeds, &builder.settings)?;
                Arc::clone(&transport).check_server().await?;
                Ok(Self(RemoteHandle::start(transport, builder.settings, $may_lease)))
            }

            /// A backend on a connection of your own, whose retries and timeouts then apply too.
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
            /// If the window or the prefix is too long, or a bucket is longer than the window.
            pub fn configured(
                connection: ConnectionManager,
                window: WindowSize,
                configure: impl FnOnce(BackendBuilder<Self>) -> BackendBuilder<Self>,
            ) -> Result<Self, ConfigError> {
                let builder = BackendBuilder::configure(window, configure);
                if builder.access.is_set() {
                    return Err(ConfigError::OwnConnection);
                }
                let transport = RedisTransport::start(Connector::Manager(connection).into(), &builder.settings)?;
                Ok(Self(RemoteHandle::start(transport, builder.settings, $may_lease)))
            }
        }

        impl BackendBuilder<$backend> {
            /// Keeps this service's keys apart from others' in the same Redis. The default is
            /// `actix-trypema`.
            #[must_use]
            pub fn prefix(mut self, value: RedisKey) -> Self {
                self.settings.prefix = value.to_string();
                self
            }

            /// Takes the user and password from a callback in place of the URL, for tokens that
            /// rotate. Connections share its answer for 30 seconds, and log in again once a minute.
            #[must_use]
            pub fn credentials<F>(mut self, callback: impl Fn() -> F + Send + Sync + 'static) -> Self
            where
                F: Future<Output = Result<BasicAuth, Box<dyn Error + Send + Sync>>> + Send + 'static,
            {
                self.access.credentials = Some(Credentials::new(callback));
                self
            }

            /// A private CA in place of the system's, a client certificate, or both, for a `rediss://`
            /// URL. Needs the feature `redis-tls` or `redis-tls-ring`.
            #[cfg(feature = "__redis-tls")]
            #[must_use]
            pub fn certificates(mut self, value: redis::TlsCertificates) -> Self {
                self.access.certificates = Some(value);
                self
            }
        }

        impl Backend for $backend {}

        impl From<$backend> for AnyBackend {
            fn from(backend: $backend) -> Self {
                Self(backend.0)
            }
        }
    )*};
}

backends!(Redis: false, Hybrid: true);

impl Hybrid {
    /// Gives every unspent lease back now. This also happens when the backend's last user is
    /// dropped, and when the thread that built it ends.
    ///
    /// # Errors
    ///
    /// If Redis fails, or takes more than a second.
    pub async fn flush(&self) -> Result<(), BackendFailure> {
        self.0.flush().await
    }
}

impl BackendBuilder<Hybrid> {
    /// How often idle leases are looked for, and given back. The default is 10 ms.
    #[must_use]
    pub fn sync_interval(mut self, value: SyncInterval) -> Self {
        self.settings.sync_interval = std::time::Duration::from_millis(value.as_milliseconds());
        self
    }
}
