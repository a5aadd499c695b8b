//! Limits, and the decisions made under them.

mod decision;
mod rates;
mod reservation;
mod strategy;
mod text;
mod window;

pub use self::{
    decision::{Decision, FailureAction, Quota, Quotas, Refusal, Standing, Verdict, tightest},
    rates::Limit,
    reservation::{Lease, Reply, Reservation},
    strategy::Strategy,
    window::{MAX_CONCURRENT, MAX_COUNT, Rate, Window, limit_of, unix_time, whole_seconds},
};
