//! The URLs of one server, a cluster and Sentinels. The redis crate reads only the first kind.

use redis::{
    ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo, io::tcp::TcpSettings,
};

use super::{connection::Connector, sentinel::Sentinels};
use crate::error::ConfigError;

const SENTINEL_PORT: u16 = 26379;

/// The servers that a backend starts from.
pub struct Seeds {
    pub connectors: Vec<Connector>,
    pub is_cluster: bool,
}

impl From<Connector> for Seeds {
    fn from(connector: Connector) -> Self {
        Self { connectors: vec![connector], is_cluster: false }
    }
}

pub fn parse(url: &str) -> Result<Seeds, ConfigError> {
    let url = url.trim();
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let seeds = match scheme.to_ascii_lowercase().split_once('+') {
        Some((scheme, "cluster")) => cluster(&Parts::new(scheme, rest)),
        Some((scheme, "sentinel")) => sentinel(&Parts::new(scheme, rest)).map(Seeds::from),
        _ => server(url).map(|server| Connector::Server(server.into()).into()),
    };
    seeds.ok_or(ConfigError::InvalidRedisUrl)
}

struct Parts<'a> {
    scheme: &'a str,
    /// With its `@`.
    credentials: &'a str,
    hosts: Vec<&'a str>,
    /// The path and the query.
    tail: &'a str,
}

impl<'a> Parts<'a> {
    fn new(scheme: &'a str, rest: &'a str) -> Self {
        let (authority, tail) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (credentials, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let hosts = hosts.split(',').map(str::trim).filter(|host| !host.is_empty()).collect();
        Self { scheme, credentials, hosts, tail }
    }

    fn url(&self, host: &str, tail: &str) -> String {
        format!("{}://{}{host}{tail}", self.scheme, self.credentials)
    }
}

fn server(url: &str) -> Option<ConnectionInfo> {
    let info = url.into_connection_info().ok()?;
    // rustls panics on connecting if the app has linked two providers and chosen neither.
    #[cfg(feature = "redis-tls")]
    if matches!(info.addr(), ConnectionAddr::TcpTls { .. }) {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    }
    Some(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
}

fn cluster(parts: &Parts<'_>) -> Option<Seeds> {
    let node = |host: &&str| Some(Connector::Server(server(&parts.url(host, parts.tail))?.into()));
    let connectors: Vec<_> = parts.hosts.iter().map(node).collect::<Option<_>>()?;
    (!connectors.is_empty()).then_some(Seeds { connectors, is_cluster: true })
}

fn sentinel(parts: &Parts<'_>) -> Option<Connector> {
    let first = parts.hosts.first()?;
    let url = redis::parse_redis_url(&parts.url(first, parts.tail))?;
    let path = url.path().trim_matches('/');
    let (service, database) = path.split_once('/').unwrap_or((path, "0"));
    let primary = server(&parts.url(first, &format!("/{database}")))?;

    let mut own = None;
    for (name, value) in url.query_pairs() {
        let login = own.take().unwrap_or_else(RedisConnectionInfo::default);
        own = Some(match &*name {
            "sentinel_username" => login.set_username(value),
            "sentinel_password" => login.set_password(value),
            _ => return None,
        });
    }
    // Sentinels that have no password turn one down, so the primary's is tried second.
    let shared =
        Some(primary.redis_settings().clone().set_db(0)).filter(|it| it.password().is_some());
    let logins =
        own.map_or_else(|| [Some(RedisConnectionInfo::default()), shared], |own| [Some(own), None]);

    let address = |host: &&str| {
        let has_port = redis::parse_redis_url(&parts.url(host, ""))?.port().is_some();
        server(
            &parts.url(host, &if has_port { String::new() } else { format!(":{SENTINEL_PORT}") }),
        )
    };
    let sentinels = Sentinels {
        addresses: parts.hosts.iter().map(address).collect::<Option<_>>()?,
        logins: logins.into_iter().flatten().collect(),
        service: Some(service.to_owned()).filter(|service| !service.is_empty())?,
        is_tls: matches!(primary.addr(), ConnectionAddr::TcpTls { .. }),
        primary,
    };
    Some(Connector::Sentinels(sentinels.into()))
}
