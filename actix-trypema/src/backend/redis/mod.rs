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
mod link;
mod overrides;
mod refusals;
mod remote;
mod shares;
mod sync;
mod turn;
mod window;

pub use self::{exact::Redis, hybrid::Hybrid};
