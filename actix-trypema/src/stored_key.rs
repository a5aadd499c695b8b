//! The form of a key that backends store. It is part of the format kept in Redis.

use std::{fmt::Write as _, net::IpAddr};

use ipnet::IpNet;
use sha2::{Digest, Sha256};

use crate::extract::{Key, Plain};

/// The key that a backend stores for the plain key `key` in `namespace`.
///
/// An address stays readable. Any other key becomes the first 128 bits of its SHA-256 digest, so a
/// token never reaches Redis or a log, and a long key costs no more memory than a short one.
///
/// ```
/// use actix_trypema::derived_key;
///
/// assert_eq!(derived_key("ip", "203.0.113.7"), "ip_203.0.113.7");
/// assert_eq!(derived_key("ip", "2001:db8::/64"), "ip_2001-db8--/64");
/// assert_eq!(derived_key("api", "abc"), "api_hba7816bf8f01cfea414140de5dae2223");
/// ```
#[must_use]
pub fn derived_key(namespace: &str, key: &str) -> String {
    format!("{namespace}{}", StoredKey::new("", &Key::from(key)).as_str())
}

/// A namespace of 32, `_`, and an IPv6 network of 43, with room for a write of fixed width.
const CAPACITY: usize = 79;
const HEX: &[u8; 16] = b"0123456789abcdef";

/// [`derived_key`] without an allocation.
#[derive(Clone, Copy)]
pub(crate) struct StoredKey {
    bytes: [u8; CAPACITY],
    len: u8,
}

impl StoredKey {
    pub fn new(namespace: &str, key: &Key<'_>) -> Self {
        let mut stored = Self::stem(namespace);
        stored.append(key);
        stored
    }

    /// What all keys of a valid namespace start with.
    pub fn stem(namespace: &str) -> Self {
        let mut stem = Self::verbatim(namespace);
        stem.push(b'_');
        stem
    }

    /// The key whose `as_str` is `text`.
    pub fn verbatim(text: &str) -> Self {
        let mut key = Self { bytes: [0; CAPACITY], len: 0 };
        key.extend(text.bytes());
        key
    }

    pub fn append(&mut self, key: &Key<'_>) {
        match &key.0 {
            Plain::Address(network) => self.push_network(*network),
            Plain::Text(text) if text.is_empty() => self.extend(*b"global"),
            Plain::Text(text) => match as_network(text) {
                Some(network) => self.push_network(network),
                None => self.push_digest(text),
            },
        }
    }

    pub fn as_str(&self) -> &str {
        std::str::from_utf8(&self.bytes[..usize::from(self.len)]).unwrap_or_default()
    }

    fn push_network(&mut self, network: IpNet) {
        match network {
            IpNet::V4(host) => {
                for octet in host.addr().octets() {
                    if octet >= 100 {
                        self.push(b'0' + octet / 100);
                    }
                    if octet >= 10 {
                        self.push(b'0' + octet / 10 % 10);
                    }
                    self.push(b'0' + octet % 10);
                    self.push(b'.');
                }
                self.len -= 1;
            }
            IpNet::V6(_) => {
                let _ = write!(self, "{}", Key(Plain::Address(network)));
            }
        }
    }

    fn push_digest(&mut self, text: &str) {
        // No address starts with `h`.
        self.push(b'h');
        for byte in &Sha256::digest(text)[..16] {
            self.extend([HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]]);
        }
    }

    fn extend(&mut self, bytes: impl IntoIterator<Item = u8>) {
        bytes.into_iter().for_each(|byte| self.push(byte));
    }

    fn push(&mut self, byte: u8) {
        self.bytes[usize::from(self.len)] = byte;
        self.len += 1;
    }
}

impl std::fmt::Write for StoredKey {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        // Trypema separates the parts of its Redis keys with colons.
        self.extend(text.bytes().map(|byte| if byte == b':' { b'-' } else { byte }));
        Ok(())
    }
}

/// Text that spells what an address extractor produces is stored as that address is.
fn as_network(text: &str) -> Option<IpNet> {
    if let Ok(address) = text.parse::<IpAddr>() {
        return Some(address.to_canonical().into());
    }
    let network = IpNet::V6(text.parse().ok()?);
    (network == network.trunc()).then_some(network)
}
