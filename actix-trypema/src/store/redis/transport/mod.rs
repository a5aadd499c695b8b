//! Carries jobs to a Lua script and back: queues, batches, connections and routing. It knows nothing
//! of limits. To it, a job is some keys and some bytes.

pub mod background;
mod batch;
mod breaker;
mod connection;
mod dispatcher;
mod driver;
mod job;
mod queue;
mod router;
mod sentinel;
pub mod url;
mod workers;

pub use self::{
    batch::{LuaScript, Protocol},
    connection::{Connection, Connector},
    dispatcher::Dispatcher,
    job::{Class, Delivery, Job, Part, Receipt, Reply},
    router::Router,
};
