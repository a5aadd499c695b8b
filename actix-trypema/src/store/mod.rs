//! Where records live.

mod builder;
mod controls;
mod local;
#[cfg(feature = "redis")]
mod redis;
mod remote;
mod settings;
pub mod storage;
#[expect(clippy::module_inception, reason = "a file is named for its type")]
mod store;
#[cfg(feature = "__tls")]
mod tls;

#[cfg(feature = "redis")]
pub use self::redis::{Hybrid, Redis};
pub use self::{
    builder::{AnyBackend, Backend, BackendBuilder},
    controls::{Change, Controls, RefusedClient, Watcher},
    local::Local,
    store::{CatchingUp, Pending, SharedStores, Store},
};
