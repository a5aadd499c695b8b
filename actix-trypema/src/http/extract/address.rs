//! Addresses as proxies and people write them, and the client that each stands for.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv6Net};

use crate::{
    error::ConfigError,
    key::{Key, Plain},
};

/// Reads an address, whatever quotes, brackets, zone or port surround it.
pub(super) fn parse(text: &str) -> Option<IpAddr> {
    let text = text.trim_ascii();
    let text = between(text, '"', '"').map_or(text, str::trim_ascii);
    host(text).or_else(|| {
        let (address, port) = text.rsplit_once(':')?;
        // RFC 7239 lets a proxy hide the port behind a name that starts with `_`.
        (port.parse::<u16>().is_ok() || port.starts_with('_')).then(|| host(address))?
    })
}

fn host(text: &str) -> Option<IpAddr> {
    let text = between(text, '[', ']').unwrap_or(text);
    let text = text.split_once('%').map_or(text, |(address, _zone)| address);
    text.parse().ok().map(|address: IpAddr| address.to_canonical())
}

fn between(text: &str, open: char, close: char) -> Option<&str> {
    text.strip_prefix(open)?.strip_suffix(close)
}

/// How many leading bits of an IPv6 address name one client.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ipv6Prefix(pub u8);

impl Default for Ipv6Prefix {
    // One subscriber holds a whole /64, and can use a new address of it for every request.
    fn default() -> Self {
        Self(64)
    }
}

impl Ipv6Prefix {
    pub fn new(len: u8) -> Result<Self, ConfigError> {
        match len {
            1..=128 => Ok(Self(len)),
            _ => Err(ConfigError::InvalidIpv6Prefix(len)),
        }
    }

    pub fn client(self, address: IpAddr) -> Key<'static> {
        Key(Plain::Address(match address.to_canonical() {
            IpAddr::V6(address) => IpNet::V6(Ipv6Net::new_assert(address, self.0).trunc()),
            address @ IpAddr::V4(_) => address.into(),
        }))
    }

    /// Reads any address of a client, or the client's own network.
    pub fn parse_client(self, text: &str) -> Option<Key<'static>> {
        let address = match text.trim().parse::<IpNet>() {
            Ok(IpNet::V6(network)) if network.prefix_len() >= self.0 => network.addr().into(),
            Ok(IpNet::V4(network)) if network.prefix_len() == 32 => network.addr().into(),
            Ok(_) => return None,
            Err(_) => parse(text)?,
        };
        Some(self.client(address))
    }
}
