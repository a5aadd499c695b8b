//! Connections to one Redis server. The driver replaces them, so none reconnects by itself.

use std::{sync::Arc, time::Duration};

use redis::{
    Pipeline, RedisResult, Value,
    aio::{ConnectionManager, MultiplexedConnection},
};
use tokio::task::JoinSet;

/// A stopped server accepts connections and never answers, so the next attempt must not be far off.
const DIAL_TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Clone)]
pub enum Connection {
    /// `_task` runs a connection that the redis crate did not open, and ends with its last clone.
    Server {
        connection: MultiplexedConnection,
        _task: Option<Arc<JoinSet<()>>>,
    },
    Manager(ConnectionManager),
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
