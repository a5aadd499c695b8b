//! Carries jobs to the script and back: batches, connections and routing.

mod batch;
mod driver;
mod endpoint;
mod link;
mod recent;
mod router;
mod workers;

pub use self::{batch::Prelude, router::Router};
