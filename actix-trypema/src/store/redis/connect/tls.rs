//! The TLS handshake. The redis crate's own would install rustls's default provider for the whole
//! process, and can check a certificate only against the address that it dials.

use std::{io, sync::Arc};

use redis::TlsCertificates;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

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
        #[cfg(not(feature = "redis-tls"))]
        let built_in = crypto::ring::default_provider;
        #[cfg(feature = "redis-tls")]
        let built_in = crypto::aws_lc_rs::default_provider;
        let provider = CryptoProvider::get_default().cloned().unwrap_or_else(|| built_in().into());
        let algorithms = provider.signature_verification_algorithms;

        let mut roots = RootCertStore::empty();
        match certificates.and_then(|it| it.root_cert.as_deref()) {
            Some(pem) => chain(pem)?.into_iter().try_for_each(|root| roots.add(root))?,
            None => {
                _ = roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            }
        }
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let mut config = match certificates.and_then(|it| it.client_tls.as_ref()) {
            Some(client) => config.with_client_auth_cert(
                chain(&client.client_cert)?,
                PrivateKeyDer::from_pem_slice(&client.client_key)
                    .map_err(|_| "the client's key is not a private key in PEM")?,
            )?,
            None => config.with_no_client_auth(),
        };
        if is_insecure {
            config.dangerous().set_certificate_verifier(Arc::new(AnyCertificate(algorithms)));
        }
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

fn chain(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    let chain: Option<Vec<_>> = CertificateDer::pem_slice_iter(pem).map(Result::ok).collect();
    chain.filter(|chain| !chain.is_empty()).ok_or("a certificate is not in PEM")
}

fn is_for_another_name(error: &io::Error) -> bool {
    let error = error.get_ref().and_then(|error| error.downcast_ref());
    matches!(
        error,
        Some(rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext { .. }))
    )
}

/// For `#insecure`, which encrypts and does not check who is at the other end.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
