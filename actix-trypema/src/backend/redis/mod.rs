//! Counting in Redis: the `Redis` and `Hybrid` backends, which differ only in [`shares`].

mod background;
mod blocks;
mod breaker;
mod connection;
mod counter;
mod decision;
mod exact;
mod hybrid;
mod ledger;
mod overrides;
mod refusals;
mod remote;
mod shares;
mod sync;

pub use self::{exact::Redis, hybrid::Hybrid};
