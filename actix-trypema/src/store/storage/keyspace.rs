//! Runs one step on a storage, whatever that does: fail, hang, panic or break its contract.

use std::{
    panic::AssertUnwindSafe,
    pin::pin,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::timeout;

use super::update::{Storage, StorageError, Update, Write};
use crate::{
    clock::{Nanos, nanos},
    error::BackendFailure,
    store::remote::COMMAND_TIMEOUT,
    sync::lock,
};

/// An update that has been decided gets this much longer, as dropping it leaves its fate unknown.
const TIME_TO_COMMIT: Duration = Duration::from_secs(3);

pub(super) type Values<'a> = &'a [Option<Vec<u8>>];

/// One backend's keys in a storage.
pub(super) struct Keyspace {
    storage: Box<dyn AnyStorage>,
    /// What every key starts with.
    pub root: String,
}

trait AnyStorage: Send + Sync {
    fn update<'a>(&'a self, update: &'a mut Update) -> BoxFuture<'a, Result<(), StorageError>>;
}

impl<S: Storage> AnyStorage for S {
    fn update<'a>(&'a self, update: &'a mut Update) -> BoxFuture<'a, Result<(), StorageError>> {
        Box::pin(async { Storage::update(self, update).await })
    }
}

enum Progress<T> {
    Undecided,
    Decided(T),
    /// Nobody waits for it any more, so it must write nothing.
    Over,
}

impl Keyspace {
    pub fn new(storage: impl Storage, root: String) -> Self {
        Self { storage: Box::new(storage), root }
    }

    /// `keys` are sorted. `step` gets the storage's time and a value for each key. If it is known not to
    /// have been stored, it is tried once more, as after a connection that turns out to be closed.
    pub async fn run<T: Send + 'static>(
        &self,
        keys: Vec<String>,
        patience: Duration,
        step: impl Fn(&[String], Nanos, Values<'_>) -> (Vec<Write>, T) + Send + Sync + 'static,
    ) -> Result<T, StorageError> {
        let progress = Arc::new(Mutex::new(Progress::Undecided));
        let (own_keys, shared) = (keys.clone(), Arc::clone(&progress));
        let mut update = Update::new(keys, patience, move |now, values| {
            let mut progress = lock(&shared);
            if matches!(*progress, Progress::Over) || values.len() != own_keys.len() {
                return Vec::new();
            }
            // The stored format has microseconds.
            let now = nanos(now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
            let (writes, answer) = step(&own_keys, now / 1000 * 1000, values);
            *progress = Progress::Decided(answer);
            writes
        });
        let is_decided = || matches!(*lock(&progress), Progress::Decided(_));
        let call = async {
            match self.storage.update(&mut update).await {
                Err(error) if error.is_not_stored() => {
                    *lock(&progress) = Progress::Undecided;
                    self.storage.update(&mut update).await
                }
                result => result,
            }
        };
        let mut call = pin!(AssertUnwindSafe(call).catch_unwind());
        let mut result = timeout(patience.max(COMMAND_TIMEOUT), &mut call).await;
        if result.is_err() && is_decided() {
            result = timeout(TIME_TO_COMMIT, call).await;
        }
        let result = match result {
            Ok(Ok(result)) => result,
            Ok(Err(_)) => Err(StorageError::unknown("the storage panicked")),
            Err(_) => Err(StorageError::unknown("the storage did not answer")),
        };
        let progress = std::mem::replace(&mut *lock(&progress), Progress::Over);
        match (progress, result) {
            (Progress::Decided(answer), result) => result.map(|()| answer),
            (_, Ok(())) => Err(StorageError::not_stored(
                "the storage did not call `apply` with a value for each key",
            )),
            (_, Err(error)) if error.is_not_stored() => Err(error),
            (_, Err(error)) => Err(StorageError::not_stored(error)),
        }
    }
}

/// For a value that can be deleted at that Unix time.
pub(super) fn expiry(time: Nanos) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(time)
}

/// A missing or damaged one is empty.
pub(super) fn text(value: Option<&Vec<u8>>) -> &str {
    value.and_then(|bytes| str::from_utf8(bytes).ok()).unwrap_or_default()
}

impl From<StorageError> for BackendFailure {
    fn from(error: StorageError) -> Self {
        Self::Error(Arc::new(error))
    }
}
