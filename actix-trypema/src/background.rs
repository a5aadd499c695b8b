//! The thread that talks to stores and keeps timers. Its runtime outlives actix's workers, so connections
//! and upkeep survive a worker's restart, and no call is cut short because its request was dropped.

use std::{
    io,
    sync::{Arc, LazyLock},
    time::Duration,
};

use tokio::runtime::{Builder, Handle, Runtime};

use crate::error::ConfigError;

pub fn start() -> Result<&'static Handle, ConfigError> {
    static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(1).thread_name("actix-trypema").enable_all().build()
    });
    RUNTIME
        .as_ref()
        .map(Runtime::handle)
        .map_err(|error| ConfigError::Background(error.to_string()))
}

/// Like `std::thread::spawn`, it panics if the system has no thread to give.
pub fn runtime() -> &'static Handle {
    start().expect("the system has a thread to give")
}

/// It can be awaited under any runtime, or none.
pub fn sleep(length: Duration) -> impl Future<Output = ()> {
    let _context = runtime().enter();
    tokio::time::sleep(length)
}

/// Runs `job` after each `pause`, for as long as `owner` lives.
pub fn repeat<T: Send + Sync + 'static>(owner: &Arc<T>, pause: Duration, job: fn(&T)) {
    let owner = Arc::downgrade(owner);
    runtime().spawn(async move {
        loop {
            tokio::time::sleep(pause).await;
            let Some(owner) = owner.upgrade() else { break };
            job(&owner);
        }
    });
}
