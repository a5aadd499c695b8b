//! The clients that are not counted.

use std::{collections::HashSet, sync::Arc};

use actix_web::dev::ServiceRequest;
use ipnet::IpNet;

use super::extract::{KeyExtractor, counts_by_address, is_private, range};
use crate::key::{Key, Plain};

#[derive(Clone, Default)]
pub struct AllowList {
    /// Plain keys.
    keys: HashSet<String>,
    /// For keys that are addresses.
    key_ranges: Vec<IpNet>,
    /// For the client's address whatever its key, and what finds that address.
    addresses: Option<(Vec<IpNet>, Arc<dyn KeyExtractor>)>,
}

impl AllowList {
    pub(crate) fn add_key(&mut self, key: &Key<'_>) {
        self.keys.insert(key.to_string());
    }

    /// Returns whether it is a range, and the extractor's keys are addresses.
    pub(crate) fn add_key_range(&mut self, text: &str, extractor: &dyn KeyExtractor) -> bool {
        let range =
            range::entry(text).and_then(range::network).filter(|_| counts_by_address(extractor));
        range.map(|range| self.key_ranges.push(range)).is_some()
    }

    pub(crate) fn set_addresses(&mut self, ranges: Vec<IpNet>, client_ip: Arc<dyn KeyExtractor>) {
        self.addresses = (!ranges.is_empty()).then_some((ranges, client_ip));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.key_ranges.is_empty() && self.addresses.is_none()
    }

    pub(crate) fn has_key(&self, key: &Key<'_>) -> bool {
        (!self.keys.is_empty() && self.keys.contains(&*key.text()) && !is_forged(key))
            || (!self.key_ranges.is_empty() && is_within(key, &self.key_ranges))
    }

    pub(crate) fn has_sender_of(&self, request: &ServiceRequest) -> bool {
        self.addresses.as_ref().is_some_and(|(ranges, client_ip)| {
            client_ip.extract(request).is_ok_and(|address| is_within(&address, ranges))
        })
    }

    /// Whether all of the range's addresses are allowed, whatever their key.
    pub(crate) fn has_range(&self, range: IpNet) -> bool {
        self.addresses.iter().flat_map(|(ranges, _)| ranges).any(|it| it.contains(&range))
    }

    /// For a client that has no request, and so no address but its key.
    pub(crate) fn has_client(&self, key: &Key<'_>) -> bool {
        let is_address = matches!(key.0, Plain::Address(_) | Plain::Embedded(_));
        self.has_key(key)
            || self
                .addresses
                .as_ref()
                .is_some_and(|(ranges, _)| is_address && is_within(key, ranges))
    }
}

/// Anyone can write a private address into one of 6to4 or Teredo.
fn is_forged(key: &Key<'_>) -> bool {
    matches!(key.0, Plain::Embedded(host) if is_private(host.into()))
}

fn is_within(key: &Key<'_>, ranges: &[IpNet]) -> bool {
    let client = key.network().filter(|_| !is_forged(key));
    // An IPv6 client is a network, so any address of it names it.
    client.is_some_and(|client| ranges.iter().any(|it| it.contains(&client) || client.contains(it)))
}
