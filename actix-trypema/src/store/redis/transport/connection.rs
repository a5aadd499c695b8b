//! Connections to one Redis server. The dispatcher replaces them, so none reconnects by itself.

use std::{sync::Arc, time::Duration};

use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, Pipeline, RedisResult, Value,
    aio::{ConnectionManager, MultiplexedConnection},
};

use super::sentinel::Sentinels;

/// A stopped server accepts connections and never answers, so the next attempt must not be far off.
const DIAL_TIMEOUT: Duration = Duration::from_millis(1500);

/// Where connections come from.
#[derive(Clone)]
pub enum Connector {
    Server(Arc<ConnectionInfo>),
    Sentinels(Arc<Sentinels>),
    /// The user's own, which reconnects as it was set up to.
    Manager(ConnectionManager),
}

#[derive(Clone)]
pub enum Connection {
    Server(MultiplexedConnection),
    Manager(ConnectionManager),
}

impl Connector {
    /// The way to another node of the same cluster. An empty `host` means this node's own.
    pub fn node(&self, host: &str, port: u16) -> Option<Self> {
        let Self::Server(server) = self else { return None };
        let mut address = server.addr().clone();
        let (ConnectionAddr::Tcp(our_host, our_port)
        | ConnectionAddr::TcpTls { host: our_host, port: our_port, .. }) = &mut address
        else {
            return None;
        };
        *our_port = port;
        if !host.is_empty() {
            host.clone_into(our_host);
        }
        Some(Self::Server(ConnectionInfo::clone(server).set_addr(address).into()))
    }

    /// Equal for ways to one node.
    pub fn address(&self) -> Option<&ConnectionAddr> {
        match self {
            Self::Server(server) => Some(server.addr()),
            _ => None,
        }
    }

    /// A connection whose server has answered.
    pub async fn dial(self) -> RedisResult<Connection> {
        let dial = async {
            let mut connection = match self {
                Self::Server(server) => {
                    connect(&Client::open(ConnectionInfo::clone(&server))?).await?
                }
                Self::Sentinels(sentinels) => connect(&sentinels.primary().await?).await?,
                Self::Manager(manager) => Connection::Manager(manager),
            };
            connection.send(&ping()).await?;
            Ok(connection)
        };
        let timed_out = |_| std::io::Error::from(std::io::ErrorKind::TimedOut);
        tokio::time::timeout(DIAL_TIMEOUT, dial).await.map_err(timed_out)?
    }
}

async fn connect(client: &Client) -> RedisResult<Connection> {
    // A response timeout would leave it unknown whether a stalled call was counted.
    let config =
        AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
    client.get_multiplexed_async_connection_with_config(&config).await.map(Connection::Server)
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
