//! The one answer to a request, from the store that makes it to the response that shows it.

use std::{cmp::Reverse, time::Duration};

use smallvec::SmallVec;

use super::{
    reservation::{Lease, Reservation},
    window::{MAX_CONCURRENT, MAX_COUNT, Window},
};
use crate::error::BackendFailure;

/// Shortest window first.
pub type Quotas = SmallVec<[Quota; 2]>;

pub struct Decision {
    pub verdict: Verdict,
    pub quotas: Quotas,
    /// The share of requests being shed, once the suppressed strategy is past its limit.
    pub factor: Option<f64>,
    /// Whether it is of a budget that clients past `max_clients` share.
    pub is_shared: bool,
    /// The cost, while it can still change.
    pub reservation: Option<Box<Reservation>>,
    /// Its place among the client's running requests. Dropping it frees that.
    pub slot: Option<Box<Reservation>>,
    pub lease: Option<Box<Lease>>,
}

pub enum Verdict {
    Admitted,
    Refused(Box<Refusal>),
    Failed(Box<Failure>),
}

#[derive(Clone, Copy, Default)]
pub struct Refusal {
    /// The index of the quota with the longest wait.
    pub quota: usize,
    /// After this long, every window admits the same cost. `None` if no wait is known or would help.
    pub wait: Option<Duration>,
    pub remaining_after_waiting: Option<u64>,
    /// What is left of a `block_for`.
    pub blocked_for: Option<Duration>,
    /// Only requests that are still running stand in the way, so it may end at any moment.
    pub is_provisional: bool,
}

pub struct Failure {
    pub cause: BackendFailure,
    pub action: FailureAction,
}

/// What a failure policy chose.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FailureAction {
    Admit,
    /// With the code that a custom policy gave, for the entry point to answer with.
    Refuse(Option<u16>),
}

/// A client's standing in one window.
#[derive(Clone, Copy)]
pub struct Quota {
    pub window: Window,
    /// `None` for a window that is counted, but not limited.
    pub limit: Option<u64>,
    /// Whether the limit is the client's own.
    pub is_overridden: bool,
    pub used: u64,
    /// Until `used` next falls. `None` if nothing is used, or the store was not asked.
    pub frees_in: Option<Duration>,
}

impl Decision {
    #[inline]
    pub fn admitted(quotas: Quotas) -> Self {
        Self {
            verdict: Verdict::Admitted,
            quotas,
            factor: None,
            is_shared: false,
            reservation: None,
            slot: None,
            lease: None,
        }
    }

    pub fn refused(quotas: Quotas, refusal: Refusal) -> Self {
        Self { verdict: Verdict::Refused(Box::new(refusal)), ..Self::admitted(quotas) }
    }

    #[cfg(feature = "redis")]
    pub fn failed(quotas: Quotas, cause: BackendFailure) -> Self {
        let failure = Box::new(Failure { cause, action: FailureAction::Refuse(None) });
        Self { verdict: Verdict::Failed(failure), ..Self::admitted(quotas) }
    }

    /// Whether a limit or a failure policy lets the request through.
    #[inline]
    pub fn admits(&self) -> bool {
        match &self.verdict {
            Verdict::Admitted => true,
            Verdict::Refused(_) => false,
            Verdict::Failed(failure) => failure.action == FailureAction::Admit,
        }
    }

    pub fn refusal(&self) -> Option<&Refusal> {
        match &self.verdict {
            Verdict::Refused(refusal) => Some(refusal),
            _ => None,
        }
    }
}

impl Refusal {
    /// The wait of a provisional refusal.
    pub const SHORT_WAIT: Duration = Duration::from_secs(1);

    /// For a client that has as many requests running as it may.
    pub fn for_want_of_a_slot(quota: usize) -> Self {
        Self { quota, wait: Some(Self::SHORT_WAIT), is_provisional: true, ..Self::default() }
    }
}

impl Quota {
    #[inline]
    pub fn new(window: Window, limit: Option<u64>) -> Self {
        Self { window, limit, is_overridden: false, used: 0, frees_in: None }
    }

    /// The limit, as stores and Structured Field integers hold it.
    #[inline]
    pub fn capacity(&self) -> u64 {
        let most = if self.window.is_concurrent() { MAX_CONCURRENT } else { MAX_COUNT };
        self.limit.map_or(MAX_COUNT, |limit| limit.min(most))
    }

    /// Whether it is a limit over time, which is what headers advertise.
    #[inline]
    pub fn is_rate(&self) -> bool {
        self.limit.is_some() && !self.window.is_concurrent()
    }

    /// What a request of this cost takes from it.
    #[inline]
    pub fn demand(&self, cost: u64) -> u64 {
        if self.window.is_concurrent() { 1 } else { cost }
    }

    #[inline]
    pub fn has_room_for(&self, cost: u64) -> bool {
        self.used + self.demand(cost) <= self.capacity()
    }

    /// Whether no wait would make room.
    pub fn is_too_low_for(&self, cost: u64) -> bool {
        self.demand(cost) > self.capacity()
    }

    #[inline]
    pub fn remaining(&self) -> u64 {
        self.capacity().saturating_sub(self.used)
    }
}

/// All that most answers show of a decision: the limit with the least left, and what is left of it.
#[derive(Clone, Copy)]
pub struct Standing {
    pub limit: u64,
    pub remaining: u64,
}

impl Standing {
    pub const UNLIMITED: Self = Self { limit: u64::MAX, remaining: MAX_COUNT };

    /// `None` if no window is limited.
    #[inline]
    pub fn of(quotas: &[Quota]) -> Option<Self> {
        tightest(quotas)
            .and_then(|quota| Some(Self { limit: quota.limit?, remaining: quota.remaining() }))
    }
}

/// The limited window with the least left. Of equals it is the longest, which frees last.
#[inline]
pub fn tightest(quotas: &[Quota]) -> Option<&Quota> {
    let limited = quotas.iter().filter(|quota| quota.is_rate());
    limited.min_by_key(|quota| (quota.remaining(), Reverse(quota.window)))
}
