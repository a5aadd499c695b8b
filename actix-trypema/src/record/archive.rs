use super::series::Series;
use crate::clock::Nanos;

/// A place outside the record for one client's closed time buckets, which can also shed its load. In
/// process that is Trypema. Without one, a record keeps the buckets in its ledgers.
pub trait Archive {
    /// Takes the window's open bucket, if it has one, and starts an empty one that expires then. A
    /// window that has no buckets may be left to its ledger, and then this returns `false`.
    fn start_bucket(&self, window: &mut Series, expires: Nanos, limit: u64) -> bool;

    /// Brings an archived window's summary up to date, once its oldest bucket has expired.
    fn drop_expired(&self, window: &mut Series, now: Nanos);

    /// Moves an archived window's buckets to its ledger, where each can be seen and amended.
    fn recall(&self, window: &mut Series, now: Nanos);

    /// Deletes what it has of a series that is gone from the record.
    fn forget(&self, series: &Series);

    /// Counts a cost in the load that a window is shed by.
    fn add_load(&self, window: u32, cost: u64);

    /// As [`add_load`](Self::add_load), for a cost that is past the limit. Returns whether it is
    /// admitted, and the share being shed.
    fn offer(&self, window: u32, limit: u64, used: u64, cost: u64) -> (bool, Option<f64>);
}
