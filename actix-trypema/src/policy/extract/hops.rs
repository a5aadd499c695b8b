//! Reads forwarding headers from the right, where the proxies wrote. Whatever the client put on the
//! left, an open quote included, cannot change how their part is read.

use std::net::IpAddr;

use super::address;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Syntax {
    /// `a, b, c`, as in `X-Forwarded-For`.
    List,
    /// `for=a;proto=https, for=b`, as in RFC 7239.
    Forwarded,
    /// An address and always a port, with no brackets around IPv6, as `CloudFront` writes.
    WithPort,
}

#[derive(Clone, Copy)]
pub(super) enum Hop {
    Address(IpAddr),
    Unix,
    Invalid,
}

impl Syntax {
    /// The hops of one header line, last first.
    pub fn hops(self, line: &[u8]) -> impl Iterator<Item = Hop> {
        split_from_right(line, b',').map(move |element| self.hop(element).unwrap_or(Hop::Invalid))
    }

    fn hop(self, element: &[u8]) -> Option<Hop> {
        let node = if self == Self::Forwarded { for_parameter(element)? } else { element };
        let node = std::str::from_utf8(node).ok()?;
        let without_port =
            (self == Self::WithPort).then(|| address::parse(node.rsplit_once(':')?.0));
        let address = without_port.flatten().or_else(|| address::parse(node));
        address.map(Hop::Address).or_else(|| address::is_unix(node).then_some(Hop::Unix))
    }
}

fn for_parameter(element: &[u8]) -> Option<&[u8]> {
    let mut values = split_from_right(element, b';').filter_map(|pair| {
        let (name, value) = pair.split_at(pair.iter().position(|&byte| byte == b'=')?);
        name.trim_ascii().eq_ignore_ascii_case(b"for").then(|| &value[1..])
    });
    values.next().filter(|_| values.next().is_none())
}

/// Splits at separators outside quotes, and skips empty parts as HTTP asks of lists.
fn split_from_right(mut rest: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let parts = std::iter::from_fn(move || {
        if rest.is_empty() {
            return None;
        }
        let (mut quoted, mut end) = (false, rest.len());
        let found = loop {
            match rest[..end].iter().rposition(|&byte| byte == separator || byte == b'"') {
                Some(at) if quoted || rest[at] == b'"' => {
                    quoted ^= rest[at] == b'"' && !(quoted && rest[..at].ends_with(b"\\"));
                    end = at;
                }
                found => break found,
            }
        };
        let part = &rest[found.map_or(0, |at| at + 1)..];
        rest = &rest[..found.unwrap_or(0)];
        Some(part.trim_ascii())
    });
    parts.filter(|part| !part.is_empty())
}
