//! The entry points, and everything that reads a request or writes a response.

pub mod actual_cost;
mod admission;
mod allow;
mod ban;
mod charge;
pub mod client;
pub mod extract;
pub mod failure;
pub mod guard;
mod headers;
mod intern;
mod limiter;
pub mod middleware;
#[cfg(feature = "utoipa")]
pub mod openapi;
#[cfg(feature = "utoipa")]
pub mod operation;
pub mod options;
pub mod outcome;
mod passage;
pub mod policy;
pub mod registry;
pub mod responder;
pub mod site;
mod slot_body;
pub mod spending;
