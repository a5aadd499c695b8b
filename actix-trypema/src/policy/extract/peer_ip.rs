use actix_web::dev::ServiceRequest;

use super::{address::Ipv6Prefix, error::KeyError, extractor::KeyExtractor};
use crate::{error::ConfigError, key::Key};

/// Counts by the TCP peer, and never reads a header. Behind a proxy, use [`RealIp`](super::RealIp).
///
/// ```
/// let extractor = actix_trypema::extract::PeerIp::default().ipv6_prefix_len(56)?;
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct PeerIp {
    prefix: Ipv6Prefix,
}

impl PeerIp {
    /// Counts IPv6 clients by networks of this length, in place of /64.
    ///
    /// # Errors
    ///
    /// If `len` is not in `1..=128`.
    pub fn ipv6_prefix_len(mut self, len: u8) -> Result<Self, ConfigError> {
        self.prefix = Ipv6Prefix::new(len)?;
        Ok(self)
    }
}

impl KeyExtractor for PeerIp {
    #[inline]
    fn extract<'r>(&self, request: &'r ServiceRequest) -> Result<Key<'r>, KeyError> {
        match &request.head().peer_addr {
            Some(peer) => Ok(self.prefix.client(peer.ip())),
            None => Err(KeyError::NoPeerAddress),
        }
    }

    fn parse<'t>(&self, text: &'t str) -> Option<Key<'t>> {
        self.prefix.parse_client(text)
    }

    fn describe(&self) -> String {
        format!("peer ip (IPv6 by /{})", self.prefix.0)
    }
}
