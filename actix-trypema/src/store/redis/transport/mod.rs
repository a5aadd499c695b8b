//! Carries jobs to a Lua script and back: queues, batches and routing. It knows nothing
//! of limits. To it, a job is some keys and some bytes.

pub mod background;
mod batch;
mod breaker;
mod dispatcher;
mod driver;
mod job;
mod link;
mod queue;
mod router;
mod workers;

pub use self::{
    batch::{LuaScript, Protocol},
    dispatcher::Dispatcher,
    job::{Class, Delivery, Job, Part, Receipt, Reply},
    router::{COMMAND_TIMEOUT, Router},
};
