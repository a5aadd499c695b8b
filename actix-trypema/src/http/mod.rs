//! A request's way through its limiters: the attribute's guard, and the middleware.

pub mod actual_cost;
mod demand;
pub mod guard;
pub mod middleware;
#[cfg(feature = "utoipa")]
pub mod openapi;
pub mod outcome;
mod parameters;
mod passage;
mod refusal;
mod reserve;
mod slot_body;
