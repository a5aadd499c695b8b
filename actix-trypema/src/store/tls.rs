//! The TLS settings of a connection to a store. They never install a default provider for the process.

use std::{error::Error, sync::Arc};

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor,
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

/// What is checked of the server's certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    not(feature = "__postgres"),
    expect(dead_code, reason = "only its URLs can ask for `Key` or `Issuer`")
)]
pub enum Verify {
    Nothing,
    /// Only that the server has its key.
    Key,
    Issuer,
    /// Its issuer and its name.
    Name,
}

/// All are in PEM. Without `roots`, the system's are used. `identity` is a certificate and its key.
pub fn client_config(
    verify: Verify,
    roots: Option<&[u8]>,
    identity: Option<(&[u8], &[u8])>,
) -> Result<ClientConfig, Box<dyn Error>> {
    #[cfg(not(feature = "__aws-lc"))]
    #[allow(deprecated, reason = "the app has chosen ring with a feature")]
    let built_in = crypto::ring::default_provider;
    #[cfg(feature = "__aws-lc")]
    let built_in = crypto::aws_lc_rs::default_provider;
    let provider = CryptoProvider::get_default().cloned().unwrap_or_else(|| built_in().into());
    let algorithms = provider.signature_verification_algorithms;

    let mut trusted = RootCertStore::empty();
    match roots {
        Some(pem) => chain(pem)?.into_iter().try_for_each(|root| trusted.add(root))?,
        None if matches!(verify, Verify::Nothing | Verify::Key) => {}
        None => {
            _ = trusted.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
    }
    let config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(trusted.clone());
    let mut config = match identity {
        Some((certificate, key)) => config.with_client_auth_cert(
            chain(certificate)?,
            PrivateKeyDer::from_pem_slice(key)
                .map_err(|_| "the client's key is not a private key in PEM")?,
        )?,
        None => config.with_no_client_auth(),
    };
    if verify != Verify::Name {
        let verifier = AnyName { verify, roots: trusted, algorithms };
        config.dangerous().set_certificate_verifier(Arc::new(verifier));
    }
    Ok(config)
}

fn chain(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    let chain: Option<Vec<_>> = CertificateDer::pem_slice_iter(pem).map(Result::ok).collect();
    chain.filter(|chain| !chain.is_empty()).ok_or("a certificate is not in PEM")
}

/// Checks no name, and of the rest what `verify` says.
#[derive(Debug)]
struct AnyName {
    verify: Verify,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.verify == Verify::Issuer {
            let certificate = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(
                &certificate,
                &self.roots,
                chain,
                now,
                self.algorithms.all,
            )?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.verify == Verify::Nothing {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.verify == Verify::Nothing {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
