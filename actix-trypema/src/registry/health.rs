//! Whether the registry's backends can decide.

use std::time::Duration;

use actix_web::{ResponseError, http::StatusCode};

use super::{config::DEFAULT_BACKEND, registry::Registry};
use crate::{error::HealthError, policy::site::Site, sync::lock};

impl Registry {
    /// Whether every backend can decide now, for a readiness probe. On Redis it runs the limiter's script
    /// on each shard. It answers within the shortest `backend_timeout` of a backend's limiters, or
    /// 200 ms if that is shorter.
    ///
    /// # Errors
    ///
    /// With the name and the cause of each backend that cannot.
    pub async fn health(&self) -> Result<(), HealthError> {
        let backends = self.0.config.backends.iter();
        let checks: Vec<_> =
            backends.map(|(name, it)| (name, it.check(self.timeout_of(name)))).collect();
        let mut failures = Vec::new();
        for (name, check) in checks {
            failures.extend(check.await.err().map(|failure| (name.clone(), failure)));
        }
        if failures.is_empty() { Ok(()) } else { Err(HealthError { failures }) }
    }

    /// The names of its backends. `"default"` is always the first.
    #[must_use]
    pub fn backend_names(&self) -> Vec<&str> {
        let others =
            self.0.config.backends.keys().map(String::as_str).filter(|it| *it != DEFAULT_BACKEND);
        std::iter::once(DEFAULT_BACKEND).chain(others).collect()
    }

    fn timeout_of(&self, backend: &str) -> Duration {
        let config = &self.0.config;
        let sites =
            Site::all().iter().filter(|it| config.backend_name(it.namespace, Some(it)) == backend);
        let mut timeouts: Vec<_> = sites.map(|site| config.written(site).backend_timeout).collect();
        let middlewares = lock(&self.0.middlewares).0.clone();
        for http in middlewares.iter().filter_map(|(limiter, _)| limiter.upgrade()) {
            let is_on_it = config.backend_name(&http.policy.namespace, None) == backend;
            timeouts.extend(is_on_it.then_some(http.policy.backend_timeout));
        }
        timeouts.into_iter().min().unwrap_or_default().max(config.defaults.backend_timeout)
    }
}

impl ResponseError for HealthError {
    fn status_code(&self) -> StatusCode {
        StatusCode::SERVICE_UNAVAILABLE
    }
}
