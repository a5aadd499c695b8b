//! A connection on each actix worker, for a request that has Redis to itself. Passing it to the
//! background thread and back would double its time.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use redis::RedisResult;
use tokio::{
    runtime::{Handle, Id},
    sync::watch,
};

use super::{
    connection::{Connection, Connector},
    dispatcher::Dispatcher,
    driver::{Context, Driver},
};
use crate::sync::lock;

#[derive(Default)]
pub(super) struct Workers(Mutex<HashMap<Id, Worker>>);

struct Worker {
    dispatcher: Arc<Dispatcher>,
    /// What made the background thread dial again, such as a failover, outdates this connection too.
    background: watch::Receiver<Option<RedisResult<Connection>>>,
}

impl Workers {
    /// This worker's dispatcher, if both it and `background` are idle and healthy. Whatever was
    /// queued before has then been answered, so no order is lost.
    pub fn idle(
        &self,
        background: &Dispatcher,
        connector: &Connector,
        context: &Arc<Context>,
    ) -> Option<Arc<Dispatcher>> {
        let breakers = Some(background.state()).filter(|it| it.is_idle())?.breakers.clone();
        let runtime = actix_rt::Arbiter::try_current().and(Handle::try_current().ok())?;
        let (mut workers, is_healthy) = (lock(&self.0), !breakers.has_failures());
        if let Some(worker) = workers.get(&runtime.id())
            && is_healthy
            && worker.is_running()
            && worker.background.has_changed().is_ok_and(|has_changed| !has_changed)
        {
            return worker.dispatcher.state().is_idle().then(|| Arc::clone(&worker.dispatcher));
        }
        workers.retain(|id, it| *id != runtime.id() && it.is_running());
        if is_healthy {
            let dispatcher = Arc::<Dispatcher>::default();
            dispatcher.state().breakers = breakers;
            let driver =
                Driver::new(Arc::clone(&dispatcher), connector.clone(), Arc::clone(context));
            runtime.spawn(driver.run());
            workers.insert(
                runtime.id(),
                Worker { dispatcher, background: background.dialled.subscribe() },
            );
        }
        None
    }
}

impl Worker {
    /// Its driver holds the dispatcher too, and ends with the worker's runtime.
    fn is_running(&self) -> bool {
        Arc::strong_count(&self.dispatcher) > 1
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.dispatcher.close();
    }
}
