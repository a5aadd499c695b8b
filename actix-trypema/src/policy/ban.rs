//! Holds a limiter's requests against its registry's bans, and reads the ranges that people ban.

use std::time::Duration;

use actix_web::{Error, dev::ServiceRequest, error::ErrorForbidden};
use ipnet::{IpNet, Ipv4Net};

use super::{
    error_info::ErrorKind,
    extract::{KeyExtractor, embedded_ipv4, range},
    http_limiter::HttpLimiter,
    policy::Policy,
};
use crate::{error::FleetError, key::Key, limiter::Reason};

impl Policy {
    /// What finds a request's address. `None` while there are no bans to hold that against.
    #[inline]
    pub(crate) fn client_ip_for_bans(&self) -> Option<&dyn KeyExtractor> {
        self.registry.as_ref().filter(|it| it.controls.bans.any()).map(|it| &*it.client_ip)
    }

    /// What is left of a ban on the address, unless `allow_keys` has it. The registry's `allow` is left to
    /// the caller, as it depends on the request.
    #[inline(never)]
    pub(crate) fn ban_on(&self, address: &Key<'_>) -> Option<Duration> {
        let left = self.registry.as_ref()?.controls.bans.on(address.network()?)?;
        (!self.request.allowed.has_key(address)).then_some(left)
    }
}

impl HttpLimiter {
    /// The error is what a banned client is told.
    #[inline(always)]
    pub fn refuse_if_banned(&self, request: &ServiceRequest) -> Option<Error> {
        self.refuse_address(self.policy.client_ip_for_bans()?, request)
    }

    fn refuse_address(
        &self,
        client_ip: &dyn KeyExtractor,
        request: &ServiceRequest,
    ) -> Option<Error> {
        self.policy.ban_on(client_ip.extract(request).as_ref().ok()?)?;
        (!self.policy.exempts(request)).then(|| self.banned())
    }

    /// Notes the refusal, and returns what the client is told.
    #[cold]
    pub fn banned(&self) -> Error {
        self.limiter.note_rejection(Reason::Ban, None);
        self.forbidden()
    }

    pub fn forbidden(&self) -> Error {
        self.error(ErrorKind::Banned, ErrorForbidden("This address is banned"))
    }
}

/// The range in the form that clients are counted in, so that each of its spellings is one ban.
pub(crate) fn parse_range(text: &str) -> Result<IpNet, FleetError> {
    let range = range::entry(text).and_then(range::network);
    let range = range.ok_or_else(|| FleetError::InvalidRange(text.chars().take(60).collect()))?;
    let range = match [range.network(), range.broadcast()].map(embedded_ipv4) {
        [Some(first), Some(last)] if range.prefix_len() >= 16 => {
            let len = (first.to_bits() ^ last.to_bits()).leading_zeros();
            Ipv4Net::new_assert(first, len.try_into().unwrap_or(32)).into()
        }
        _ => range,
    };
    if range.prefix_len() == 0 { Err(FleetError::EveryAddress) } else { Ok(range.trunc()) }
}
