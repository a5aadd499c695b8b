//! Serves busy clients from amounts that their store has already charged, so no limit is exceeded.

mod counter;
mod table;

pub(super) use self::{counter::LeasedCounter, table::Leases};
