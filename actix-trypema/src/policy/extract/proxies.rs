use std::net::IpAddr;

use ipnet::IpNet;

use super::{
    address,
    hops::Hop,
    range::{self, network},
};
use crate::error::ConfigError;

pub(super) const MAX_TRUSTED_HOPS: usize = 64;

/// The peers whose forwarding headers are believed.
///
/// ```
/// use actix_trypema::extract::TrustedProxies;
///
/// let own_network = TrustedProxies::new(["10.0.0.0/16", "unix"])?;
/// let googles_balancer = TrustedProxies::hops(2)?;
/// # Ok::<_, actix_trypema::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
pub struct TrustedProxies {
    /// The first and last address of each network, in order. None overlaps another.
    networks: Vec<(Number, Number)>,
    unix_socket: bool,
    /// How many hops are believed whatever their address, the peer included.
    hops: usize,
}

impl TrustedProxies {
    /// Each entry is a network (`"10.0.0.0/16"`), an address, or `"unix"` for a peer that has no
    /// address, as on a Unix socket. Blank entries are ignored.
    ///
    /// # Errors
    ///
    /// If an entry is none of these, or together they cover all of IPv4 or all of IPv6.
    pub fn new(entries: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, ConfigError> {
        let mut networks = Vec::new();
        let mut unix_socket = false;
        for entry in entries {
            let Some(entry) = range::entry(entry.as_ref()) else { continue };
            if address::is_unix(entry) {
                unix_socket = true;
            } else {
                networks
                    .push(network(entry).ok_or_else(|| ConfigError::InvalidProxy(entry.into()))?);
            }
        }
        let networks = IpNet::aggregate(&networks);
        if networks.iter().any(|network| network.prefix_len() == 0) {
            return Err(ConfigError::TrustsEveryone);
        }
        let mut networks: Vec<_> =
            networks.iter().map(|it| (number(it.network()), number(it.broadcast()))).collect();
        networks.sort_unstable();
        Ok(Self { networks, unix_socket, hops: 0 })
    }

    /// For platforms whose proxies have no known address: the client is the `n`th entry from the
    /// right, or the leftmost of a shorter chain. Every peer is believed, so the app must be
    /// reachable only through the proxies.
    ///
    /// # Errors
    ///
    /// If `n` is not in `1..=64`.
    pub fn hops(n: usize) -> Result<Self, ConfigError> {
        match n {
            1..=MAX_TRUSTED_HOPS => Ok(Self { networks: Vec::new(), unix_socket: false, hops: n }),
            _ => Err(ConfigError::InvalidHopCount(n)),
        }
    }

    /// `distance` is 0 for the peer, and 1 for the rightmost entry.
    pub(super) fn trusts(&self, hop: Hop, distance: usize) -> bool {
        distance < self.hops
            || match hop {
                Hop::Address(address) => {
                    let address = number(address.to_canonical());
                    let next = self.networks.partition_point(|(_, last)| *last < address);
                    self.networks.get(next).is_some_and(|(first, _)| *first <= address)
                }
                Hop::Unix => self.unix_socket,
                Hop::Invalid => false,
            }
    }
}

/// Whether an address is of IPv6, and its bits. These compare faster than an `IpAddr` does.
type Number = (bool, u128);

fn number(address: IpAddr) -> Number {
    match address {
        IpAddr::V4(address) => (false, address.to_bits().into()),
        IpAddr::V6(address) => (true, address.to_bits()),
    }
}
