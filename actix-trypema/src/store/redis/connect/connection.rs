//! Connections to one Redis server. The driver replaces them, so none reconnects by itself.

use std::{sync::Arc, time::Duration};

use redis::{
    AsyncConnectionConfig, Pipeline, RedisConnectionInfo, RedisResult, Value,
    aio::{ConnectionManager, MultiplexedConnection},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::{AbortHandle, JoinSet},
};

/// A stopped server accepts connections and never answers, so the next attempt must not be far off.
const DIAL_TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Clone)]
pub enum Connection {
    /// `_owner` ends the task that runs the connection, with its last clone.
    Server {
        connection: MultiplexedConnection,
        task: AbortHandle,
        _owner: Arc<JoinSet<()>>,
    },
    Manager(ConnectionManager),
}

pub async fn in_time<T>(step: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    tokio::time::timeout(DIAL_TIMEOUT, step).await.map_err(std::io::Error::from)?
}

impl Connection {
    pub(super) async fn open(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        login: &RedisConnectionInfo,
        config: AsyncConnectionConfig,
    ) -> RedisResult<Self> {
        let (connection, driver) =
            MultiplexedConnection::new_with_config(login, stream, config).await?;
        let mut owner = JoinSet::new();
        Ok(Self::Server { connection, task: owner.spawn(driver), _owner: owner.into() })
    }

    /// Whether the server has closed it. The redis crate would only fail the next call, in a way that
    /// leaves it unknown whether that was sent.
    pub fn is_closed(&self) -> bool {
        matches!(self, Self::Server { task, .. } if task.is_finished())
    }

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
