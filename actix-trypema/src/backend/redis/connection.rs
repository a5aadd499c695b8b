use redis::{
    Client, IntoConnectionInfo, RedisResult,
    aio::{ConnectionManager, ConnectionManagerConfig},
    io::tcp::TcpSettings,
};

use super::background::Background;
use crate::ConfigError;

/// A connection that is made on first use, so that an app starts while Redis is down.
pub(super) fn open(url: &str) -> Result<ConnectionManager, ConfigError> {
    let background = Background::get()?;
    let _context = background.0.enter();
    manager(url.trim()).map_err(|_| ConfigError::InvalidRedisUrl)
}

fn manager(url: &str) -> RedisResult<ConnectionManager> {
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

    // Retries would make requests wait seconds for a dead server; the poll for overrides reconnects
    // often enough. A response timeout would leave it unknown whether a stalled call was counted.
    let config = ConnectionManagerConfig::new().set_number_of_retries(0).set_response_timeout(None);
    ConnectionManager::new_lazy_with_config(Client::open(info)?, config)
}
