use std::{fmt, sync::Arc};

use super::{config::Config, namespaces::Registry};
use crate::{
    error::ConfigError,
    http::{
        extract::KeyExtractor, failure::BackendErrorPolicy, options::HeaderMode, policy::OnError,
        responder::RejectionResponder,
    },
    store::Backend,
};

/// Builds a [`Registry`].
#[derive(Default)]
#[must_use]
pub struct RegistryBuilder {
    config: Config,
    duplicate: Option<String>,
}

impl Registry {
    /// Starts a registry.
    pub fn builder() -> RegistryBuilder {
        RegistryBuilder::default()
    }
}

impl RegistryBuilder {
    /// Registers a backend for attributes with `backend = "name"`. The name `"default"` serves
    /// those that name none. It serves every window they ask of it, with its settings.
    pub fn backend(mut self, name: impl Into<String>, backend: impl Backend) -> Self {
        let name = name.into();
        if self.config.backends.insert(name.clone(), Box::new(backend)).is_some() {
            self.duplicate = Some(name);
        }
        self
    }

    /// What `key = ip` means. The default is [`PeerIp`](crate::extract::PeerIp).
    pub fn client_ip(mut self, extractor: impl KeyExtractor) -> Self {
        self.config.client_ip = Some(Arc::new(extractor));
        self
    }

    /// The default for attributes without `headers`.
    pub fn headers(mut self, mode: HeaderMode) -> Self {
        self.config.defaults.headers = mode;
        self
    }

    /// The default for attributes without `responder`.
    pub fn responder(mut self, responder: impl RejectionResponder) -> Self {
        self.config.defaults.responder = Arc::new(responder);
        self
    }

    /// The default for attributes without `on_error`. A fallback serves all of their windows.
    pub fn on_backend_error(mut self, policy: BackendErrorPolicy) -> Self {
        self.config.defaults.on_error = OnError::Policy(policy);
        self
    }

    /// With `false`, every attribute under this registry admits without counting.
    pub fn enabled(mut self, enabled: bool) -> Self {
        self.config.disabled = !enabled;
        self
    }

    /// Finishes the registry. [`Registry::verify`] then checks the attributes against it.
    ///
    /// # Errors
    ///
    /// If two backends have one name.
    pub fn build(self) -> Result<Registry, ConfigError> {
        match self.duplicate {
            Some(name) => Err(ConfigError::DuplicateBackend(name)),
            None => Ok(Registry::new(self.config)),
        }
    }
}

impl fmt::Debug for RegistryBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegistryBuilder").finish_non_exhaustive()
    }
}
