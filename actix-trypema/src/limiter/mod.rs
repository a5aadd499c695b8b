//! The one limiter behind every entry point. It knows nothing of HTTP.

mod counters;
mod manage;
#[cfg(feature = "metrics")]
mod meter;
#[cfg(not(feature = "metrics"))]
#[path = "no_meter.rs"]
mod meter;
mod spend;

pub use self::{
    counters::Counters,
    manage::{Usage, WindowUsage},
    spend::{FailurePolicy, Limiter},
};
