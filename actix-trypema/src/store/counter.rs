//! What a limiter asks of a store.

use std::{pin::Pin, sync::Arc, time::Duration};

use smallvec::SmallVec;
use trypema::WindowSize;

use super::lease_cells::LeaseReader;
use crate::{
    error::ConfigError,
    key::StoredKey,
    limit::{Decision, MAX_CONCURRENT, MAX_COUNT, Quota, Quotas, Rate, Reply, Strategy, Window},
};

/// What a limiter asks of a backend, once, when it is built.
pub trait Store: Send + Sync {
    fn window(&self) -> WindowSize;

    /// Equal for clones.
    fn id(&self) -> usize;

    fn open(&self, plan: &Plan) -> Result<Opened, ConfigError>;

    /// The counts behind `on_error = fallback`.
    fn fallback(&self) -> Result<Arc<dyn Store>, ConfigError>;
}

pub struct Opened {
    pub counter: Arc<dyn Counter>,
    /// A shorter way to what the counter would answer for a client that has a lease.
    pub leases: Option<LeaseReader>,
}

/// A store, opened for one [`Plan`].
pub trait Counter: Send + Sync {
    /// Spends the charge in every window, or in none.
    fn decide(&self, charge: &Charge) -> Answer;

    /// Carries out the command, and tells the client's standing after it. That is a refusal if the
    /// client is blocked.
    fn manage(&self, key: StoredKey, command: Command) -> Reply<Decision>;

    /// `None` for a store that has no breaker.
    fn breaker_is_open(&self) -> Option<bool> {
        None
    }
}

pub enum Answer {
    Ready(Decision),
    Pending(Pending),
}

impl Answer {
    pub async fn decision(self) -> Decision {
        match self {
            Self::Ready(decision) => decision,
            Self::Pending(pending) => pending.await,
        }
    }
}

/// A decision on its way. Dropping it undoes the charge.
pub type Pending = Pin<Box<dyn Future<Output = Decision> + Send>>;

/// The part of a policy that a store enforces.
#[derive(Clone)]
pub struct Plan {
    pub namespace: Arc<str>,
    /// Shortest window first.
    pub rates: Vec<Rate>,
    pub strategy: Strategy,
    pub block_for: Option<Duration>,
    pub timeout: Duration,
}

/// A limit for each of a plan's windows that has none of its own, in their order.
pub type Limits = SmallVec<[Option<u64>; 2]>;

/// One request's claim on its client's budget.
#[derive(Clone)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct Charge {
    pub key: StoredKey,
    /// At most `MAX_COUNT`.
    pub cost: u64,
    pub limits: Limits,
    /// Whether the cost is only held, until the decision's reservation is settled.
    pub is_held: bool,
    /// Whether it is an HTTP request's, which takes a slot and is awaited on its worker's runtime.
    pub is_request: bool,
    /// Whether the rest of the request's cost has already been charged, by another limiter.
    pub is_partial: bool,
    /// Whether the decision must say when each window frees something, which can cost a read.
    pub wants_reset: bool,
    /// How much more to charge as a lease, if the client is far enough from its limit.
    pub lease: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Read,
    Reset,
    Override { window: Window, limit: u64 },
    ClearOverrides,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            namespace: Arc::default(),
            rates: Vec::new(),
            strategy: Strategy::default(),
            block_for: None,
            timeout: Duration::from_millis(200),
        }
    }
}

impl Plan {
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        if !(1..=32).contains(&self.namespace.len()) || !self.namespace.bytes().all(is_allowed) {
            return Err(ConfigError::InvalidNamespace(self.namespace.to_string()));
        }
        if self.rates.iter().any(|rate| rate.limit == Some(0)) {
            return Err(ConfigError::ZeroLimit);
        }
        if self.concurrency().is_some_and(|rate| rate.limit > Some(MAX_CONCURRENT)) {
            return Err(ConfigError::TooManyConcurrent);
        }
        if self.strategy == Strategy::Suppressed
            && self.rates.iter().any(|it| it.window.is_calendar())
        {
            return Err(ConfigError::SuppressedCalendar);
        }
        ConfigError::check_duration("backend_timeout", self.timeout)?;
        self.block_for.map_or(Ok(()), |length| ConfigError::check_duration("block_for", length))
    }

    /// The plan with `configured` in place of its constant windows.
    pub(crate) fn with_constants(&self, configured: &[Rate]) -> Result<Self, ConfigError> {
        let kept =
            self.rates.iter().filter(|rate| rate.limit.is_none() || rate.window.is_concurrent());
        let mut rates: Vec<_> = kept.chain(configured).copied().collect();
        rates.sort_by_key(|rate| rate.window);
        match rates.array_windows().find(|[a, b]| a.window.seconds == b.window.seconds) {
            Some([rate, _]) => Err(ConfigError::WindowConflict(rate.window.to_string())),
            None => Ok(Self { rates, ..self.clone() }),
        }
    }

    /// The rates over time, which come before any limit on concurrency.
    pub(crate) fn timed_rates(&self) -> impl Iterator<Item = &Rate> {
        self.rates.iter().filter(|rate| !rate.window.is_concurrent())
    }

    /// The limit on concurrency, if there is one.
    pub(crate) fn concurrency(&self) -> Option<&Rate> {
        self.rates.last().filter(|rate| rate.window.is_concurrent())
    }

    /// For how long a decision can leave something in the store.
    pub(crate) fn lifetime(&self) -> Duration {
        let longest = self.rates.iter().map(|rate| rate.window.longest()).max();
        longest.max(self.block_for).unwrap_or_default()
    }

    /// The quotas of a client that has used nothing.
    #[inline]
    pub(crate) fn quotas(&self, limits: &[Option<u64>]) -> Quotas {
        let mut quotas = Quotas::new();
        let mut limits = limits.iter();
        for rate in &self.rates {
            quotas.push(Quota::new(rate.window, rate.limit.or_else(|| *limits.next()?)));
        }
        quotas
    }

    /// The same, under the limits that apply to `charge`.
    #[inline]
    pub(crate) fn quotas_for(&self, charge: &Charge) -> Quotas {
        let mut quotas = self.quotas(&charge.limits);
        if let Some(slots) =
            quotas.last_mut().filter(|it| it.window.is_concurrent() && !charge.is_request)
        {
            slots.limit = None;
        }
        quotas
    }
}

impl Charge {
    #[inline]
    pub fn new(key: StoredKey, cost: u64) -> Self {
        let cost = cost.min(MAX_COUNT);
        Self {
            key,
            cost,
            limits: Limits::new(),
            is_held: false,
            is_request: false,
            is_partial: false,
            wants_reset: false,
            lease: 0,
        }
    }
}
