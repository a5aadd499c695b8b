//! From an attribute and a registry's defaults to a limiter.

use std::sync::{Arc, LazyLock};

use super::{Config, DEFAULT_BACKEND};
use crate::{
    BackendErrorPolicy, ConfigError, KeyExtractor, Local,
    attribute::site::{KeySpec, OnError, Spec},
    backend::Store,
    extract::PeerIp,
    pipeline::{Limiter, Policy},
};

impl Config {
    pub(super) fn backend(&self, name: &str) -> Result<&dyn Store, ConfigError> {
        // One for the process, so that workers never multiply a limit.
        static IMPLICIT: LazyLock<Local> = LazyLock::new(Local::default);
        match self.backends.get(name) {
            Some(backend) => Ok(&**backend),
            None if name == DEFAULT_BACKEND => Ok(&*IMPLICIT),
            None => Err(ConfigError::UnknownBackend(name.to_owned())),
        }
    }

    pub(super) fn extractor(
        &self,
        key: &KeySpec,
    ) -> Result<Option<Arc<dyn KeyExtractor>>, ConfigError> {
        Ok(match key {
            KeySpec::Ip => self.client_ip.clone().or_else(|| Some(Arc::new(PeerIp::default()))),
            KeySpec::Extractor(build) => Some(build()?),
            KeySpec::Arg => None,
        })
    }

    pub(super) fn resolve(&self, spec: &Spec) -> Result<Limiter, ConfigError> {
        let backend = self.backend(spec.backend)?;
        let on_error = match spec.on_error {
            None => self.on_error.clone(),
            Some(OnError::FailOpen) => BackendErrorPolicy::FailOpen,
            Some(OnError::FailClosed) => BackendErrorPolicy::FailClosed,
            Some(OnError::Fallback) => BackendErrorPolicy::Fallback(backend.fallback()?),
            Some(OnError::Custom(decide)) => BackendErrorPolicy::Custom(Arc::new(decide)),
        };
        let responder = spec.responder.map(|build| build()).or_else(|| self.responder.clone());
        let defaults = Policy::default();
        let policy = Policy {
            namespace: spec.namespace.into(),
            rates: spec.rates.to_vec(),
            extractor: self.extractor(&spec.key)?,
            cost: spec.cost,
            excludes: spec.exclude.map(|excludes| Arc::new(excludes) as _).into_iter().collect(),
            strategy: spec.strategy,
            headers: spec.headers.unwrap_or(self.headers),
            remaining_header: spec.remaining_header,
            responder: responder.unwrap_or(defaults.responder),
            on_key_error: spec.on_key_error,
            on_error,
            timeout: spec.backend_timeout.unwrap_or(defaults.timeout),
            permissive: spec.permissive,
            record_outcome: spec.record_outcome,
            count: spec.count,
            block_for: spec.block_for,
            ..defaults
        };
        Limiter::new(policy, backend)
    }
}
