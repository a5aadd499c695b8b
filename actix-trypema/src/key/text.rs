//! A stored key as text. It is part of the format kept in Redis.

use std::{
    hash::{Hash, Hasher},
    net::{IpAddr, Ipv6Addr},
};

use ipnet::IpNet;

use super::stored::{Kind, StoredKey};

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
    format!("{namespace}{}", KeyText::stem("").with(&StoredKey::of(&key.into())).as_str())
}

/// The client of `namespace` that [`derived_key`] gives this text for.
pub fn parse_derived_key(namespace: &str, text: &str) -> Option<StoredKey> {
    let is_digest = |hex: &&str| hex.len() == 32 && hex.bytes().all(|digit| HEX.contains(&digit));
    let client = text.strip_prefix(namespace)?.strip_prefix('_')?;
    if let Some(hex) = client.strip_prefix('h').filter(is_digest) {
        return Some(StoredKey::new(Kind::DIGEST, u128::from_str_radix(hex, 16).ok()?));
    }
    let address = client.replace('-', ":");
    let network = address.parse::<IpAddr>().map(IpNet::from).or_else(|_| address.parse());
    let global = || (client == "global").then(|| StoredKey::new(Kind::GLOBAL, 0));
    network.ok().map(|network| StoredKey::of_network(&network)).or_else(global)
}

/// A namespace of 32, `_`, and an IPv6 network of 43, rounded up to blocks of 16.
const CAPACITY: usize = 80;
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
pub struct KeyText {
    /// ASCII throughout, past `len` too.
    bytes: [u8; CAPACITY],
    len: usize,
}

impl PartialEq for KeyText {
    fn eq(&self, other: &Self) -> bool {
        self.bytes[..self.len] == other.bytes[..other.len]
    }
}

impl Eq for KeyText {}

impl Hash for KeyText {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.bytes[..self.len]);
    }
}

impl KeyText {
    /// What all keys of a valid namespace start with.
    pub fn stem(namespace: &str) -> Self {
        let mut stem = Self { bytes: [0; CAPACITY], len: 0 };
        stem.push(namespace.as_bytes());
        stem.push(b"_");
        stem
    }

    #[must_use]
    pub fn with(mut self, key: &StoredKey) -> Self {
        let bytes = key.bits().to_be_bytes();
        match key.kind {
            Kind::IPV4 => self.push_octets(&bytes[12..]),
            Kind::GLOBAL => self.push(b"global"),
            Kind::DIGEST => {
                // No address starts with `h`.
                self.push(b"h");
                self.push_hex(&bytes);
            }
            Kind(prefix_len) => self.push_ipv6(key.bits().into(), prefix_len),
        }
        self
    }

    pub fn as_str(&self) -> &str {
        // Whole blocks are validated several times faster than the bytes of a part of one.
        let blocks = std::str::from_utf8(&self.bytes[..self.len.next_multiple_of(16)]);
        blocks.ok().and_then(|text| text.get(..self.len)).unwrap_or_default()
    }

    /// In decimal, with dots between.
    fn push_octets(&mut self, octets: &[u8]) {
        let mut len = self.len;
        for &octet in octets {
            let (text, width) = OCTETS[usize::from(octet)];
            self.bytes[len..len + 4].copy_from_slice(&text);
            len += usize::from(width);
        }
        self.len = len - 1;
    }

    fn push_hex(&mut self, bytes: &[u8]) {
        for (pair, byte) in self.bytes[self.len..].chunks_exact_mut(2).zip(bytes) {
            pair.copy_from_slice(&[HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]]);
        }
        self.len += 2 * bytes.len();
    }

    /// As RFC 5952 writes it, with `-` for `:`, which separates the parts of a Redis key.
    fn push_ipv6(&mut self, address: Ipv6Addr, prefix_len: u8) {
        let groups = address.segments();
        let (mut zeros, mut run) = (0..0, 0);
        for (at, &group) in groups.iter().enumerate() {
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
        if prefix_len < 128 {
            self.push(b"/");
            self.push_octets(&[prefix_len]);
        }
    }

    fn push(&mut self, ascii: &[u8]) {
        self.bytes[self.len..self.len + ascii.len()].copy_from_slice(ascii);
        self.len += ascii.len();
    }
}
