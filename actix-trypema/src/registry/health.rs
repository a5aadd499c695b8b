//! Whether the registry's backends can decide.

use std::time::Duration;

use actix_web::{ResponseError, http::StatusCode};

use super::{
    config::{DEFAULT_BACKEND, backend_name},
    namespace::NamespaceState,
    registry::Registry,
};
use crate::{
    error::{FleetError, HealthError},
    policy::site::Site,
    sync::lock,
};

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

    /// The backends whose Redis has evicted keys since this instance connected, each with how many. A client
    /// whose key is evicted starts again from zero, and loses its block.
    ///
    /// # Errors
    ///
    /// If a backend fails.
    pub async fn evictions(&self) -> Result<Vec<(String, u64)>, FleetError> {
        let backends = self.0.config.backends.iter();
        let calls: Vec<_> = backends.map(|(name, it)| (name, it.evictions())).collect();
        let mut evictions = Vec::new();
        for (name, call) in calls {
            evictions.push((name.clone(), call.await?));
        }
        evictions.retain(|(_, keys)| *keys > 0);
        Ok(evictions)
    }

    /// The names of its backends. `"default"` is always the first.
    #[must_use]
    pub fn backend_names(&self) -> Vec<&str> {
        let others =
            self.0.config.backends.keys().map(String::as_str).filter(|it| *it != DEFAULT_BACKEND);
        std::iter::once(DEFAULT_BACKEND).chain(others).collect()
    }

    fn timeout_of(&self, backend: &str) -> Duration {
        let (namespaces, none) = (lock(&self.0.namespaces), NamespaceState::default());
        let is_on_it = |site: &Site| {
            backend_name(namespaces.get(site.namespace).unwrap_or(&none), Some(site)) == backend
        };
        let of_sites = Site::all().iter().filter(|site| is_on_it(site)).map(|site| site.timeout());
        let states = namespaces.values().filter(|state| backend_name(state, None) == backend);
        let of_middlewares =
            states.flat_map(|it| it.middlewares(|_| true)).map(|it| it.limiter.terms.timeout);
        let shortest = of_sites.chain(of_middlewares).min().unwrap_or_default();
        shortest.max(self.0.config.defaults.budget.backend_timeout)
    }
}

impl ResponseError for HealthError {
    fn status_code(&self) -> StatusCode {
        StatusCode::SERVICE_UNAVAILABLE
    }
}
