//! Counting in Redis, through one script of our own.

mod answers;
mod backend;
mod check;
mod connect;
mod controls;
mod evictions;
mod import;
mod lua;
mod refused;
mod remote;
mod script;
mod transport;

pub use self::backend::{Hybrid, Redis};
pub(super) use self::connect::Access;
