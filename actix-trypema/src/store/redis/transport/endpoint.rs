use std::ops::Deref;

use redis::{RedisError, RedisResult};
use tokio::sync::watch;

use crate::store::{redis::connect::Connection, remote::Dispatcher};

/// The queue for one Redis server, and the connection that its driver has.
#[derive(Default)]
pub struct Endpoint {
    dispatcher: Dispatcher,
    /// The result of the latest attempt to connect.
    pub dialled: watch::Sender<Option<RedisResult<Connection>>>,
}

impl Endpoint {
    /// The connection, for commands that are not jobs. It waits for the first attempt to connect.
    pub async fn connection(&self) -> RedisResult<Connection> {
        let mut dialled = self.dialled.subscribe();
        let latest = dialled.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        latest.unwrap_or_else(|| Err(RedisError::from((redis::ErrorKind::Client, "closed"))))
    }
}

impl Deref for Endpoint {
    type Target = Dispatcher;

    fn deref(&self) -> &Dispatcher {
        &self.dispatcher
    }
}
