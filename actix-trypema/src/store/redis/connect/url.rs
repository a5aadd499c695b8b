//! The URLs of one server, a cluster and Sentinels. The redis crate reads only the first kind, and
//! ignores what it does not know.

use redis::{ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo, io::tcp::TcpSettings};

use super::{
    connector::Connector,
    sentinel::Sentinels,
    server::{Access, Server},
};
use crate::error::ConfigError::{self, IgnoredInRedisUrl, InvalidRedisUrl};

const SENTINEL_PORT: u16 = 26379;
const ENCODE: &str =
    "percent-encode any `@`, `/`, `?` or `#` in a password, as `%40`, `%2F`, `%3F` or `%23`";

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

pub fn parse(url: &str, access: &Access) -> Result<Seeds, ConfigError> {
    let (scheme, rest) = url.trim().split_once(':').ok_or(InvalidRedisUrl)?;
    let scheme = scheme.to_ascii_lowercase();
    let (scheme, kind) = match scheme.split_once('+') {
        Some((scheme, kind @ ("cluster" | "sentinel"))) => (scheme, kind),
        _ if scheme.ends_with("unix") => (&*scheme, "unix"),
        _ => (&*scheme, "server"),
    };
    let parts = Parts::new(scheme, rest.strip_prefix("//").unwrap_or(rest), access);
    parts.check(kind)?;
    let node = |host: &str| Ok(Connector::Server(parts.server(host, &parts.tail())?.into()));
    match (kind, &parts.hosts[..]) {
        ("sentinel", [_, ..]) => sentinel(&parts).map(Seeds::from),
        ("cluster", hosts @ [_, ..]) => {
            let connectors = hosts.iter().copied().map(node).collect::<Result<_, ConfigError>>()?;
            Ok(Seeds { connectors, is_cluster: true })
        }
        ("unix", _) | (_, [_]) => node(&parts.hosts.concat()).map(Seeds::from),
        _ => Err(InvalidRedisUrl),
    }
}

struct Parts<'a> {
    scheme: &'a str,
    /// With its `@`.
    credentials: &'a str,
    hosts: Vec<&'a str>,
    path: &'a str,
    query: &'a str,
    /// With its `#`.
    fragment: &'a str,
    access: &'a Access,
}

impl<'a> Parts<'a> {
    fn new(scheme: &'a str, rest: &'a str, access: &'a Access) -> Self {
        let (rest, fragment) = rest.split_at(rest.find('#').unwrap_or(rest.len()));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (credentials, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let hosts = hosts.split(',').map(str::trim).filter(|host| !host.is_empty()).collect();
        Self { scheme, credentials, hosts, path, query, fragment, access }
    }

    /// Refuses whatever would be ignored. No error repeats any of the URL, which may be a password.
    fn check(&self, kind: &str) -> Result<(), ConfigError> {
        let is_tls = matches!(self.scheme, "rediss" | "valkeys");
        match self.fragment {
            _ if kind != "unix" && self.path.contains('@') => {
                return Err(IgnoredInRedisUrl(ENCODE));
            }
            "#insecure" if !is_tls => {
                return Err(IgnoredInRedisUrl("`#insecure` is about TLS, so write `rediss://`"));
            }
            "" | "#insecure" => {}
            _ => return Err(IgnoredInRedisUrl(ENCODE)),
        }
        for parameter in self.query.split('&').filter(|it| !it.is_empty()) {
            let name = parameter.split('=').next().unwrap_or_default();
            return Err(IgnoredInRedisUrl(match (kind, name, &*name.to_ascii_lowercase()) {
                (_, "protocol", _)
                | ("unix", "db" | "user" | "pass", _)
                | ("sentinel", "sentinel_username" | "sentinel_password", _) => continue,
                _ if parameter.contains('@') => ENCODE,
                (.., "password" | "username") => return Err(InvalidRedisUrl),
                (.., "ssl" | "tls") => "in place of `ssl` or `tls`, write `rediss://` for TLS",
                (.., "ssl_cert_reqs") => {
                    "in place of `ssl_cert_reqs`, end the URL with `#insecure`"
                }
                (.., "db" | "database") => "give the database as the path, as in `host:6379/3`",
                _ => {
                    "remove every parameter but `protocol`, `sentinel_username` and `sentinel_password`"
                }
            }));
        }
        Ok(())
    }

    /// The path and the query. In a password, a `+` is not a space.
    fn tail(&self) -> String {
        format!("{}?{}", self.path, self.query.replace('+', "%2B"))
    }

    fn url(&self, host: &str, tail: &str) -> String {
        format!("{}://{}{host}{tail}{}", self.scheme, self.credentials, self.fragment)
    }

    fn server(&self, host: &str, tail: &str) -> Result<Server, ConfigError> {
        let info = self.url(host, tail).into_connection_info().map_err(|_| InvalidRedisUrl)?;
        // twemproxy closes a connection that sends `CLIENT SETINFO`.
        let login = info.redis_settings().clone().set_skip_set_lib_name();
        let info = info
            .set_redis_settings(login)
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        #[cfg(feature = "__redis-tls")]
        let tls = match (info.addr(), self.access.certificates.as_ref()) {
            (ConnectionAddr::TcpTls { host, insecure, .. }, certificates) => {
                let tls = super::tls::Tls::new(host, *insecure, certificates);
                Some(tls.map_err(|error| ConfigError::InvalidCertificates(error.to_string()))?)
            }
            (_, None) => None,
            _ => return Err(ConfigError::InvalidCertificates("the URL is not `rediss://`".into())),
        };
        #[cfg(not(feature = "__redis-tls"))]
        if matches!(info.addr(), ConnectionAddr::TcpTls { .. }) {
            return Err(InvalidRedisUrl);
        }
        Ok(Server {
            info,
            credentials: self.access.credentials.clone(),
            #[cfg(feature = "__redis-tls")]
            tls,
        })
    }
}

fn sentinel(parts: &Parts<'_>) -> Result<Connector, ConfigError> {
    let read =
        |host, tail: &str| redis::parse_redis_url(&parts.url(host, tail)).ok_or(InvalidRedisUrl);
    let url = read(parts.hosts[0], &parts.tail())?;
    let path = url.path().trim_matches('/');
    let (service, database) = path.split_once('/').unwrap_or((path, "0"));
    let query = url.query().unwrap_or_default();
    let primary = parts.server(parts.hosts[0], &format!("/{database}?{query}"))?;

    let anonymous = RedisConnectionInfo::default().set_skip_set_lib_name();
    let mut own = None;
    for (name, value) in url.query_pairs().filter(|(name, _)| name != "protocol") {
        let login = own.take().unwrap_or_else(|| anonymous.clone());
        let is_user = name == "sentinel_username";
        own = Some(if is_user { login.set_username(value) } else { login.set_password(value) });
    }
    // Sentinels that have no password turn one down, so the primary's is tried second.
    let shared = primary.info.redis_settings().clone().set_db(0);
    let shared = Some(shared).filter(|it| it.password().is_some());
    let logins = own.map_or([Some(anonymous), shared], |own| [Some(own), None]);

    let mut servers = Vec::new();
    for host in &parts.hosts {
        let port = read(host, "")?.port().map_or(format!(":{SENTINEL_PORT}"), |_| String::new());
        servers.push(Server { credentials: None, ..parts.server(host, &port)? });
    }
    if service.is_empty() {
        return Err(InvalidRedisUrl);
    }
    let logins = logins.into_iter().flatten().collect();
    Ok(Connector::Sentinels(Sentinels::new(servers, logins, service.into(), primary).into()))
}
