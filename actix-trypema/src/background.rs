//! The thread that talks to stores and keeps timers. Its runtime outlives actix's workers, so connections
//! and upkeep survive a worker's restart, and no call is cut short because its request was dropped.

use std::{
    io,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{
    runtime::{Builder, Handle, Runtime},
    task::JoinHandle,
};

use crate::error::ConfigError;

static OWED_TASKS: AtomicUsize = AtomicUsize::new(0);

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

/// Spawns a task that a backend waits for at shutdown. It must not panic.
pub fn spawn_owed<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    OWED_TASKS.fetch_add(1, SeqCst);
    runtime().spawn(async {
        let output = task.await;
        OWED_TASKS.fetch_sub(1, SeqCst);
        output
    })
}

pub fn has_owed_tasks() -> bool {
    OWED_TASKS.load(SeqCst) > 0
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
