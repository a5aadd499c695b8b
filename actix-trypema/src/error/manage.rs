//! What can go wrong in managing a client or a fleet.

use std::{fmt, time::Duration};

use humantime::format_duration;

use super::{backend::BackendFailure, config::ConfigError};

/// Why a client could not be read or changed.
///
/// ```
/// use actix_trypema::{ClientError, Registry};
///
/// let client = Registry::default().client("no-such", "alice");
/// assert!(matches!(client, Err(ClientError::UnknownNamespace(_))));
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    /// No attribute or configured limit has the namespace.
    #[error(
        "no #[rate_limit] or configured limit has the namespace {0:?}; `Registry::policies` lists them"
    )]
    UnknownNamespace(String),
    /// No request could have the key, or it is a range of addresses or a stored key.
    #[error(
        "no request could have this key; name one client as the namespace's extractor would, and \
         not by a range or by the stored key in `RejectionInfo`"
    )]
    InvalidKey,
    /// The namespace has a budget for each route, and the key names none.
    #[error(
        "the namespace counts each route apart; put the route before the client, as in \
         `GET /items/{{id}}|203.0.113.7`"
    )]
    MissingRoute,
    /// The change would have no effect on the client.
    #[error("that would have no effect, as {0}")]
    Exempt(Exemption),
    /// The client has no limit over the window. Where plans come with requests, it has those that are stored
    /// for it, and those of the plan given to `with_limit`.
    #[error("the client has no window of {}; name one of its own", format_duration(*.0))]
    UnknownWindow(Duration),
    /// A block is shorter than a millisecond, or longer than 3650 days.
    #[error("a block must last between 1 millisecond and 3650 days; `unblock` ends one")]
    InvalidDuration,
    /// A grant could never be spent, or could not be told from another.
    #[error("nothing was granted, as {0}")]
    InvalidGrant(&'static str),
    /// The client has as much credit, or as many credits or recent grants, as it can have.
    #[error(
        "nothing was granted, as a client can have at most 1,000 grants in seven days, credit with 100 \
         different expiries, and 999,999,999,999,999 in all; grant larger amounts with fewer expiries"
    )]
    TooMuchCredit,
    /// An attribute with the namespace is faulty.
    #[error("{0}")]
    Misconfigured(String),
    /// The backend failed.
    #[error(transparent)]
    Backend(#[from] BackendFailure),
}

/// Why no limit or block refuses a client.
///
/// ```
/// fn is_allowed(client: &actix_trypema::Client) -> bool {
///     client.exemption() == Some(actix_trypema::Exemption::Allowed)
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Exemption {
    /// It is in an allow list.
    #[error("the client is in the allow list, so no limit, block or ban applies to it")]
    Allowed,
    /// Its namespace is in shadow mode.
    #[error("the namespace is in shadow mode, where only a ban refuses a request")]
    Shadow,
    /// The registry is not `enabled`.
    #[error("this instance's limits are switched off")]
    Disabled,
}

/// Why a ban or a published limit could not be changed or read.
///
/// ```
/// use actix_trypema::{FleetError, Registry};
///
/// async fn is_a_typo(registry: &Registry, range: &str) -> bool {
///     matches!(registry.unban(range).await, Err(FleetError::InvalidRange(_)))
/// }
/// ```
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum FleetError {
    /// The text is not an address or a network.
    #[error(
        "{0:?} is not an address or a range; write one such as 198.51.100.7 or 198.51.100.0/24"
    )]
    InvalidRange(String),
    /// The range is all of IPv4 or all of IPv6.
    #[error("that range is every address, so it would ban every client; write a narrower one")]
    EveryAddress,
    /// All of the range is in the registry's `allow`.
    #[error("that ban would have no effect, as the range is in the allow list")]
    Allowed,
    /// 100,000 ranges are banned already.
    #[error(
        "100,000 ranges are banned, which is the most; lift some, or ban wider ranges in their place"
    )]
    TooManyBans,
    /// The namespace is unknown, its limiters cannot enforce the limit, or a ban's length is out of range.
    #[error(transparent)]
    Invalid(#[from] ConfigError),
    /// The backend failed. A change may have been made all the same, and is safe to make again.
    #[error("{}{}", .0, if .0.code() == Some("NOPERM") { FLEET_RIGHTS } else { "" })]
    Backend(#[from] BackendFailure),
}

const FLEET_RIGHTS: &str =
    "; grant the Redis user `+eval +time +hget +hgetall +hscan +hset +hdel +pexpire`";

impl fmt::Debug for FleetError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The backends that cannot decide. In a handler, `?` makes it a 503 with its message.
///
/// ```
/// use actix_trypema::{HealthError, Registry};
///
/// async fn ready(registry: Registry) -> Result<&'static str, HealthError> {
///     registry.health().await.map(|()| "Ready")
/// }
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub struct HealthError {
    /// Each one's name, and why.
    pub failures: Vec<(String, BackendFailure)>,
}

impl fmt::Display for HealthError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |(name, failure): &(_, _)| format!("{name:?} cannot decide, as {failure}");
        f.write_str(&self.failures.iter().map(line).collect::<Vec<_>>().join("; "))
    }
}
