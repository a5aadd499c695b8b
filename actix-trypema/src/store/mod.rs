//! Where counts live.

mod builder;
mod controls;
mod decision;
#[cfg(feature = "redis")]
mod leases;
mod local;
mod operation;
#[cfg(feature = "redis")]
mod redis;
mod settings;

#[cfg(feature = "redis")]
pub use self::redis::{Hybrid, Redis};
pub use self::{
    builder::{AnyBackend, Backend, BackendBuilder},
    controls::{Change, Controls, RefusedClient, Watcher},
    decision::{Decision, FailureAction, Paid, Quota, Refusal, Standing, Verdict, tightest},
    local::Local,
    operation::{
        Action, Charge, Operation, Patience, Pending, RulesId, Settle, Spend, Store, Terms, Ticket,
    },
};
