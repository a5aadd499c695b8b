//! The answer to an operation, from the store that makes it to the response that shows it.

use std::time::Duration;

use smallvec::SmallVec;

use super::{
    ledger::Entry,
    quota::{Quota, Standing},
};
use crate::{clock::Nanos, error::BackendFailure};

/// It is small, as most requests are admitted and show no more than their standing.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub verdict: Verdict,
    /// For what the store has charged, or may have.
    pub ticket: Option<Ticket>,
    /// After an admission, if any window is limited.
    pub standing: Option<Standing>,
    /// For a metered spend without details: the final costs in each of its calendar windows.
    pub final_costs: [u64; 2],
    pub details: Option<Box<Details>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Verdict {
    /// It has not been applied yet, or another of its request's operations was refused.
    #[default]
    Undecided,
    Admitted,
    Refused,
    Failed,
}

#[derive(Clone, Debug, Default)]
pub struct Details {
    /// One for each rule, in their order.
    pub quotas: SmallVec<[Quota; 2]>,
    /// Whether a store has filled the quotas in.
    pub is_read: bool,
    /// It counts if the verdict is `Refused`.
    pub refusal: Refusal,
    /// The share of requests being shed, once the suppressed strategy is past its limit.
    pub factor: Option<f64>,
    /// The index of the window that was asked to shed the cost.
    pub offered_to: Option<usize>,
    pub failure: Option<Failure>,
    /// The time of day, where a header needs it.
    pub decided_at: Nanos,
    /// What is left of the client's credit, if its action shows that.
    pub credit: u64,
    /// What a spend took from each credit.
    pub drawn: Vec<Entry>,
    pub grant: Option<GrantResult>,
    /// What an inspection found.
    pub stored: Vec<Quota>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GrantResult {
    Added,
    Repeated,
    Expired,
    /// The client has as many credits or ids as it can have.
    Full,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Refusal {
    /// The index of the quota with the longest wait.
    pub quota: usize,
    /// After this long, every window admits the same cost. `None` if no wait is known or would help.
    pub wait: Option<Duration>,
    pub remaining_after_waiting: Option<u64>,
    /// What is left of the client's block.
    pub blocked_for: Option<Duration>,
    /// Whether this refusal is the one that started the block.
    pub starts_block: bool,
    /// Only requests that are still running stand in the way, so it may end at any moment.
    pub is_provisional: bool,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub cause: BackendFailure,
    pub action: FailureAction,
}

/// What a failure policy chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureAction {
    Admit,
    /// With the status that a custom policy gave, for the entry point to answer with.
    Refuse(Option<u16>),
}

/// What a store needs to find a charge again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ticket {
    /// When it was made, on the record's clock.
    Charged(Nanos),
    /// The id under which a shared store follows it, until it is settled. It is a hold that must be
    /// renewed, or a call that timed out and may yet be answered.
    Followed(u64),
    /// The store failed and charged nothing, but counts the request's slot.
    Uncharged,
}

impl Ticket {
    /// When it was charged. A spend that never was is older than any window.
    pub fn time(self) -> Nanos {
        if let Self::Charged(time) = self { time } else { 0 }
    }
}

impl Outcome {
    /// An undecided one, with quotas that no store has read.
    pub fn blank(quotas: impl Iterator<Item = Quota>) -> Self {
        let details = Details { quotas: quotas.collect(), ..Details::default() };
        Self { details: Some(details.into()), ..Self::default() }
    }

    pub fn is_admitted(&self) -> bool {
        self.verdict == Verdict::Admitted
    }

    pub fn is_undecided(&self) -> bool {
        self.verdict == Verdict::Undecided
    }

    pub fn is_refused(&self) -> bool {
        self.verdict == Verdict::Refused
    }

    /// Whether a limit or a failure policy lets the request through.
    #[inline]
    pub fn admits(&self) -> bool {
        self.is_admitted() || self.failure().is_some_and(|it| it.action == FailureAction::Admit)
    }

    /// Empty if it has no details.
    pub fn quotas(&self) -> &[Quota] {
        self.details.as_deref().map_or(&[], |details| &details.quotas)
    }

    pub fn drawn(&self) -> &[Entry] {
        self.details.as_deref().map_or(&[], |details| &details.drawn)
    }

    pub fn factor(&self) -> Option<f64> {
        self.details.as_ref()?.factor
    }

    pub fn refusal(&self) -> Option<&Refusal> {
        self.details.as_ref().filter(|_| self.is_refused()).map(|details| &details.refusal)
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.details.as_ref().filter(|_| self.verdict == Verdict::Failed)?.failure.as_ref()
    }

    pub fn details_mut(&mut self) -> &mut Details {
        self.details.get_or_insert_default()
    }

    /// For an outcome that has its quotas.
    pub fn refuse(&mut self, refusal: Refusal) {
        self.verdict = Verdict::Refused;
        self.details_mut().refusal = refusal;
    }

    pub fn fail(&mut self, cause: BackendFailure) {
        self.verdict = Verdict::Failed;
        let details = self.details_mut();
        details.failure = Some(Failure { cause, action: FailureAction::Refuse(None) });
        details.drawn.clear();
    }

    /// Refuses a cost that no wait would make room for. Returns whether it is one.
    pub fn refuse_if_hopeless(&mut self, cost: u64) -> bool {
        let quota = self.quotas().iter().position(|quota| quota.is_too_low_for(cost));
        quota.map(|quota| self.refuse(Refusal { quota, ..Refusal::default() })).is_some()
    }
}

impl Details {
    /// For a client with an override of 0. It holds even if its window is no longer among the rules.
    pub fn apply_zero_override(&mut self) {
        if !self.quotas.iter().any(|quota| quota.is_overridden && quota.limit() == Some(0)) {
            self.quotas.iter_mut().for_each(|quota| quota.set_override(0));
        }
    }
}

impl Refusal {
    /// For want of what running requests or waiters have, which may come free at any moment.
    pub fn provisional(quota: usize) -> Self {
        Self { quota, wait: Some(Duration::from_secs(1)), is_provisional: true, ..Self::default() }
    }
}
