//! Connections to one Redis server. The dispatcher replaces them, so none reconnects by itself.

use std::time::Duration;

use redis::{
    AsyncConnectionConfig, Client, IntoConnectionInfo, Pipeline, RedisResult, Value,
    aio::{ConnectionManager, MultiplexedConnection},
    io::tcp::TcpSettings,
};

use crate::error::ConfigError;

/// A stopped server accepts connections and never answers, so the next attempt must not be far off.
const DIAL_TIMEOUT: Duration = Duration::from_millis(1500);

/// Where connections come from.
#[derive(Clone)]
pub(super) enum Connector {
    Server(Box<Client>),
    /// The user's own, which reconnects as it was set up to.
    Manager(ConnectionManager),
}

#[derive(Clone)]
pub(super) enum Connection {
    Server(MultiplexedConnection),
    Manager(ConnectionManager),
}

impl Connector {
    pub fn parse(url: &str) -> Result<Self, ConfigError> {
        let client = url.trim().into_connection_info().and_then(|info| {
            // rustls panics on connecting if the app has linked two providers and chosen neither.
            #[cfg(feature = "redis-tls")]
            if matches!(info.addr(), redis::ConnectionAddr::TcpTls { .. }) {
                let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
            }
            Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
        });
        client.map(|client| Self::Server(client.into())).map_err(|_| ConfigError::InvalidRedisUrl)
    }

    /// A connection whose server has answered.
    pub async fn dial(self) -> RedisResult<Connection> {
        let dial = async {
            let mut connection = match self {
                Self::Server(client) => {
                    // A response timeout would leave it unknown whether a stalled call was counted.
                    let config = AsyncConnectionConfig::new().set_response_timeout(None);
                    let config = config.set_connection_timeout(None);
                    let dial = client.get_multiplexed_async_connection_with_config(&config);
                    Connection::Server(dial.await?)
                }
                Self::Manager(manager) => Connection::Manager(manager),
            };
            connection.send(&ping()).await?;
            Ok(connection)
        };
        let timed_out = |_| std::io::Error::from(std::io::ErrorKind::TimedOut);
        tokio::time::timeout(DIAL_TIMEOUT, dial).await.map_err(timed_out)?
    }
}

impl Connection {
    /// Returns each command's own reply, be it an error.
    pub async fn send(&mut self, commands: &Pipeline) -> RedisResult<Vec<Value>> {
        let count = commands.len();
        match self {
            Self::Server(server) => server.send_packed_commands(commands, 0, count).await,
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
pub(super) fn ping() -> Pipeline {
    let mut commands = Pipeline::new();
    commands.cmd("PING");
    commands
}
