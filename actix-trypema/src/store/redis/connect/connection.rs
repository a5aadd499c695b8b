//! Connections to one Redis server. The driver replaces them, so none reconnects by itself.

use std::{sync::Arc, time::Duration};

use redis::{
    ConnectionAddr, Pipeline, RedisResult, Value,
    aio::{ConnectionManager, MultiplexedConnection},
};
use tokio::task::JoinSet;

use super::{sentinel::Sentinels, server::Server};

/// A stopped server accepts connections and never answers, so the next attempt must not be far off.
const DIAL_TIMEOUT: Duration = Duration::from_millis(1500);

/// Where connections come from.
#[derive(Clone)]
pub enum Connector {
    Server(Arc<Server>),
    Sentinels(Arc<Sentinels>),
    /// The user's own, which reconnects as it was set up to.
    Manager(ConnectionManager),
}

#[derive(Clone)]
pub enum Connection {
    /// `_task` runs a connection that the redis crate did not open, and ends with its last clone.
    Server {
        connection: MultiplexedConnection,
        _task: Option<Arc<JoinSet<()>>>,
    },
    Manager(ConnectionManager),
}

impl Connector {
    /// The way to another node of the same cluster. An empty `host` means this node's own.
    pub fn node(&self, host: &str, port: u16) -> Option<Self> {
        let Self::Server(server) = self else { return None };
        Some(Self::Server(server.at(host, port)?.into()))
    }

    /// Equal for ways to one node.
    pub fn address(&self) -> Option<&ConnectionAddr> {
        match self {
            Self::Server(server) => Some(server.info.addr()),
            _ => None,
        }
    }

    /// How often it has come to lead to another server.
    pub fn moves(&self) -> u64 {
        if let Self::Sentinels(sentinels) = self { sentinels.moves() } else { 0 }
    }

    /// Keeps [`moves`](Self::moves) up to date.
    pub async fn watch(&self) {
        if let Self::Sentinels(sentinels) = self {
            sentinels.watch().await;
        }
    }

    pub async fn dial(&self) -> RedisResult<Connection> {
        match self {
            Self::Server(server) => in_time(server.connect()).await,
            Self::Sentinels(sentinels) => {
                in_time(async { sentinels.primary().await?.connect().await }).await
            }
            Self::Manager(manager) => Ok(Connection::Manager(manager.clone())),
        }
    }

    /// Whether the URL's server answers in TLS though the URL says not, or the other way round.
    pub async fn has_wrong_scheme(&self) -> Option<bool> {
        match self {
            Self::Server(server) => server.has_wrong_scheme().await,
            Self::Sentinels(sentinels) => sentinels.servers.first()?.has_wrong_scheme().await,
            Self::Manager(_) => None,
        }
    }
}

pub async fn in_time<T>(step: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    tokio::time::timeout(DIAL_TIMEOUT, step).await.map_err(std::io::Error::from)?
}

impl Connection {
    /// Returns each command's own reply, be it an error.
    pub async fn send(&mut self, commands: &Pipeline) -> RedisResult<Vec<Value>> {
        let count = commands.len();
        match self {
            Self::Server { connection, .. } => {
                connection.send_packed_commands(commands, 0, count).await
            }
            Self::Manager(manager) => manager.send_packed_commands(commands, 0, count).await,
        }
    }

    pub async fn query<T: redis::FromRedisValue>(
        &mut self,
        command: &redis::Cmd,
    ) -> RedisResult<T> {
        let reply = self.send(Pipeline::new().add_command(command.clone())).await?.pop();
        Ok(T::from_redis_value(reply.unwrap_or(Value::Nil).extract_error()?)?)
    }
}

/// Any reply shows that the server is alive, so this needs no ACL right.
pub fn ping() -> Pipeline {
    let mut commands = Pipeline::new();
    commands.cmd("PING");
    commands
}
