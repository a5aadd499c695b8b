//! Asks Sentinels for the primary. The dispatcher asks again whenever it needs a new connection.

use futures_util::{FutureExt, future::select_ok};
use redis::{
    Client, ConnectionInfo, ErrorKind, RedisConnectionInfo, RedisResult, TlsMode,
    sentinel::{Sentinel, SentinelNodeConnectionInfo},
};

use crate::error::redis_code;

pub struct Sentinels {
    pub addresses: Vec<ConnectionInfo>,
    /// Tried in order.
    pub logins: Vec<RedisConnectionInfo>,
    pub service: String,
    /// All but its address.
    pub primary: ConnectionInfo,
    pub is_tls: bool,
}

impl Sentinels {
    /// All are asked at once, so one that is stopped delays nothing.
    pub async fn primary(&self) -> RedisResult<Client> {
        let asks = self.addresses.iter().map(|address| self.ask(address).boxed());
        Ok(select_ok(asks).await?.0)
    }

    async fn ask(&self, address: &ConnectionInfo) -> RedisResult<Client> {
        let mut primary = SentinelNodeConnectionInfo::default()
            .set_redis_connection_info(self.primary.redis_settings().clone())
            .set_tcp_settings(self.primary.tcp_settings().clone());
        if self.is_tls {
            primary = primary.set_tls_mode(TlsMode::Secure);
        }
        let mut result = Err((ErrorKind::InvalidClientConfig, "no login").into());
        for login in &self.logins {
            let sentinel = address.clone().set_redis_settings(login.clone());
            let mut client = Sentinel::build(vec![sentinel.clone()])?;
            result = client.async_master_for(&self.service, Some(&primary)).await;
            match &result {
                Err(error) if redis_code(error) == Some("NOAUTH") => {}
                // The crate says this of a primary that is down too.
                Err(error) if error.kind() == ErrorKind::MasterNameNotFoundBySentinel => {
                    return self.check_service(sentinel).await.and(result);
                }
                _ => break,
            }
        }
        result
    }

    async fn check_service(&self, sentinel: ConnectionInfo) -> RedisResult<()> {
        let mut connection = Client::open(sentinel)?.get_multiplexed_async_connection().await?;
        let mut ask = redis::cmd("SENTINEL");
        let ask = ask.arg("GET-MASTER-ADDR-BY-NAME").arg(&self.service);
        let address: Option<Vec<String>> = ask.query_async(&mut connection).await?;
        address.map(drop).ok_or(
            (ErrorKind::InvalidClientConfig, "the Sentinels do not know this service").into(),
        )
    }
}
