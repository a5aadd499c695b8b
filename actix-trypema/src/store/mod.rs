//! Where counts live.

mod builder;
mod ceiling;
mod counter;
#[cfg(feature = "redis")]
mod leases;
mod local;
mod once_map;
#[cfg(feature = "redis")]
mod redis;
mod settings;
mod stripes;

#[cfg(feature = "redis")]
pub use self::redis::{Hybrid, Redis};
pub use self::{
    builder::{Backend, BackendBuilder},
    counter::{Answer, Charge, Command, Counter, Limits, Pending, Plan, Store},
    local::Local,
    stripes::lock,
};
