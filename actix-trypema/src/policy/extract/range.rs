//! The one reader for the entries of a list of addresses and ranges.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};

use super::address;
use crate::limit::is_padding;

/// The entry without what an editor or a spreadsheet has put around it. `None` for a blank line.
pub(crate) fn entry(text: &str) -> Option<&str> {
    let text = text.trim_matches(|it| is_padding(it) || matches!(it, ',' | ';'));
    Some(text).filter(|text| !text.is_empty())
}

/// Reads an [`entry`] as a network, or as one address.
pub(crate) fn network(entry: &str) -> Option<IpNet> {
    let text = entry.split('/').map(str::trim).collect::<Vec<_>>().join("/");
    // Some programs read a number that starts with 0 as octal, so it is unclear which is meant.
    let is_octal =
        |number: &str| number.len() > 1 && number.starts_with('0') && !number.contains(':');
    if text.contains('.') && text.split(['.', '/']).any(is_octal) {
        return None;
    }
    let Ok(network) = text.parse::<IpNet>() else {
        return address::parse(&text).map(IpNet::from);
    };
    // Peers are compared in their IPv4 form, so an IPv4-mapped network must be as well.
    match (network, network.network().to_canonical()) {
        (IpNet::V6(mapped), IpAddr::V4(address)) => {
            Ipv4Net::new(address, mapped.prefix_len().checked_sub(96)?).ok().map(IpNet::V4)
        }
        _ => Some(network),
    }
}
