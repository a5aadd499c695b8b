use std::net::IpAddr;

use actix_web::{
    dev::ServiceRequest,
    http::header::{FORWARDED, HeaderName, X_FORWARDED_FOR},
};

use super::{
    address::Ipv6Prefix,
    error::KeyError,
    extractor::KeyExtractor,
    header::header_name,
    hops::{Hop, Syntax},
    proxies::{MAX_TRUSTED_HOPS, TrustedProxies},
};
use crate::{error::ConfigError, key::Key};

/// Counts by the client behind your proxies.
///
/// The header is read only when the peer is trusted. The client is then the first hop from the
/// right that is not trusted, and nothing left of it is parsed.
///
/// ```
/// use actix_trypema::extract::{RealIp, TrustedProxies};
///
/// let extractor = RealIp::xff(TrustedProxies::new(["10.0.0.0/16"])?);
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct RealIp {
    header: HeaderName,
    syntax: Syntax,
    trusted: TrustedProxies,
    prefix: Ipv6Prefix,
}

impl RealIp {
    /// Reads `X-Forwarded-For`.
    #[must_use]
    pub fn xff(trusted: TrustedProxies) -> Self {
        Self::reading(X_FORWARDED_FOR, trusted)
    }

    /// Reads `Forwarded` (RFC 7239).
    #[must_use]
    pub fn forwarded(trusted: TrustedProxies) -> Self {
        Self::reading(FORWARDED, trusted)
    }

    /// Reads another header that holds the address, such as `X-Real-IP`.
    ///
    /// # Errors
    ///
    /// If `name` is not a header name.
    pub fn header(name: impl AsRef<str>, trusted: TrustedProxies) -> Result<Self, ConfigError> {
        Ok(Self::reading(header_name(name.as_ref())?, trusted))
    }

    /// Counts IPv6 clients by networks of this length, in place of /64.
    ///
    /// # Errors
    ///
    /// If `len` is not in `1..=128`.
    pub fn ipv6_prefix_len(mut self, len: u8) -> Result<Self, ConfigError> {
        self.prefix = Ipv6Prefix::new(len)?;
        Ok(self)
    }

    fn reading(header: HeaderName, trusted: TrustedProxies) -> Self {
        let syntax = match header.as_str() {
            "forwarded" => Syntax::Forwarded,
            "cloudfront-viewer-address" => Syntax::WithPort,
            _ => Syntax::List,
        };
        Self { header, syntax, trusted, prefix: Ipv6Prefix::default() }
    }

    fn client(&self, request: &ServiceRequest) -> Result<IpAddr, KeyError> {
        let peer = request.peer_addr().map(|peer| peer.ip());
        if !self.trusted.trusts(peer.map_or(Hop::Unix, Hop::Address), 0) {
            return peer.ok_or(KeyError::NoPeerAddress);
        }

        let lines = request.headers().get_all(&self.header);
        // Without the header, the request is the proxy's own, such as a health check.
        let mut client = peer.filter(|_| lines.len() == 0).map(Hop::Address);
        let hops = lines.rev().flat_map(|line| self.syntax.hops(line.as_bytes()));
        for (distance, hop) in (1..).zip(hops) {
            client = Some(hop);
            if !self.trusted.trusts(hop, distance) {
                break;
            }
            if distance > MAX_TRUSTED_HOPS {
                return Err(KeyError::TooManyHops(self.header.clone()));
            }
        }
        match client {
            Some(Hop::Address(address)) => Ok(address),
            Some(_) => Err(KeyError::InvalidAddress(self.header.clone())),
            None => Err(KeyError::MissingHeader(self.header.clone())),
        }
    }
}

impl KeyExtractor for RealIp {
    fn extract<'r>(&self, request: &'r ServiceRequest) -> Result<Key<'r>, KeyError> {
        self.client(request).map(|address| self.prefix.client(address))
    }

    fn parse<'t>(&self, text: &'t str) -> Option<Key<'t>> {
        self.prefix.parse_client(text)
    }

    fn describe(&self) -> String {
        format!("ip in {} (IPv6 by /{})", self.header, self.prefix.0)
    }
}
