//! Counting in Redis, through one script of our own.

mod backend;
mod call;
mod check;
mod connect;
mod controls;
mod handle;
mod import;
mod refusals;
mod refused;
mod script;
mod slots;
mod store;
mod transport;

pub use self::backend::{Hybrid, Redis};
pub(super) use self::connect::Access;
