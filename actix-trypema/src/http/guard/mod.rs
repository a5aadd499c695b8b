//! The entry point for handlers: what `#[rate_limit]` expands to calls.

pub mod args;
pub mod handler;
pub mod values;
