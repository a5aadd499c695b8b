//! Addresses as proxies and people write them, and the client that each stands for.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv6Net};

use crate::{
    error::ConfigError,
    key::{Key, Plain},
};

/// Reads an address, whatever quotes, brackets, zone or port surround it.
pub(super) fn parse(text: &str) -> Option<IpAddr> {
    if let Ok(plain) = text.parse::<Ipv4Addr>() {
        return Some(plain.into());
    }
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

pub(crate) fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => {
            let is_shared = matches!(address.octets(), [100, 64..=127, ..]);
            address.is_private() || address.is_loopback() || address.is_link_local() || is_shared
        }
        IpAddr::V6(address) => {
            address.is_loopback() || address.is_unique_local() || address.is_unicast_link_local()
        }
    }
}

/// Whether it is a peer on a Unix socket, which nginx writes as `unix:`.
pub(super) fn is_unix(text: &str) -> bool {
    let text = text.trim_ascii().trim_matches('"');
    text.split(':').next().is_some_and(|scheme| scheme.eq_ignore_ascii_case("unix"))
}

fn between(text: &str, open: char, close: char) -> Option<&str> {
    text.strip_prefix(open)?.strip_suffix(close)
}

/// The IPv4 client that an IPv6 address stands for.
pub(crate) fn embedded_ipv4(address: IpAddr) -> Option<Ipv4Addr> {
    match Ipv6Prefix::default().client(address).0 {
        Plain::Embedded(host) => Some(host),
        _ => None,
    }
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

    #[inline]
    pub fn client(self, address: IpAddr) -> Key<'static> {
        match address {
            IpAddr::V6(address) => self.ipv6_client(address),
            IpAddr::V4(address) => Key(Plain::Address(IpNet::V4(address.into()))),
        }
    }

    /// Many IPv4 clients share a translator's network, and one holds many 6to4 networks.
    fn ipv6_client(self, address: Ipv6Addr) -> Key<'static> {
        let ipv4 = |high: u16, low: u16| Ipv4Addr::from(u32::from(high) << 16 | u32::from(low));
        let embedded = |high, low| Plain::Embedded(ipv4(high, low));
        Key(match address.segments() {
            [0, 0, 0, 0, 0, 0xffff, high, low] => Plain::Address(IpNet::V4(ipv4(high, low).into())),
            // NAT64 (RFC 6052), 6to4, and the translated and compatible forms of RFCs 2765 and 4291.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low]
            | [0x64, 0xff9b, 1, _, 0, 0, high @ (0x100..), low]
            | [0x2002, high, low, ..]
            | [0, 0, 0, 0, 0xffff | 0, 0, high @ (0x100..), low] => embedded(high, low),
            // Teredo.
            [0x2001, 0, .., high, low] => embedded(!high, !low),
            // NAT64 for local use (RFC 8215) may put the client anywhere after its prefix.
            [0x64, 0xff9b, 1, ..] => Plain::Address(IpAddr::V6(address).into()),
            _ => Plain::Address(IpNet::V6(Ipv6Net::new_assert(address, self.0).trunc())),
        })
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
