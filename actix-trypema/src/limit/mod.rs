//! Limits as users write them, and the rules that stores enforce.

mod calendar;
#[expect(clippy::module_inception, reason = "a file is named for its type")]
mod limit;
mod rule;
mod strategy;
mod text;
mod zone;

pub use self::{
    calendar::Anchor,
    limit::{Limit, limit_of},
    rule::{MAX_AT_ONCE, MAX_COUNT, Rule, RuleKind, interval},
    strategy::Strategy,
    text::is_padding,
};
