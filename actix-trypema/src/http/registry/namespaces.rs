use std::{fmt, sync::Arc};

use actix_web::dev::ServiceRequest;

use super::{
    config::Config, policies::Policies, proxy_warning::ProxyWarning, slots::Slots, verify,
};
use crate::{
    error::{ClientError, ConfigError},
    http::{
        client::Client,
        limiter::HttpLimiter,
        site::{KeySpec, Site},
    },
};

/// The backends and defaults of `#[rate_limit]` attributes.
///
/// Give it to `app_data` on the app, a scope or a resource, as it is or in `web::Data`,
/// `web::ThinData`, `Arc` or the like. Clones are cheap and share everything. Without one, attributes count in one [`Local`](crate::Local) for the
/// whole process.
///
/// ```
/// use actix_trypema::extract::{RealIp, TrustedProxies};
/// use actix_trypema::{Local, Registry};
///
/// let registry = Registry::builder()
///     .backend("default", Local::default())
///     .client_ip(RealIp::xff(TrustedProxies::new(["10.0.0.0/16"])?))
///     .build()?;
/// registry.verify()?;
/// let app = actix_web::App::new().app_data(registry.clone());
/// # Ok::<_, actix_trypema::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Registry(Arc<Inner>);

struct Inner {
    config: Config,
    /// Each attribute's limiter, built when it is first needed.
    limiters: Slots<Result<Arc<HttpLimiter>, String>>,
    proxy_warning: ProxyWarning,
}

impl Registry {
    /// Checks every attribute linked into the binary against this registry. Call it at start-up.
    ///
    /// # Errors
    ///
    /// [`ConfigError::Faults`], with every fault: a backend that is not registered, an extractor
    /// that fails to build, or a namespace whose attributes disagree.
    pub fn verify(&self) -> Result<(), ConfigError> {
        let faults = verify::faults(&self.0.config);
        if faults.is_empty() { Ok(()) } else { Err(ConfigError::Faults(faults)) }
    }

    /// Every attribute linked into the binary, as this registry would run it.
    #[must_use]
    pub fn policies(&self) -> Policies {
        Policies::list(&self.0.config)
    }

    /// One client of the attributes with this namespace, by its plain key. An address may be in any
    /// spelling.
    ///
    /// # Errors
    ///
    /// If no attribute has the namespace, one of them is faulty, or no request could have the key.
    pub fn client(&self, namespace: &str, key: &str) -> Result<Client, ClientError> {
        let sites = Site::of_namespace(namespace);
        let limiters = sites
            .iter()
            .map(|site| self.limiter(site).map_err(|fix| ClientError::Misconfigured(fix.clone())))
            .collect::<Result<Vec<_>, _>>()?;
        if limiters.is_empty() {
            return Err(ClientError::UnknownNamespace(namespace.to_owned()));
        }
        Client::new(limiters, key, self.is_enabled())
    }

    pub(super) fn new(config: Config) -> Self {
        let proxy_warning = ProxyWarning::new(config.client_ip.is_none());
        Self(Arc::new(Inner { config, limiters: Slots::default(), proxy_warning }))
    }

    #[inline]
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn is_enabled(&self) -> bool {
        !self.0.config.disabled
    }

    #[inline]
    pub(crate) fn limiter(&self, site: &Site) -> Result<&Arc<HttpLimiter>, &String> {
        let build = || self.0.config.resolve(site).map(Arc::new).map_err(|fix| fix.to_string());
        self.0.limiters.get_or_init(site.index(), build).as_ref()
    }

    #[inline]
    pub(crate) fn watch_for_proxy(&self, site: &Site, request: &ServiceRequest) {
        if matches!(site.key, KeySpec::Ip) {
            self.0.proxy_warning.watch(request);
        }
    }
}

/// What attributes use when there is no registry. It shares their counts.
impl Default for Registry {
    fn default() -> Self {
        Self::new(Config::default())
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry")
            .field("backends", &self.0.config.backends.keys())
            .field("enabled", &self.is_enabled())
            .finish_non_exhaustive()
    }
}
