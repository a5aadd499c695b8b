//! Counting in Redis, through one script of our own.

mod backend;
mod background;
mod batch;
mod breaker;
mod check;
mod connection;
mod counter;
mod dispatcher;
mod driver;
mod handle;
mod import;
mod job;
mod queue;
mod refusals;
mod router;
mod script;
mod sentinel;
mod slots;
mod store;
mod url;
mod workers;

pub use self::backend::{Hybrid, Redis};
