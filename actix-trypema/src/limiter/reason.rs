//! Why a request was stopped, for metrics and logs.

use crate::record::Outcome;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Rate,
    Block,
    Slots,
    Ban,
    /// Its key, or the limit that comes with it, could not be found.
    Key,
    Backend,
}

impl Reason {
    #[cfg(feature = "metrics")]
    pub const ALL: [Self; 6] =
        [Self::Rate, Self::Block, Self::Slots, Self::Ban, Self::Key, Self::Backend];

    /// For an outcome that does not admit.
    pub fn of(outcome: &Outcome) -> Self {
        match outcome.refusal() {
            None => Self::Backend,
            Some(refusal) if refusal.blocked_for.is_some() && !refusal.starts_block => Self::Block,
            Some(refusal) if outcome.quotas()[refusal.quota].rule.kind.is_window() => Self::Rate,
            Some(_) => Self::Slots,
        }
    }

    /// Whether a limiter lets the request through all the same. Shadow mode waives all but a ban.
    pub fn is_waived(self, is_shadow: bool) -> bool {
        is_shadow && self != Self::Ban
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Rate => "rate",
            Self::Block => "block",
            Self::Slots => "slots",
            Self::Ban => "ban",
            Self::Key => "key",
            Self::Backend => "backend",
        }
    }
}
