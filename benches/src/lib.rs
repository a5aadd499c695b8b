//! The loads, and the limiters that are put under them.

pub mod load;
pub mod ours;
mod peers;
pub mod subject;
mod upsert;
