//! The entry point for apps, scopes and resources.

mod builder;
mod of_registry;
mod service;
mod transform;

pub use self::{builder::TrypemaLimiterBuilder, transform::TrypemaLimiter};
