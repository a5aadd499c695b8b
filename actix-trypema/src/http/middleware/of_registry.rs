//! The middleware that a registry's settings make.

use super::{builder::TrypemaLimiterBuilder, transform::TrypemaLimiter};
use crate::{error::ConfigError, registry::Registry, store::Backend};

impl Registry {
    /// A middleware for the namespace that counts by address, with this registry's `client_ip`,
    /// defaults, allow list and `enabled`. It follows [`set_limit`](Self::set_limit).
    ///
    /// ```
    /// use actix_trypema::{Limit, Registry};
    ///
    /// let registry = Registry::builder().limit("site", Limit::per_minute(600)).build()?;
    /// let app = actix_web::App::new().wrap(registry.middleware("site")?);
    /// # Ok::<_, actix_trypema::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the namespace has no limit, or its backend is not registered.
    pub fn middleware(&self, namespace: &str) -> Result<TrypemaLimiter, ConfigError> {
        self.mount(namespace).map(TrypemaLimiter)
    }

    /// As [`middleware`](Self::middleware), as a builder that can be told more. It follows
    /// [`set_limit`](Self::set_limit) unless it is given a limit or a namespace of its own.
    ///
    /// ```
    /// use actix_trypema::{Limit, Registry};
    ///
    /// let registry = Registry::builder().limit("site", Limit::per_minute(600)).build()?;
    /// let limiter = registry.middleware_builder("site")?.exclude(|it| it.path() == "/health").build()?;
    /// # Ok::<_, actix_trypema::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the namespace has no limit, or its backend is not registered.
    pub fn middleware_builder(
        &self,
        namespace: &str,
    ) -> Result<TrypemaLimiterBuilder<impl Backend + use<>>, ConfigError> {
        let (policy, backend) = self.middleware_policy(namespace)?;
        Ok(TrypemaLimiterBuilder::following(self.clone(), policy, backend))
    }
}
