use std::sync::Arc;

use trypema::{hybrid::SyncInterval, redis::RedisKey};

use super::connection::Connection;
use crate::{Backend, BackendBuilder};

/// Where a backend's keys are.
#[derive(Clone)]
pub struct Link {
    pub(super) connection: Arc<Connection>,
    pub(super) prefix: String,
    pub(super) sync_interval: SyncInterval,
}

impl Link {
    pub(super) fn new(connection: Connection) -> Self {
        Self {
            connection: Arc::new(connection),
            prefix: "actix-trypema".into(),
            sync_interval: SyncInterval::default(),
        }
    }

    /// What every key starts with: the prefix, and the version of the stored format.
    pub(super) fn root(&self) -> String {
        format!("{}.v1", self.prefix)
    }
}

impl<B: Backend<Extra = Link>> BackendBuilder<B> {
    /// Keeps this service's keys apart from others' in the same Redis. The default is
    /// `actix-trypema`.
    #[must_use]
    #[expect(clippy::needless_pass_by_value, reason = "as on Trypema's builders")]
    pub fn prefix(mut self, value: RedisKey) -> Self {
        self.extra.prefix = value.to_string();
        self
    }
}
