//! What any store across a wire needs: queues and breakers, cached refusals, slots, leases, and the
//! charges that are still open. A [`Transport`] carries its jobs.

mod activity;
pub mod background;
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
mod refusals;
mod slots;
mod store;
mod transport;

pub use self::{
    activity::{AWAKE_FOR, Activity},
    breaker::Counted,
    dispatcher::Dispatcher,
    handle::RemoteHandle,
    job::{COMMAND_TIMEOUT, Class, Delivery, Job},
    order::{Lease, Order, Reply},
    queue::{Pause, Queue},
    transport::{Route, Transport},
};
