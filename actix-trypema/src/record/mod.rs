//! The rules, as a pure function over plain records. Nothing here locks, waits or reads a clock.
//!
//! The model is that of docs/stored-format.md. `store/redis/*.lua` are the same rules for Redis, and
//! a test holds the two together byte for byte.

mod archive;
mod blocks;
mod bucket;
pub mod bytes;
mod calendar;
mod counter;
mod credit;
mod decide;
mod ledger;
mod manage;
mod open;
mod operation;
mod outcome;
mod overrides;
mod quota;
#[expect(clippy::module_inception, reason = "a file is named for its type")]
mod record;
mod series;
mod shedding;
mod slots;
mod spend;
mod stored;
mod totals;
mod window;

pub use self::{
    archive::Archive,
    credit::NEVER,
    decide::{Records, decide},
    ledger::{Entry, Ledger},
    open::{Config, HOLD_LIFETIME, Moment, OpenRecord},
    operation::{Action, Grant, Operation, Settle, Spend, Terms},
    outcome::{FailureAction, GrantResult, Outcome, Refusal, Ticket, Verdict},
    quota::{Prior, Quota, Standing, tightest},
    record::Record,
    series::{Kind, Older, Series, Summary},
};
#[cfg(feature = "redis")]
pub use self::{outcome::Details, quota::Balance, stored::stored_quotas};
