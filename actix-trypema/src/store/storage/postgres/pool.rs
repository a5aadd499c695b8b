//! The backend's own few connections. One that is dropped in a transaction closes, which ends that.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{task::JoinSet, time::timeout};
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::sync::lock;

/// Two for decisions, and one each for the controls and the sweep.
const MAX_IDLE: usize = 4;
/// A database that scales to zero takes seconds to wake.
pub(super) const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Pool {
    config: Config,
    tls: MakeRustlsConnect,
    idle: Mutex<Vec<Connection>>,
    /// One connection is made at a time, so that a stalled server is not sent more and more.
    dialling: tokio::sync::Mutex<()>,
}

pub(super) struct Connection {
    pub client: Client,
    /// Dropping it closes the socket, even while a query has no answer.
    _task: JoinSet<()>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("{}", describe(.0))]
    Postgres(#[from] tokio_postgres::Error),
    #[error("Postgres did not answer the attempt to connect")]
    Silent,
}

impl Pool {
    pub fn new(config: Config, tls: MakeRustlsConnect) -> Arc<Self> {
        Arc::new(Self {
            config,
            tls,
            idle: Mutex::default(),
            dialling: tokio::sync::Mutex::new(()),
        })
    }

    pub async fn take(self: &Arc<Self>) -> Result<Connection, Error> {
        loop {
            if let Some(connection) = self.take_idle() {
                return Ok(connection);
            }
            // It goes on if its caller gives up, so that a slow server is reached in the end.
            let pool = Arc::clone(self);
            tokio::spawn(async move { pool.dial().await }).await.map_err(|_| Error::Silent)??;
        }
    }

    /// For a connection that is in no transaction.
    pub fn put_back(&self, connection: Connection) {
        let mut idle = lock(&self.idle);
        if idle.len() < MAX_IDLE {
            idle.push(connection);
        }
    }

    fn take_idle(&self) -> Option<Connection> {
        let mut idle = lock(&self.idle);
        idle.retain(|connection| !connection.client.is_closed());
        idle.pop()
    }

    async fn dial(&self) -> Result<(), Error> {
        let _turn = timeout(DIAL_TIMEOUT, self.dialling.lock()).await.map_err(|_| Error::Silent)?;
        if lock(&self.idle).is_empty() {
            let connecting = timeout(DIAL_TIMEOUT, self.config.connect(self.tls.clone()));
            let (client, connection) = connecting.await.map_err(|_| Error::Silent)??;
            let task = JoinSet::from_iter([async { _ = connection.await }]);
            self.put_back(Connection { client, _task: task });
        }
        Ok(())
    }
}

/// The driver's own message leaves the cause out. Details stay out, as they may hold a key.
pub(super) fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), std::error::Error::source(error)) {
        (Some(error), _) => error.message().to_owned(),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}
