//! The public trait, and what it is handed.

use std::{
    error::Error,
    fmt,
    time::{Duration, SystemTime},
};

/// A place to keep values by key. [`Custom::new`](crate::Custom::new) makes a whole backend of one, and
/// [`check`](super::check) tests one. [The manual](crate::guide::storage) has an implementation.
pub trait Storage: Send + Sync + 'static {
    /// Reads the keys, calls [`Update::apply`], and stores what that returns, as one atomic step. That must
    /// hold for keys that do not exist yet, too.
    ///
    /// It runs on the library's own Tokio runtime, and must not block that. A call that takes more than a
    /// few seconds is dropped.
    fn update(&self, update: &mut Update) -> impl Future<Output = Result<(), StorageError>> + Send;
}

type Apply = Box<dyn FnMut(SystemTime, &[Option<Vec<u8>>]) -> Vec<Write> + Send + Sync>;

/// One step on a few keys: all the requests that were waiting, with one write for each client.
pub struct Update {
    keys: Vec<String>,
    /// How long its requests wait for it.
    #[cfg_attr(not(feature = "__postgres"), expect(dead_code))]
    pub(super) timeout: Duration,
    apply: Apply,
}

/// A value to store in place of the key's present one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    /// One of the update's keys.
    pub key: String,
    /// Any bytes.
    pub value: Vec<u8>,
    /// When it can be deleted, if ever. It does no harm if it stays longer.
    pub expires: Option<SystemTime>,
}

/// Why an update failed, and whether it may have been stored all the same. Its message is logged.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct StorageError {
    #[source]
    cause: Box<dyn Error + Send + Sync>,
    is_not_stored: bool,
}

impl Update {
    pub(super) fn new(
        keys: Vec<String>,
        timeout: Duration,
        apply: impl FnMut(SystemTime, &[Option<Vec<u8>>]) -> Vec<Write> + Send + Sync + 'static,
    ) -> Self {
        Self { keys, timeout, apply: Box::new(apply) }
    }

    /// They are sorted, so that locks taken in this order cannot deadlock. Each is short text, and none is
    /// listed twice.
    #[must_use]
    pub fn keys(&self) -> &[String] {
        &self.keys
    }

    /// Decides on `values`, which has one for each key in their order, and returns what must be stored.
    /// `now` is the storage's time. After a conflict, call it again; only the last call counts.
    pub fn apply(&mut self, now: SystemTime, values: &[Option<Vec<u8>>]) -> Vec<Write> {
        (self.apply)(now, values)
    }
}

impl fmt::Debug for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Update").field("keys", &self.keys).finish_non_exhaustive()
    }
}

impl StorageError {
    /// For an update that is known not to have been stored. Only such an update is tried again.
    pub fn not_stored(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self { cause: cause.into(), is_not_stored: true }
    }

    /// For an update that may have been stored, as when a commit gets no answer.
    pub fn unknown(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self { cause: cause.into(), is_not_stored: false }
    }

    /// Whether the update is known not to have been stored.
    #[must_use]
    pub fn is_not_stored(&self) -> bool {
        self.is_not_stored
    }
}
