use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{
    client::{Client, Limiters},
    config::{Config, SharedExtractor},
    live::Counted,
    namespace::{NamespaceState, usual_spelling},
};
use crate::{
    error::{ClientError, ConfigError},
    key::{StoredKey, parse_derived_key},
    policy::{
        extract::KeyExtractor,
        http_limiter::HttpLimiter,
        policy::{Policy, RegistryControls},
        site::Site,
    },
    store::{AnyBackend, CatchingUp, SharedStores},
    sync::{OnceArray, lock},
};

/// The backends, configured limits and defaults of `#[rate_limit]` attributes.
///
/// Give it to `app_data` on the app, a scope or a resource, as it is or in `web::Data`,
/// `web::ThinData`, `Arc` or the like. A handler takes it as a parameter. Clones are cheap and share everything. Without one,
/// attributes count in one [`Local`](crate::Local) for the whole process, unless the program has a
/// registry on Redis: then the request gets 500.
///
/// ```standalone_crate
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
pub struct Registry(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub config: Config,
    /// Each attribute's limiter, built when it is first needed.
    pub limiters: OnceArray<Arc<HttpLimiter>>,
    /// Limiters are built and changed under this lock, so none misses a change.
    pub namespaces: Mutex<BTreeMap<String, NamespaceState>>,
    _counted: Option<Counted>,
}

impl Registry {
    /// One client of a namespace, by its plain key. An address may be in any spelling.
    ///
    /// # Errors
    ///
    /// If no attribute or configured limit has the namespace, an attribute with it is faulty, or no
    /// request could have the key.
    pub fn client(&self, namespace: &str, key: &str) -> Result<Client, ClientError> {
        Client::new(self.limiters(&usual_spelling(namespace))?, key)
    }

    /// One client of a namespace, by the key that [`Client::key`] or a
    /// [`RejectionInfo`](crate::RejectionInfo) gives it. This is for operators: a text that a user chose
    /// could name any other client.
    ///
    /// # Errors
    ///
    /// As [`client`](Self::client), with `InvalidKey` for any other key.
    pub fn listed_client(&self, namespace: &str, key: &str) -> Result<Client, ClientError> {
        let (namespace, key) = (&*usual_spelling(namespace), key.trim());
        let limiters = self.limiters(namespace)?;
        let address = || Some(StoredKey::of(&key.into())).filter(|it| it.address().is_some());
        let stored = parse_derived_key(namespace, key).or_else(address);
        Client::stored(limiters, stored.ok_or(ClientError::InvalidKey)?)
    }

    /// The limiters that [`client`](Self::client) acts on for this namespace. There is at least one.
    fn limiters(&self, namespace: &str) -> Result<Limiters, ClientError> {
        let (mut middlewares, are_all): (Vec<_>, _) = self.with(namespace, |state| {
            (state.middlewares(|_| true).collect(), state.has_only_built_middlewares(namespace))
        });
        // Each worker may have built its own.
        let mut seen = Vec::<Arc<HttpLimiter>>::new();
        middlewares.retain(|http| {
            let is_new = !seen.iter().any(|other| other.counts_like(http));
            seen.extend(is_new.then(|| Arc::clone(http)));
            is_new
        });
        let counts_apart =
            |http: &Arc<HttpLimiter>| http.policy.budget.has_plan || http.policy.request.per_route;
        let own = match Site::of_namespace(namespace) {
            [] if are_all && middlewares.iter().all(counts_apart) => Ok(Vec::new()),
            [] => self.namespace_limiter(namespace).map(|limiter| vec![limiter]),
            sites => sites.iter().map(|site| self.limiter(site).cloned()).collect(),
        };
        let own = own.or_else(|fault| match fault {
            ConfigError::UnknownNamespace(_) if !middlewares.is_empty() => Ok(Vec::new()),
            ConfigError::UnknownNamespace(name) => Err(ClientError::UnknownNamespace(name)),
            fault => Err(ClientError::Misconfigured(fault.to_string())),
        })?;
        let (for_code, mut for_requests) =
            if are_all { (own, Vec::new()) } else { (Vec::new(), own) };
        for_requests.extend(middlewares);
        Ok(Limiters { for_code, for_requests })
    }

    /// The limiter that is the namespace's middleware.
    pub(crate) fn mount(&self, namespace: &str) -> Result<Arc<HttpLimiter>, ConfigError> {
        let limiter = self.namespace_limiter(namespace)?;
        self.with(&usual_spelling(namespace), |state| state.is_mounted = true);
        Ok(limiter)
    }

    /// The policy and the backend that a middleware of the namespace starts from.
    pub(crate) fn middleware_policy(
        &self,
        namespace: &str,
    ) -> Result<(Policy, AnyBackend), ConfigError> {
        let namespace = &*usual_spelling(namespace);
        self.with(namespace, |state| {
            state.check_is_known(namespace)?;
            state.is_used = true;
            // A published limit is put over it once it is built, if it can enforce that.
            let (policy, store) =
                self.0.config.of_namespace(namespace, state, state.under(None))?;
            Ok((policy, AnyBackend(store)))
        })
    }

    /// What `key = ip` means here, as an extractor for a middleware of your own.
    #[must_use]
    pub fn client_ip(&self) -> impl KeyExtractor + use<> {
        SharedExtractor(Arc::clone(&self.0.config.client_ip))
    }

    pub(super) fn new(config: Config, namespaces: BTreeMap<String, NamespaceState>) -> Self {
        let counted = Counted::new(config.backends.values().any(|backend| backend.is_shared()));
        Self::start(config, namespaces, Some(counted))
    }

    /// The one for requests that have none.
    pub(super) fn implicit() -> Self {
        Self::start(Config::default(), BTreeMap::new(), None)
    }

    fn start(
        mut config: Config,
        namespaces: BTreeMap<String, NamespaceState>,
        counted: Option<Counted>,
    ) -> Self {
        let controls = Arc::clone(config.default_backend().controls());
        let client_ip = Arc::clone(&config.client_ip);
        let shared = SharedStores::among(config.backends.values());
        config.defaults.registry =
            Some(RegistryControls { controls: Arc::clone(&controls), client_ip, shared });
        let (limiters, namespaces) = (OnceArray::default(), Mutex::new(namespaces));
        let registry = Self(Arc::new(Inner { config, limiters, namespaces, _counted: counted }));
        controls.watch(Arc::<Inner>::downgrade(&registry.0));
        registry.enforce_published();
        registry
    }

    /// Runs `action` on the namespace's state. An unknown name takes no memory.
    pub(super) fn with<T>(
        &self,
        namespace: &str,
        action: impl FnOnce(&mut NamespaceState) -> T,
    ) -> T {
        let mut namespaces = lock(&self.0.namespaces);
        if let Some(state) = namespaces.get_mut(namespace) {
            return action(state);
        }
        let mut state = NamespaceState::default();
        let result = action(&mut state);
        if !state.is_empty() {
            namespaces.insert(namespace.into(), state);
        }
        result
    }

    pub(super) fn namespace_limiter(
        &self,
        namespace: &str,
    ) -> Result<Arc<HttpLimiter>, ConfigError> {
        let namespace = &*usual_spelling(namespace);
        self.with(namespace, |state| {
            state.is_used |= state.limiter.is_some();
            if let Some(limiter) = &state.limiter {
                return Ok(Arc::clone(limiter));
            }
            state.check_is_known(namespace)?;
            let (policy, store) = self.0.config.of_namespace(namespace, state, state.in_force())?;
            Ok(Arc::clone(state.limiter.insert(HttpLimiter::new(policy, store)?.into())))
        })
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[cfg(feature = "utoipa")]
    pub(crate) fn policy(&self, site: &Site) -> Policy {
        self.with(site.namespace, |state| {
            let mut policy = self.0.config.policy_to_show(site, state);
            // Under `unlimited`, there is nothing to describe.
            policy.is_disabled |= state.in_force().is_some_and(|rules| rules.is_empty());
            policy
        })
    }

    /// What a request must wait for before it reads bans and published limits, if anything.
    #[inline]
    pub(crate) fn catch_up(&self, timeout: impl Fn() -> Duration) -> Option<CatchingUp> {
        self.0.config.defaults.registry.as_ref()?.shared.catch_up(timeout)
    }

    pub(crate) fn is_enabled(&self) -> bool {
        !self.0.config.defaults.is_disabled
    }

    #[inline]
    pub(crate) fn has_bans(&self) -> bool {
        self.0.config.defaults.client_ip_for_bans().is_some()
    }

    /// A fault is not kept, as `set_limit` may mend it.
    #[inline]
    pub(crate) fn limiter(&self, site: &Site) -> Result<&Arc<HttpLimiter>, ConfigError> {
        self.0.limiters.get(site.index()).map_or_else(|| self.build_limiter(site), Ok)
    }

    #[cold]
    fn build_limiter(&self, site: &Site) -> Result<&Arc<HttpLimiter>, ConfigError> {
        self.with(site.namespace, |state| {
            let limiter = self.0.config.resolve(site, state)?;
            Ok(self.0.limiters.cell(site.index()).get_or_init(|| limiter.into()))
        })
    }
}

/// What attributes use when there is no registry. It shares their counts.
impl Default for Registry {
    fn default() -> Self {
        Self::new(Config::default(), BTreeMap::new())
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
