//! Counting in Redis, through one script of our own.

mod backend;
mod background;
mod batch;
mod breaker;
mod connection;
mod counter;
mod dispatcher;
mod driver;
mod handle;
mod import;
mod job;
mod queue;
mod refusals;
mod script;
mod store;

pub use self::backend::{Hybrid, Redis};
