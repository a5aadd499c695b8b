//! Serves busy clients from amounts that their store has already charged, so no limit is exceeded.

mod lease;
mod wrapper;

pub(super) use self::wrapper::Leases;
