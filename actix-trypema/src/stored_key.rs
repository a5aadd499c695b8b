//! The form of a key that backends store. It is part of the format kept in Redis.

use std::{
    hash::{Hash, Hasher},
    net::IpAddr,
};

use ipnet::{IpNet, Ipv6Net};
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
    let mut stored = StoredKey::stem("");
    stored.append(&key.into());
    format!("{namespace}{}", stored.as_str())
}

/// A namespace of 32, `_` and an IPv6 network of 43, rounded up to whole blocks of 16.
const CAPACITY: usize = 80;
/// A power of two.
pub(crate) const STRIPES: usize = 64;
const HEX: &[u8; 16] = b"0123456789abcdef";

/// Each octet in decimal with its dot, and how many bytes that is.
static OCTETS: [([u8; 4], u8); 256] = {
    let mut table = [([0; 4], 0); 256];
    let mut octet = u8::MAX;
    loop {
        let [a, b, c] = [b'0' + octet / 100, b'0' + octet / 10 % 10, b'0' + octet % 10];
        table[octet as usize] = match octet {
            0..10 => ([c, b'.', 0, 0], 2),
            10..100 => ([b, c, b'.', 0], 3),
            _ => ([a, b, c, b'.'], 4),
        };
        if octet == 0 {
            break table;
        }
        octet -= 1;
    }
};

/// [`derived_key`] without an allocation, and without `fmt`, which would cost as much as counting.
#[derive(Clone, Copy)]
// Keeps `bytes` aligned, for the validation in `as_str`.
#[repr(C)]
pub(crate) struct StoredKey {
    /// ASCII throughout, past `len` too.
    bytes: [u8; CAPACITY],
    len: usize,
    /// The same for equal keys, and cheaper than hashing the text.
    spread: u64,
}

impl StoredKey {
    /// What all keys of a valid namespace start with.
    pub fn stem(namespace: &str) -> Self {
        let mut stem = Self { bytes: [0; CAPACITY], len: 0, spread: 0 };
        stem.push(namespace.as_bytes());
        stem.push(b"_");
        stem.spread = namespace.bytes().map(u64::from).sum();
        stem
    }

    #[inline]
    pub fn append(&mut self, key: &Key<'_>) {
        match &key.0 {
            Plain::Address(network) => self.push_network(network),
            Plain::Text(text) => self.push_text(text),
        }
    }

    #[inline]
    pub fn as_str(&self) -> &str {
        // Whole blocks are validated several times faster than the bytes of a part of one.
        let blocks = std::str::from_utf8(&self.bytes[..self.len.next_multiple_of(16)]);
        blocks.ok().and_then(|text| text.get(..self.len)).unwrap_or_default()
    }

    /// A number below [`STRIPES`] that differs for most keys.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "only the top few bits are kept")]
    pub fn stripe(&self) -> usize {
        (self.spread.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - STRIPES.ilog2())) as usize
    }

    #[inline]
    fn push_network(&mut self, network: &IpNet) {
        match network {
            IpNet::V4(host) => {
                self.spread ^= u64::from(host.addr().to_bits());
                let mut len = self.len;
                for octet in host.addr().octets() {
                    let (text, width) = OCTETS[usize::from(octet)];
                    self.bytes[len..len + 4].copy_from_slice(&text);
                    len += usize::from(width);
                }
                self.len = len - 1;
            }
            IpNet::V6(network) => self.push_ipv6(network),
        }
    }

    /// As RFC 5952 writes it, with `-` for `:`, which Trypema does not allow in a key.
    fn push_ipv6(&mut self, network: &Ipv6Net) {
        let groups = network.addr().segments();
        let (mut zeros, mut run) = (0..0, 0);
        for (at, &group) in groups.iter().enumerate() {
            self.spread = self.spread.rotate_left(7) ^ u64::from(group);
            run = if group == 0 { run + 1 } else { 0 };
            if run > zeros.len().max(1) {
                zeros = at + 1 - run..at + 1;
            }
        }
        for (at, group) in groups.into_iter().enumerate() {
            if zeros.contains(&at) {
                if at == zeros.start {
                    self.push(b"--");
                }
                continue;
            }
            if at != zeros.end && at > 0 {
                self.push(b"-");
            }
            for nibble in (0..=group.max(1).ilog2() / 4).rev() {
                self.push(&[HEX[usize::from(group >> (4 * nibble) & 15)]]);
            }
        }
        if network.prefix_len() < 128 {
            let (text, width) = OCTETS[usize::from(network.prefix_len())];
            self.push(b"/");
            self.push(&text[..usize::from(width) - 1]);
        }
    }

    fn push_text(&mut self, text: &str) {
        if text.is_empty() {
            return self.push(b"global");
        }
        if let Some(network) = as_network(text) {
            return self.push_network(&network);
        }
        let digest = Sha256::digest(text);
        self.spread ^= u64::from(digest[0]);
        // No address starts with `h`.
        let mut hex = [b'h'; 33];
        for (pair, byte) in hex[1..].chunks_exact_mut(2).zip(digest) {
            pair.copy_from_slice(&[HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]]);
        }
        self.push(&hex);
    }

    #[inline]
    fn push(&mut self, ascii: &[u8]) {
        self.bytes[self.len..self.len + ascii.len()].copy_from_slice(ascii);
        self.len += ascii.len();
    }
}

impl PartialEq for StoredKey {
    fn eq(&self, other: &Self) -> bool {
        self.bytes[..self.len] == other.bytes[..other.len]
    }
}

impl Eq for StoredKey {}

impl Hash for StoredKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.bytes[..self.len]);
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
