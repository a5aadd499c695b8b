use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};

use crate::error::ConfigError;

/// The peers whose forwarding headers are believed.
#[derive(Clone, Debug)]
pub struct TrustedProxies {
    networks: Vec<IpNet>,
    pub(super) unix_socket: bool,
}

impl TrustedProxies {
    /// Each entry is a network (`"10.0.0.0/16"`), an address, or `"unix"` for a peer that has no
    /// address, as on a Unix socket.
    ///
    /// # Errors
    ///
    /// If an entry is none of these, or together they cover all of IPv4 or all of IPv6.
    pub fn new(entries: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, ConfigError> {
        let mut networks = Vec::new();
        let mut unix_socket = false;
        for entry in entries {
            let entry = entry.as_ref().trim();
            if entry.eq_ignore_ascii_case("unix") {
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
        Ok(Self { networks, unix_socket })
    }

    pub(super) fn contains(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        self.networks.iter().any(|network| network.contains(&address))
    }
}

fn network(entry: &str) -> Option<IpNet> {
    let Ok(network) = entry.parse::<IpNet>() else {
        return super::address::parse(entry).map(IpNet::from);
    };
    // Peers are compared in their IPv4 form, so an IPv4-mapped network must be as well.
    match (network, network.network().to_canonical()) {
        (IpNet::V6(mapped), IpAddr::V4(address)) => {
            Ipv4Net::new(address, mapped.prefix_len().checked_sub(96)?).ok().map(IpNet::V4)
        }
        _ => Some(network),
    }
}
