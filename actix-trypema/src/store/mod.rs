//! Where counts live.

mod builder;
mod ceiling;
mod clock;
mod counter;
mod lease_cells;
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
    counter::{Answer, Charge, Command, Counter, Limits, Opened, Pending, Plan, Store},
    lease_cells::LeaseReader,
    local::Local,
    stripes::lock,
};
