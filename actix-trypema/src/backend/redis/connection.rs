use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use redis::{
    Client, IntoConnectionInfo, RedisResult,
    aio::{ConnectionManager, ConnectionManagerConfig},
    io::tcp::TcpSettings,
};
use trypema::TrypemaError;

use super::background::Background;
use crate::{ConfigError, backend::stripes::lock};

/// A backend's connection.
///
/// A `ConnectionManager` reconnects only after an I/O error. After a refused handshake, or on a
/// server that has become a replica, it fails for ever; so one that we made is then replaced.
pub(super) struct Connection {
    /// The manager, and how many came before it.
    current: Mutex<(ConnectionManager, u64)>,
    client: Option<Client>,
    is_suspect: AtomicBool,
}

impl From<ConnectionManager> for Connection {
    fn from(manager: ConnectionManager) -> Self {
        Self { current: Mutex::new((manager, 0)), client: None, is_suspect: AtomicBool::new(false) }
    }
}

impl Connection {
    /// It connects on first use, so that an app starts while Redis is down.
    pub fn open(url: &str) -> Result<Self, ConfigError> {
        let background = Background::get()?;
        let _context = background.0.enter();
        let opened = client(url.trim()).and_then(|client| Ok((manager(&client)?, client)));
        let (manager, client) = opened.map_err(|_| ConfigError::InvalidRedisUrl)?;
        Ok(Self { client: Some(client), ..manager.into() })
    }

    pub fn get(&self) -> ConnectionManager {
        self.current().0
    }

    pub fn current(&self) -> (ConnectionManager, u64) {
        lock(&self.current).clone()
    }

    pub fn note(&self, error: &TrypemaError) {
        if matches!(error, TrypemaError::RedisError(error) if !error.is_io_error()) {
            self.is_suspect.store(true, Relaxed);
        }
    }

    pub fn renew_if_suspect(&self) {
        if self.is_suspect.swap(false, Relaxed)
            && let Some(Ok(manager)) = self.client.as_ref().map(manager)
        {
            let mut current = lock(&self.current);
            *current = (manager, current.1 + 1);
        }
    }
}

fn client(url: &str) -> RedisResult<Client> {
    let tcp = TcpSettings::default().set_nodelay(true);
    // A server that vanishes without a word would otherwise hold the connection for a quarter hour.
    #[cfg(target_os = "linux")]
    let tcp = tcp.set_user_timeout(std::time::Duration::from_secs(5));
    let info = url.into_connection_info()?.set_tcp_settings(tcp);

    // rustls panics on connecting if the app has linked two providers and chosen neither.
    #[cfg(feature = "redis-tls")]
    if matches!(info.addr(), redis::ConnectionAddr::TcpTls { .. }) {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    }
    Client::open(info)
}

fn manager(client: &Client) -> RedisResult<ConnectionManager> {
    // Retries would make requests wait seconds for a dead server; the poll for overrides reconnects
    // often enough. A response timeout would leave it unknown whether a stalled call was counted.
    let config = ConnectionManagerConfig::new().set_number_of_retries(0).set_response_timeout(None);
    ConnectionManager::new_lazy_with_config(client.clone(), config)
}
