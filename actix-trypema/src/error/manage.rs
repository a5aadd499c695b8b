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
    /// The namespace has no limit over the window.
    #[error("the namespace has no window of {}; name one of its own", format_duration(*.0))]
    UnknownWindow(Duration),
    /// A block is shorter than a millisecond, or longer than 3650 days.
    #[error("a block must last between 1 millisecond and 3650 days; `reset` ends one")]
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
/// async fn ready(registry: actix_web::web::Data<Registry>) -> Result<&'static str, HealthError> {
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
