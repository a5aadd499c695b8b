//! One server's address, and what it takes to be let in.

use std::time::Duration;

use redis::{
    AsyncConnectionConfig, ConnectionAddr, ConnectionInfo, ErrorKind, RedisError, RedisResult,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{connection::Connection, credentials::Credentials};

/// What a backend's builder adds to its URL.
#[derive(Clone, Default)]
pub struct Access {
    pub credentials: Option<Credentials>,
    #[cfg(feature = "__redis-tls")]
    pub certificates: Option<redis::TlsCertificates>,
}

#[derive(Clone)]
pub struct Server {
    pub info: ConnectionInfo,
    pub credentials: Option<Credentials>,
    #[cfg(feature = "__redis-tls")]
    pub tls: Option<super::tls::Tls>,
}

impl Access {
    pub fn is_set(&self) -> bool {
        #[cfg(feature = "__redis-tls")]
        if self.certificates.is_some() {
            return true;
        }
        self.credentials.is_some()
    }
}

impl Server {
    /// Another server that is reached in the same way. An empty `host` means this one's own.
    pub fn at(&self, host: &str, port: u16) -> Option<Self> {
        let mut address = self.info.addr().clone();
        let (ConnectionAddr::Tcp(our_host, our_port)
        | ConnectionAddr::TcpTls { host: our_host, port: our_port, .. }) = &mut address
        else {
            return None;
        };
        *our_port = port;
        if !host.is_empty() {
            host.clone_into(our_host);
        }
        let mut server = self.clone();
        server.info = server.info.set_addr(address);
        Some(server)
    }

    pub async fn connect(&self) -> RedisResult<Connection> {
        // A response timeout would leave it unknown whether a stalled call was counted.
        let mut config =
            AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
        if let Some(credentials) = &self.credentials {
            config = config.set_credentials_provider(credentials.clone());
        }
        let login = self.info.redis_settings();
        let connection = match self.info.addr() {
            ConnectionAddr::Tcp(host, port) => {
                let stream = TcpStream::connect((host.as_str(), *port)).await?;
                stream.set_nodelay(true)?;
                Connection::open(stream, login, config).await
            }
            #[cfg(feature = "__redis-tls")]
            ConnectionAddr::TcpTls { host, port, .. } => {
                let tls = self.tls.as_ref().ok_or_else(unsupported)?;
                Connection::open(tls.connect(host, *port).await?, login, config).await
            }
            #[cfg(unix)]
            ConnectionAddr::Unix(path) => {
                Connection::open(tokio::net::UnixStream::connect(path).await?, login, config).await
            }
            _ => Err(unsupported()),
        };
        if let (Some(credentials), Err(error)) = (&self.credentials, &connection)
            && !error.is_io_error()
        {
            credentials.forget();
        }
        connection
    }

    /// Greets the server in the protocol that the URL does not name. Only an answer proves anything: a
    /// load balancer with nothing behind it also accepts a connection, and then closes it.
    pub async fn has_wrong_scheme(&self) -> Option<bool> {
        const EMPTY_CLIENT_HELLO: &[u8] = b"\x16\x03\x01\x00\x04\x01\x00\x00\x00";
        const TLS_ALERT: &[u8] = b"\x15";
        let (host, port, greeting, answers): (_, _, &[u8], &[u8]) = match self.info.addr() {
            ConnectionAddr::Tcp(host, port) => (host, port, EMPTY_CLIENT_HELLO, TLS_ALERT),
            ConnectionAddr::TcpTls { host, port, .. } => {
                (host, port, b"*1\r\n$4\r\nPING\r\n", b"+-")
            }
            _ => return None,
        };
        let first_byte = async {
            let mut stream = TcpStream::connect((host.as_str(), *port)).await?;
            stream.write_all(greeting).await?;
            stream.read_u8().await
        };
        let first_byte = tokio::time::timeout(Duration::from_millis(500), first_byte).await;
        Some(answers.contains(&first_byte.ok()?.ok()?))
    }
}

fn unsupported() -> RedisError {
    (ErrorKind::InvalidClientConfig, "this kind of address is not supported").into()
}
