//! The TLS handshake. The redis crate's own would install rustls's default provider for the whole
//! process, and can check a certificate only against the address that it dials.

use std::{io, sync::Arc};

use redis::TlsCertificates;
use rustls::{CertificateError, pki_types::ServerName};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::store::tls::{Verify, client_config};

#[derive(Clone)]
pub struct Tls {
    connector: TlsConnector,
    /// The host in the URL. Hosted clusters announce addresses, under a certificate for this name.
    host: String,
}

impl Tls {
    /// With `is_insecure`, any certificate is accepted.
    pub fn new(
        host: &str,
        is_insecure: bool,
        certificates: Option<&TlsCertificates>,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        let client = certificates.and_then(|it| it.client_tls.as_ref());
        let config = client_config(
            if is_insecure { Verify::Nothing } else { Verify::Name },
            certificates.and_then(|it| it.root_cert.as_deref()),
            client.map(|client| (&client.client_cert[..], &client.client_key[..])),
        )?;
        Ok(Self { connector: Arc::new(config).into(), host: host.into() })
    }

    pub async fn connect(&self, host: &str, port: u16) -> io::Result<TlsStream<TcpStream>> {
        match self.handshake(host, port, host).await {
            Err(error) if is_for_another_name(&error) && host != self.host => {
                self.handshake(host, port, &self.host).await
            }
            stream => stream,
        }
    }

    async fn handshake(
        &self,
        host: &str,
        port: u16,
        name: &str,
    ) -> io::Result<TlsStream<TcpStream>> {
        let stream = TcpStream::connect((host, port)).await?;
        stream.set_nodelay(true)?;
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        let mut stream = self.connector.connect(name, stream).await?;
        // In TLS 1.3, a server turns the client's certificate down only after the handshake, and the
        // redis crate would report that as a lost connection.
        let _ = stream.write_all(b"*1\r\n$4\r\nPING\r\n").await;
        let _ = stream.flush().await;
        while stream.read_u8().await? != b'\n' {}
        Ok(stream)
    }
}

fn is_for_another_name(error: &io::Error) -> bool {
    let error = error.get_ref().and_then(|error| error.downcast_ref());
    matches!(
        error,
        Some(rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext { .. }))
    )
}
