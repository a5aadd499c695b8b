use std::sync::Arc;

use redis::{ConnectionAddr, RedisResult, aio::ConnectionManager};

use super::{
    connection::{Connection, in_time},
    sentinel::{Failover, Sentinels},
    server::Server,
};

/// Where connections come from.
#[derive(Clone)]
pub enum Connector {
    Server(Arc<Server>),
    Sentinels(Arc<Sentinels>),
    /// The user's own, which reconnects as it was set up to.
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

    /// `None` unless it leads through Sentinels.
    pub fn failover(&self) -> Option<Failover> {
        if let Self::Sentinels(sentinels) = self { Some(sentinels.failover()) } else { None }
    }

    /// Keeps [`moves`](Self::moves) up to date.
    pub async fn watch(&self) {
        if let Self::Sentinels(sentinels) = self {
            sentinels.watch().await;
        }
    }

    /// A token service may take longer than connecting does.
    pub async fn fetch_credentials(&self) -> RedisResult<()> {
        let credentials = match self {
            Self::Server(server) => &server.credentials,
            Self::Sentinels(sentinels) => &sentinels.primary.credentials,
            Self::Manager(_) => &None,
        };
        if let Some(credentials) = credentials {
            credentials.fetch().await?;
        }
        Ok(())
    }

    pub async fn dial(&self) -> RedisResult<Connection> {
        self.fetch_credentials().await?;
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
