//! The one limiter behind every entry point. It knows nothing of HTTP.

mod decide;
mod dispatch;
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
mod payments;
mod reason;
mod reservation;
mod waiting;

pub use self::{
    decide::{Deciding, decide},
    failure::FailurePolicy,
    limiter::{Given, Limiter},
    line::nobody_waits,
    manage::{Usage, WindowUsage},
    payments::Payments,
    reason::Reason,
    reservation::{Reservation, Settling},
    waiting::decide_in_turn,
};
