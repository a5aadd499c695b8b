//! Mistakes in the set-up.

use std::{fmt, time::Duration};

use humantime::format_duration;
use trypema::TrypemaError;

/// The longest window, block or timeout.
pub(crate) const MAX_DURATION: Duration = Duration::from_secs(3650 * 24 * 3600);

/// How many ranges can be banned at once.
pub(crate) const MAX_BANS: usize = 100_000;

/// A mistake in the set-up of a limiter, a backend or a registry. Its message says how to mend it.
///
/// ```
/// use actix_trypema::{ConfigError, extract::TrustedProxies};
///
/// assert!(matches!(TrustedProxies::new(["0.0.0.0/0"]), Err(ConfigError::TrustsEveryone)));
/// ```
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The middleware was given no namespace.
    #[error("the limiter has no namespace; name its budget with `.namespace(\"api\")`")]
    MissingNamespace,

    /// The namespace does not match `[a-z0-9-]{1,32}`.
    #[error("{0:?} is not a valid namespace; use 1 to 32 of `a-z`, `0-9` and `-`")]
    InvalidNamespace(String),

    /// The middleware was not told who to count.
    #[error("the limiter has no key; say who is counted with `.extractor(PeerIp::default())`")]
    MissingExtractor,

    /// The middleware was given no rate.
    #[error("the limiter has no rate; give one with `.limit(..)`, `.rate(..)` or `.rate_fn(..)`")]
    MissingRate,

    /// The rate times the backend's window is below one.
    #[error("the rate allows less than one request a window; give the backend a longer window")]
    ZeroCapacity,

    /// A limit is 0.
    #[error("a limit of 0 would refuse every request; make it at least 1")]
    ZeroLimit,

    /// A limit on concurrency is above 50,000.
    #[error("`concurrent` is at most 50,000; lower it")]
    TooManyConcurrent,

    /// A fixed cost is above a limit.
    #[error(
        "the cost is above a limit, so every request would be refused; lower it or raise the limit"
    )]
    CostAboveLimit,

    /// `max_clients` is 0.
    #[error("with a `max_clients` of 0, no client could be counted; make it at least 1")]
    ZeroClients,

    /// A duration is zero or longer than 3650 days.
    #[error("`{0}` must be between 1 millisecond and 3650 days")]
    InvalidDuration(&'static str),

    /// The middleware's fallback counts over another window than its backend.
    #[error(
        "the fallback's window is {} and the backend's {}; build both with the same window",
        format_duration(*.fallback),
        format_duration(*.backend)
    )]
    FallbackWindowMismatch {
        /// The backend's window.
        backend: Duration,
        /// The fallback's window.
        fallback: Duration,
    },

    /// Counting only some responses, or reserving, was combined with the suppressed strategy.
    #[error(
        "`Strategy::Suppressed` sheds by the load offered, so it cannot give a request's cost \
         back; use `Count::All` and a plain cost, or `Strategy::Absolute`"
    )]
    SuppressedCannotGiveBack,

    /// A calendar window was combined with the suppressed strategy.
    #[error(
        "`Strategy::Suppressed` sheds by the load in a sliding window, so it cannot serve a calendar \
         one; use a sliding window or `Strategy::Absolute`"
    )]
    SuppressedCalendar,

    /// The suppressed strategy was asked of a backend that has a `TestClock`.
    #[error(
        "`Strategy::Suppressed` sheds by Trypema's own clock, which a `TestClock` cannot move; use \
         `Local::default()` or `Strategy::Absolute`"
    )]
    SuppressedTestClock,

    /// Two options cannot work together. This says why.
    #[error("{0}; remove one of them")]
    Incompatible(&'static str),

    /// An option about rates was given to a limiter that only limits requests at once.
    #[error("`{0}` is about rates, and `concurrent` is not one; add a limit, or remove `{0}`")]
    NeedsRate(&'static str),

    /// An entry of `allow_keys` is not a key that the extractor could produce.
    #[error("entry {0} of `allow_keys` (from 0) can never match; write it as the extractor would")]
    InvalidAllowedKey(usize),

    /// The text is not an HTTP header name.
    #[error("{0:?} is not a header name; write one such as \"x-api-key\"")]
    InvalidHeaderName(String),

    /// An entry of the trusted proxies is not an address or a network.
    #[error(
        "{0:?} is not a proxy; write an address, a network such as \"10.0.0.0/16\" or \"unix\""
    )]
    InvalidProxy(String),

    /// The trusted proxies cover all of IPv4 or all of IPv6.
    #[error("trusting every address lets clients choose their own key; list only your proxies")]
    TrustsEveryone,

    /// The number of trusted hops is not in `1..=64`.
    #[error("{0} is not a number of proxies; count the entries that yours add, from 1 to 64")]
    InvalidHopCount(usize),

    /// The IPv6 prefix length is not in `1..=128`.
    #[error("{0} is not an IPv6 prefix length; use 1 to 128")]
    InvalidIpv6Prefix(u8),

    /// Two backends of a registry have one name.
    #[error("the backend {0:?} is registered twice; give each backend its own name")]
    DuplicateBackend(String),

    /// An attribute names a backend that the registry does not have.
    #[error(
        "the backend {0:?} is not registered; add `.backend({0:?}, ..)` to the `Registry` and \
         pass the registry to `App::app_data`"
    )]
    UnknownBackend(String),

    /// Nothing uses a registered backend, and limits count in process instead.
    #[error(
        "nothing uses the backend {0:?}; register it as \"default\", or name it with \
         `backend = {0:?}` or `limit_on`"
    )]
    UnusedBackend(String),

    /// A limit cannot be read or enforced.
    #[error(transparent)]
    InvalidLimit(#[from] ParseLimitError),

    /// A registry was given two limits for one namespace.
    #[error("the namespace {0:?} is given two limits; join them with `Limit::and`")]
    DuplicateLimit(String),

    /// No attribute or configured limit has the namespace.
    #[error(
        "no #[rate_limit] or configured limit has the namespace {0:?}; add `.limit({0:?}, ..)` to the `Registry`"
    )]
    UnknownNamespace(String),

    /// A namespace has no windows.
    #[error("the namespace {0:?} has no limit; add `.limit({0:?}, ..)` to the `Registry`")]
    MissingLimit(String),

    /// A configured window is as long as one whose limit comes from `arg(..)`.
    #[error("the configured limit and `arg(..)` both limit the window of {0}; remove one of them")]
    WindowConflict(String),

    /// An attribute and `limit_on` name different backends.
    #[error("`limit_on` puts the namespace on the backend {0:?}; name the same here, or none")]
    BackendConflict(String),

    /// An entry of `allow` is not an address or a network.
    #[error("{0:?} cannot be allowed; write an address, or a network such as \"10.0.0.0/8\"")]
    InvalidAllowedAddress(String),

    /// `show_keys` names a namespace that counts by the `authorization` header.
    #[error("the keys of {0:?} are credentials, which must not be listed; remove its `show_keys`")]
    SecretKeys(String),

    /// Two attributes with one namespace disagree, so they cannot share a budget.
    #[error(
        "it differs in its {what} from {other}, which has the same namespace; make them agree or \
         give each its own namespace"
    )]
    NamespaceConflict {
        /// What differs, such as `limits` or `key`.
        what: String,
        /// The other attribute's handler, file and line.
        other: String,
    },

    /// Everything that [`Registry::verify`](crate::Registry::verify) found.
    #[error("{}", list(.0))]
    Faults(Vec<Fault>),

    /// The Redis URL cannot be used. It is left out of the message, as it may hold a password.
    #[error(
        "the Redis URL is not valid; write `redis://[[user]:password@]host[:port][/db]` with the \
         password percent-encoded, `redis+cluster://host:port,host:port`, or \
         `redis+sentinel://host:port,host:port/service[/db]` (`rediss` needs the feature \
         `redis-tls`)"
    )]
    InvalidRedisUrl,

    /// The Redis URL has a part that would be ignored. This has the fix.
    #[error("a part of the Redis URL would be ignored; {0}")]
    IgnoredInRedisUrl(&'static str),

    /// The server speaks TLS and the URL does not, or the other way round.
    #[error(
        "the Redis URL has the wrong scheme for its port; write `rediss://` for a port with TLS, \
         and `redis://` for one without"
    )]
    RedisScheme,

    /// What was given to `certificates` cannot be used.
    #[error("the `certificates` cannot be used: {0}")]
    InvalidCertificates(String),

    /// The server's certificate was not accepted.
    #[error(
        "Redis's certificate was not accepted ({0}); give its CA to the builder's `certificates`, \
         use the host name that it is for, or end the URL with `#insecure`"
    )]
    RedisCertificate(String),

    /// The server ended the TLS handshake, as it does without a client certificate that it trusts.
    #[error(
        "Redis refused the TLS connection ({0}); if it asks for a client certificate, as it does \
         by default, give one that it trusts to the builder's `certificates`"
    )]
    RedisClientCertificate(String),

    /// `credentials` or `certificates` was given beside a `ConnectionManager`.
    #[error(
        "`credentials` and `certificates` do not apply to your own connection; use `connect_with`"
    )]
    OwnConnection,

    /// The Sentinels' user may not ask for the primary. This has the rights that it needs.
    #[error(
        "the Sentinel user may not run SENTINEL MASTERS; on each Sentinel, run `ACL SETUSER <user> {0}`"
    )]
    SentinelPermissions(&'static str),

    /// Redis answered at start-up, and turned the credentials down.
    #[error("Redis refused the credentials; check the user and password in the URL")]
    RedisCredentials,

    /// The Redis user lacks a right that every decision needs.
    #[error(
        "the Redis user may not {lacks}; grant it with `ACL SETUSER <user> ~{prefix}.v* +evalsha \
         +eval +time +mget +set +scan +hscan +hgetall +hget +hset +hdel +pttl +pexpire +info +ping +select \
         +asking +cluster|slots`"
    )]
    RedisPermissions {
        /// What it may not do.
        lacks: &'static str,
        /// The backend's prefix.
        prefix: String,
    },

    /// The URL leads to a replica.
    #[error(
        "this Redis is a read-only replica; give the primary's URL, or a `redis+sentinel://` one"
    )]
    RedisReplica,

    /// The URL leads to a server without scripting, such as a Sentinel.
    #[error(
        "this server does not run scripts; if it is a Sentinel, write \
         `redis+sentinel://host:port/service`, and else enable `EVAL` and `EVALSHA`"
    )]
    RedisWithoutScripts,

    /// The server runs scripts, but does not tell them the time.
    #[error(
        "this server does not allow `TIME` in scripts, as some serverless offers do not; windows \
         are measured by it, so use a server that does"
    )]
    RedisWithoutTime,

    /// Redis answered at start-up with an error that waiting will not mend.
    #[error("Redis cannot be used: {0}; check the URL and the server's settings")]
    RedisUnusable(String),

    /// The Postgres URL is malformed, or has a part that would be ignored.
    #[error("the Postgres URL cannot be used: {0}")]
    PostgresUrl(String),

    /// Postgres is up, and will not let the backend in. The text has the cause and the fix.
    #[error("Postgres cannot be used: {0}")]
    PostgresUnusable(String),

    /// The file cannot be opened, or is not this library's. The text has the cause.
    #[error("{} cannot be used for rate limits: {cause}", path.display())]
    SqliteUnusable {
        /// As it was given.
        path: std::path::PathBuf,
        /// What is wrong.
        cause: String,
    },

    /// The prefix leaves no room for the suffixes that are added to it.
    #[error("the prefix is longer than 200 bytes; shorten it")]
    PrefixTooLong,

    /// The thread that talks to shared backends could not be started.
    #[error("the background thread could not be started: {0}")]
    Background(String),

    /// Trypema refused a setting.
    #[error(transparent)]
    Trypema(#[from] TrypemaError),
}

// `main` prints a returned error with `Debug`, and that is where people must read the fix.
impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl ConfigError {
    /// The bound keeps every deadline within what `Instant` and Redis can hold.
    pub(crate) fn check_duration(name: &'static str, value: Duration) -> Result<(), Self> {
        let allowed = Duration::from_millis(1)..=MAX_DURATION;
        if allowed.contains(&value) { Ok(()) } else { Err(Self::InvalidDuration(name)) }
    }
}

fn list(faults: &[Fault]) -> String {
    let lines: Vec<_> = faults.iter().map(Fault::to_string).collect();
    format!("faulty #[rate_limit] attributes:\n  {}", lines.join("\n  "))
}

/// Why a text is not a [`Limit`](crate::Limit). Its message names the part that is wrong.
///
/// ```
/// let error = "10/s, 5/fortnight".parse::<actix_trypema::Limit>().unwrap_err();
/// assert!(error.to_string().contains("5/fortnight"));
/// ```
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{part:?} is not a limit: {reason}")]
pub struct ParseLimitError {
    part: String,
    reason: &'static str,
}

impl ParseLimitError {
    pub(crate) fn new(part: &str, reason: &'static str) -> Self {
        Self { part: part.chars().take(60).collect(), reason }
    }
}

impl fmt::Debug for ParseLimitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One thing wrong with one attribute.
///
/// ```
/// use actix_trypema::{ConfigError, Registry};
///
/// if let Err(ConfigError::Faults(faults)) = Registry::default().verify() {
///     for fault in faults {
///         eprintln!("{}: {}", fault.namespace, fault.error);
///     }
/// }
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Fault {
    /// Where the attribute is.
    pub location: Location,
    /// Its namespace.
    pub namespace: &'static str,
    /// What is wrong, and how to mend it.
    pub error: ConfigError,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, namespace {:?}: {}", self.location, self.namespace, self.error)
    }
}

/// Where an attribute is in the source.
///
/// ```
/// for policy in actix_trypema::Registry::default().policies().iter() {
///     println!("{}:{}", policy.location.file, policy.location.line);
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    /// The handler, with its module path.
    pub handler: &'static str,
    /// The source file.
    pub file: &'static str,
    /// The attribute's line.
    pub line: u32,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}:{})", self.handler, self.file, self.line)
    }
}
