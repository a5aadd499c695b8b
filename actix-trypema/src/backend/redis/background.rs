//! The one thread that talks to Redis. Its runtime outlives actix's workers, so connections and
//! upkeep survive a worker's restart, and no call is cut short because its request was dropped.

use std::{
    io,
    pin::pin,
    sync::{Arc, LazyLock},
    time::Duration,
};

use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::oneshot,
    time::{Instant, sleep, timeout_at},
};
use trypema::TrypemaError;

use crate::{BackendFailure, ConfigError, backend::Reply};

#[derive(Clone)]
pub(super) struct Background(pub Handle);

impl Background {
    pub fn get() -> Result<Self, ConfigError> {
        static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(1).thread_name("actix-trypema").enable_all().build()
        });
        match &*RUNTIME {
            Ok(runtime) => Ok(Self(runtime.handle().clone())),
            Err(error) => Err(ConfigError::Background(error.to_string())),
        }
    }

    /// Runs `job` now, and `pause` after each time it ends, for as long as `owner` lives.
    pub fn repeat<T, F>(&self, owner: &Arc<T>, pause: Duration, job: fn(Arc<T>) -> F)
    where
        T: Send + Sync + 'static,
        F: Future<Output: Send> + Send + 'static,
    {
        let owner = Arc::downgrade(owner);
        self.0.spawn(async move {
            while let Some(owner) = owner.upgrade() {
                job(owner).await;
                sleep(pause).await;
            }
        });
    }

    /// Runs `work` to its end, but replies within `timeout`.
    pub fn call<T: Send + 'static>(
        &self,
        timeout: Duration,
        work: impl Future<Output = Result<T, TrypemaError>> + Send + 'static,
    ) -> Reply<T> {
        let (call, reply) = Call::new(timeout);
        self.0.spawn(call.run(work, |_| {}));
        reply
    }
}

/// The answering end of a [`Reply`].
pub(super) struct Call<T> {
    sender: oneshot::Sender<Result<T, BackendFailure>>,
    timeout: Duration,
    pub deadline: Instant,
}

impl<T: Send + 'static> Call<T> {
    pub fn new(timeout: Duration) -> (Self, Reply<T>) {
        let (sender, receiver) = oneshot::channel();
        let reply = async {
            let lost = |_| Err(TrypemaError::CustomError("the call was lost".into()).into());
            receiver.await.unwrap_or_else(lost)
        };
        (Self { sender, timeout, deadline: Instant::now() + timeout }, Box::pin(reply))
    }

    /// Shows `observe` the reply and sends it. Returns the result of work that succeeded too late.
    pub async fn run(
        self,
        work: impl Future<Output = Result<T, impl Into<BackendFailure>>>,
        observe: impl FnOnce(Option<&BackendFailure>),
    ) -> Option<T> {
        let mut work = pin!(work);
        let (reply, late) = match timeout_at(self.deadline, &mut work).await {
            Ok(result) => (result.map_err(Into::into), false),
            Err(_) => (Err(BackendFailure::Timeout(self.timeout)), true),
        };
        observe(reply.as_ref().err());
        let _ = self.sender.send(reply);
        if late { work.await.ok() } else { None }
    }
}
