//! Limits as users write them, and the rules that stores enforce.

mod calendar;
mod rates;
mod rule;
mod strategy;
mod text;
mod zone;

pub use self::{
    calendar::Anchor,
    rates::{Limit, limit_of},
    rule::{MAX_AT_ONCE, MAX_COUNT, Rule, RuleKind, interval},
    strategy::Strategy,
    text::is_padding,
};
