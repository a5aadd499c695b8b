use std::sync::Arc;

use trypema::WindowSize;

use super::{fault::fault, pool::Pool, table::Table, url};
use crate::{
    background,
    error::ConfigError,
    store::{
        builder::BackendBuilder,
        remote::RemoteHandle,
        settings::Settings,
        storage::backend::{backend, checked, start},
        store::Store,
    },
};

/// Counts in a table of Postgres: exact across instances, and as durable as the database. It has a few
/// connections of its own, and works through PgBouncer in transaction mode.
///
/// Needs the feature `postgres`, or `postgres-ring` in an app that uses rustls with `ring`.
///
/// ```no_run
/// # async fn run() -> Result<(), actix_trypema::ConfigError> {
/// use actix_trypema::{Postgres, Registry};
///
/// let postgres = Postgres::connect("postgres://app@127.0.0.1/app").await?;
/// let registry = Registry::builder().backend("default", postgres).build()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Postgres(Arc<RemoteHandle>);

backend!(Postgres);

impl Postgres {
    /// A backend whose own window is one minute. It makes its table if there is none. It succeeds while
    /// Postgres is down, and connects once Postgres is up.
    ///
    /// # Errors
    ///
    /// If the URL is malformed or has a part that would be ignored, or if Postgres is up and refuses the
    /// password, the database or a right that is needed.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, ConfigError> {
        Self::connect_with(url, Settings::default_window(), |builder| builder).await
    }

    /// As [`connect`](Self::connect), with a window and settings such as a prefix.
    ///
    /// # Errors
    ///
    /// As [`connect`](Self::connect), or if a setting is out of range.
    pub async fn connect_with(
        url: impl AsRef<str>,
        window: WindowSize,
        configure: impl FnOnce(BackendBuilder<Self>) -> BackendBuilder<Self>,
    ) -> Result<Self, ConfigError> {
        let settings = checked(BackendBuilder::configure(window, configure).settings)?;
        let (config, tls) = url::parse(url.as_ref()).map_err(ConfigError::PostgresUrl)?;
        let user = config.get_user().unwrap_or("<role>").to_owned();
        let table = Table::new(Pool::new(config, tls));
        let checked = table.clone();
        let is_up = match background::runtime().spawn(async move { checked.check().await }).await {
            Ok(Ok(is_up)) => is_up,
            Ok(Err(error)) => fault(&error, &user)
                .map_or(Ok(false), |fix| Err(ConfigError::PostgresUnusable(fix)))?,
            Err(_) => false,
        };
        // The server works on one update while the other waits for the network or the disk.
        let handle = start(table, settings, 2);
        if is_up {
            // So that bans and published limits hold from the first request, however many there are.
            let _ = handle.refresh().await;
        }
        Ok(Self(handle))
    }
}
