//! The backend on a storage of the app's own, and what it shares with those that are built in.

use std::sync::Arc;

use trypema::WindowSize;

use super::{transport::StorageTransport, update::Storage};
use crate::{
    background,
    error::ConfigError,
    store::{builder::BackendBuilder, remote::RemoteHandle, settings::Settings},
};

/// Counts in a [`Storage`] of your own. It has all that `Redis` has: every rule, failure policies, bans and
/// published limits. [The manual](crate::guide::storage) has an example.
#[derive(Clone, Debug)]
pub struct Custom(Arc<RemoteHandle>);

impl Custom {
    /// A backend whose own window is one minute.
    ///
    /// # Panics
    ///
    /// If the system cannot start a thread.
    pub fn new(storage: impl Storage) -> Self {
        Self(start(storage, Settings::new(Settings::default_window()), 1))
    }

    /// As [`new`](Self::new), with a window and settings such as a prefix.
    ///
    /// # Errors
    ///
    /// If the window or the prefix is too long, or a bucket is longer than the window.
    pub fn configured(
        storage: impl Storage,
        window: WindowSize,
        configure: impl FnOnce(BackendBuilder<Self>) -> BackendBuilder<Self>,
    ) -> Result<Self, ConfigError> {
        Ok(Self(start(storage, checked(BackendBuilder::configure(window, configure).settings)?, 1)))
    }
}

pub(super) fn checked(settings: Settings) -> Result<Settings, ConfigError> {
    background::start()?;
    settings.check().map(|()| settings)
}

pub(super) fn start(
    storage: impl Storage,
    settings: Settings,
    updates_at_once: usize,
) -> Arc<RemoteHandle> {
    RemoteHandle::start(
        StorageTransport::start(storage, &settings, updates_at_once),
        settings,
        false,
    )
}

/// Makes a backend of a type that wraps what [`start`] returns.
macro_rules! backend {
    ($backend:ident) => {
        impl $crate::store::builder::BackendBuilder<$backend> {
            /// Keeps this service's keys apart from others' in the same storage. The default is
            /// `actix-trypema`.
            #[must_use]
            pub fn prefix(mut self, value: impl Into<String>) -> Self {
                self.settings.prefix = value.into();
                self
            }
        }

        impl $crate::store::builder::Backend for $backend {}

        impl From<$backend> for $crate::store::builder::AnyBackend {
            fn from(backend: $backend) -> Self {
                Self(backend.0)
            }
        }
    };
}

backend!(Custom);
#[cfg(any(feature = "__postgres", feature = "sqlite"))]
pub(super) use backend;
