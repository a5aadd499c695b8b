//! Counting in this process: one table for each namespace, and one record for each client.

mod backend;
mod bucket;
mod client;
mod counter;
mod ledger;
mod record;
mod series;
mod store;
mod sweeper;
mod table;
mod workers;

pub use self::backend::Local;
#[cfg(feature = "redis")]
pub(super) use self::store::LocalStore;
