//! The loads, and the limiters that are put under them.

pub mod load;
mod ours;
mod peers;
pub mod subject;
