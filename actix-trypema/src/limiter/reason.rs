//! Why a request was stopped, for metrics and logs.

use crate::store::Decision;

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

    /// For a decision that does not admit.
    pub fn of(decision: &Decision) -> Self {
        match decision.refusal() {
            None => Self::Backend,
            Some(refusal) if refusal.blocked_for.is_some() && !refusal.starts_block => Self::Block,
            Some(refusal) if decision.quotas[refusal.quota].rule.kind.is_window() => Self::Rate,
            Some(_) => Self::Slots,
        }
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
