//! Limits as users write them, and the rules that stores enforce.

mod rates;
mod rule;
mod strategy;
mod text;

pub use self::{
    rates::{Limit, limit_of},
    rule::{MAX_AT_ONCE, MAX_COUNT, Rule, RuleKind},
    strategy::Strategy,
};
