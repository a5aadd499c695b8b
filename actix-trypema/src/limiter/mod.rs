//! The one limiter behind every entry point. It knows nothing of HTTP.

mod decide;
mod dispatch;
mod failure;
mod limits;
mod manage;
#[cfg(feature = "metrics")]
mod meter;
#[cfg(not(feature = "metrics"))]
#[path = "no_meter.rs"]
mod meter;
mod payments;
mod reservation;

pub use self::{
    decide::{Deciding, decide},
    failure::FailurePolicy,
    limits::Limiter,
    manage::{Usage, WindowUsage},
    payments::Payments,
    reservation::Reservation,
};
