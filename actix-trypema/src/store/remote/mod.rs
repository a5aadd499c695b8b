//! What any store across a wire needs: queues and breakers, cached refusals, slots, leases, and the
//! charges that are still open. A [`Transport`] carries its jobs.

pub mod background;
mod breaker;
mod call;
mod dispatcher;
mod followed;
mod handle;
mod job;
mod lease;
mod leases;
mod order;
mod queue;
mod refusals;
mod slots;
mod store;
mod transport;

pub use self::{
    breaker::Counted,
    dispatcher::Dispatcher,
    handle::RemoteHandle,
    job::{COMMAND_TIMEOUT, Class, Delivery, Job},
    order::{Lease, Order, Reply},
    queue::Queue,
    transport::{Route, Transport},
};
