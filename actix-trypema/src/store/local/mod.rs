//! Counting in this process: one table for each namespace, and one record for each client.

mod backend;
mod memory;
mod store;
mod stripe;
mod sweeper;
mod table;
mod trypema;
mod workers;

pub use self::backend::Local;
pub(super) use self::store::LocalStore;
