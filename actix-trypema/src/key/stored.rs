use std::{
    hash::{Hash, Hasher},
    net::IpAddr,
};

use ipnet::IpNet;
use sha2::{Digest, Sha256};

use super::plain::{Key, Plain};

/// A client within its namespace, in a fixed size and without any token.
#[derive(Clone, Copy, PartialEq, Eq)]
// Padding would take a ninth of each row of a table.
#[repr(C, packed)]
pub struct StoredKey {
    high: u64,
    low: u64,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Kind(pub u8);

/// Any other is an IPv6 network with a prefix of that length.
impl Kind {
    pub const IPV4: Self = Self(255);
    pub const DIGEST: Self = Self(254);
    pub const GLOBAL: Self = Self(253);
}

impl StoredKey {
    #[inline]
    pub fn of(key: &Key<'_>) -> Self {
        match &key.0 {
            Plain::Address(network) => Self::of_network(network),
            Plain::Embedded(host) => Self::new(Kind::IPV4, host.to_bits().into()),
            Plain::Text(text) => Self::of_text(text),
            Plain::Name(name) if name.is_empty() => Self::new(Kind::GLOBAL, 0),
            Plain::Name(name) => Self::digest(name),
        }
    }

    #[inline]
    pub(super) fn of_network(network: &IpNet) -> Self {
        match network {
            IpNet::V4(host) => Self::new(Kind::IPV4, host.addr().to_bits().into()),
            IpNet::V6(network) => Self::new(Kind(network.prefix_len()), network.addr().to_bits()),
        }
    }

    fn of_text(text: &str) -> Self {
        if text.is_empty() {
            return Self::new(Kind::GLOBAL, 0);
        }
        as_network(text).map_or_else(|| Self::digest(text), |network| Self::of_network(&network))
    }

    fn digest(text: &str) -> Self {
        let digest = Sha256::digest(text);
        Self::new(Kind::DIGEST, digest.first_chunk().copied().map_or(0, u128::from_be_bytes))
    }

    #[expect(clippy::cast_possible_truncation, reason = "it is split in halves")]
    pub(super) fn new(kind: Kind, bits: u128) -> Self {
        Self { high: (bits >> 64) as u64, low: bits as u64, kind }
    }

    /// The client, if it is an address.
    pub fn address(&self) -> Option<Key<'static>> {
        let network = match self.kind {
            Kind::IPV4 => IpAddr::V4(u32::try_from(self.low).ok()?.into()).into(),
            Kind::DIGEST | Kind::GLOBAL => return None,
            Kind(prefix_len) => IpNet::new(IpAddr::V6(self.bits().into()), prefix_len).ok()?,
        };
        Some(Key(Plain::Address(network)))
    }

    pub(super) fn bits(&self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }
}

impl Hash for StoredKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u128(self.bits());
    }
}

/// Text that spells what an address extractor produces is stored as that address is.
fn as_network(text: &str) -> Option<IpNet> {
    if !text.bytes().all(|byte| byte.is_ascii_hexdigit() || b".:/".contains(&byte)) {
        return None;
    }
    if let Ok(address) = text.parse::<IpAddr>() {
        return Some(address.to_canonical().into());
    }
    let network = IpNet::V6(text.parse().ok()?);
    (network == network.trunc()).then_some(network)
}
