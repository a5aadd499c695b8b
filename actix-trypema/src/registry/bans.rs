//! Bans on addresses, for every instance.

use std::time::Duration;

use ipnet::IpNet;

use super::registry::Registry;
use crate::{
    error::{ConfigError, FleetError},
    key::{Key, Plain},
    policy::{ban::parse_range, extract::range},
    store::Change,
};

/// A banned address or range.
///
/// ```
/// for ban in actix_trypema::Registry::default().known_bans() {
///     println!("{} for another {:?}", ban.range, ban.ends_in);
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ban {
    /// In its usual spelling, such as `198.51.100.7` or `198.51.100.0/24`.
    pub range: String,
    /// What is left of it.
    pub ends_in: Duration,
}

impl Registry {
    /// Has every limiter of the registry answer an address or a range with 403 for that long, on every
    /// instance that shares the `"default"` backend, within two seconds. The address is the one that
    /// `client_ip` finds. Banning a range again sets its length anew. A blank text, as from a line of a list,
    /// is ignored.
    ///
    /// Addresses in `allow`, and requests that a limiter excludes, are let through all the same.
    ///
    /// # Errors
    ///
    /// If the text is not a range, is every address or is all in `allow`, the length is not between 1 millisecond and 3650
    /// days, 100,000 ranges are banned already, or the backend fails.
    pub async fn ban(&self, range: &str, length: Duration) -> Result<(), FleetError> {
        ConfigError::check_duration("ban", length)?;
        let Some(range) = range::entry(range) else { return Ok(()) };
        let (range, store) = (parse_range(range)?, self.0.config.default_backend());
        if self.0.config.defaults.request.allowed.has_range(range) {
            return Err(FleetError::Allowed);
        }
        let _room = store.controls().bans.reserve(range).ok_or(FleetError::TooManyBans)?;
        store.change(Change::Ban(range, length)).await?;
        Ok(())
    }

    /// Lifts the ban on exactly that range, in any spelling. Returns whether there was one.
    ///
    /// # Errors
    ///
    /// If the text is not a range, or the backend fails.
    pub async fn unban(&self, range: &str) -> Result<bool, FleetError> {
        let Some(range) = range::entry(range) else { return Ok(false) };
        let change = Change::Ban(parse_range(range)?, Duration::ZERO);
        Ok(self.0.config.default_backend().change(change).await?)
    }

    /// The bans in force, in the order of their addresses.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn bans(&self) -> Result<Vec<Ban>, FleetError> {
        self.0.config.default_backend().refresh().await?;
        Ok(self.known_bans())
    }

    /// As [`bans`](Self::bans), without asking the backend. These are what this instance enforces, during
    /// an outage too.
    #[must_use]
    pub fn known_bans(&self) -> Vec<Ban> {
        self.bans_where(|_| true)
    }

    /// Those of [`known_bans`](Self::known_bans) that cover an address, or any part of a range. It may be in
    /// any spelling.
    ///
    /// # Errors
    ///
    /// If the text is not a range, or is every address.
    pub fn bans_on(&self, range: &str) -> Result<Vec<Ban>, FleetError> {
        let range = parse_range(range)?;
        Ok(self.bans_where(|banned| banned.contains(&range) || range.contains(banned)))
    }

    fn bans_where(&self, picks: impl Fn(&IpNet) -> bool) -> Vec<Ban> {
        let bans = self.0.config.default_backend().controls().bans.list().into_iter();
        bans.filter(|(range, _)| picks(range))
            .map(|(range, ends_in)| Ban { range: Key(Plain::Address(range)).to_string(), ends_in })
            .collect()
    }
}
