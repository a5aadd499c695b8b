//! The one limiter behind every entry point. It knows nothing of HTTP.

mod block_lengths;
mod budget;
mod charge;
mod claim;
mod decide;
mod failure;
#[expect(clippy::module_inception, reason = "a file is named for its type")]
mod limiter;
mod line;
mod manage;
#[cfg(feature = "metrics")]
mod meter;
#[cfg(not(feature = "metrics"))]
#[path = "no_meter.rs"]
mod meter;
mod metering;
mod payments;
mod reason;
mod settle;
mod subject;
mod usage;
mod waiting;

pub use self::{
    block_lengths::BlockLengths,
    budget::Budget,
    charge::Charge,
    claim::{Claim, Finality, Manner, Patience},
    limiter::{FailurePolicy, Handle, Limiter},
    line::wake_all,
    payments::Payments,
    reason::Reason,
    settle::{Ends, Holds, Settling, settle},
    subject::{Given, Subject},
    usage::{Usage, WindowUsage},
    waiting::{Deciding, decide},
};
