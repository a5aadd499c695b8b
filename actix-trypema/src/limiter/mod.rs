//! The one limiter behind every entry point. It knows nothing of HTTP.

mod decide;
mod dispatch;
mod failure;
mod limits;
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
    limits::{Given, Limiter},
    line::nobody_waits,
    manage::{Usage, WindowUsage},
    payments::Payments,
    reason::Reason,
    reservation::{Reservation, Settling},
    waiting::decide_in_turn,
};
