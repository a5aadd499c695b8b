//! What any store across a wire needs: queues and breakers, cached refusals, slots, leases, and the
//! charges that are still open. A [`Transport`] carries its jobs.

// Only Redis has shards, and several batches on their way.
#![cfg_attr(not(feature = "redis"), expect(dead_code))]

mod activity;
mod breaker;
mod call;
mod dispatcher;
mod followed;
mod handle;
mod job;
mod lease;
mod leases;
pub mod loss;
mod order;
mod queue;
mod recent;
mod refusals;
mod slots;
mod store;
mod transport;

#[cfg(feature = "redis")]
pub use self::{
    activity::AWAKE_FOR,
    order::Lease,
    queue::{Pause, Queue},
};
pub use self::{
    activity::Activity,
    breaker::Counted,
    dispatcher::{Dispatcher, State},
    handle::RemoteHandle,
    job::{COMMAND_TIMEOUT, Class, Delivery, Job},
    order::{ClientId, Order, Reply},
    transport::{Route, Transport},
};
