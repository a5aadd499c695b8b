use std::{collections::BTreeMap, fmt, sync::Arc};

use ipnet::IpNet;

use super::{
    client_ip::DirectPeer,
    config::Config,
    namespace::{Configured, NamespaceState, usual_spelling},
    registry::Registry,
};
use crate::{
    error::ConfigError,
    limit::Limit,
    limiter::Charge,
    policy::{
        extract::{KeyExtractor, range},
        failure::BackendErrorPolicy,
        options::HeaderMode,
        policy::OnError,
        responder::RejectionResponder,
        site::Site,
    },
    store::Backend,
};

/// Builds a [`Registry`].
///
/// ```
/// use actix_trypema::{Limit, Registry};
///
/// let registry = Registry::builder().limit("site", Limit::per_minute(600)).build()?;
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct RegistryBuilder {
    config: Config,
    namespaces: BTreeMap<String, NamespaceState>,
    has_client_ip: bool,
    allowed: Vec<IpNet>,
    /// The first mistake, which `build` reports.
    error: Option<ConfigError>,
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
        if self.config.backends.insert(name.clone(), backend.into().0).is_some() {
            self.error.get_or_insert(ConfigError::DuplicateBackend(name));
        }
        self
    }

    /// Gives a namespace its windows. They replace the constant ones of its attributes, and need no
    /// attribute: [`Registry::middleware`] and [`Registry::client`] use them too. `LOGIN_IP` is read
    /// as `login-ip`.
    #[track_caller]
    pub fn limit(self, namespace: impl AsRef<str>, limit: Limit) -> Self {
        self.configure(None, namespace.as_ref(), limit)
    }

    /// As [`limit`](Self::limit), and has the namespace count on a named backend.
    #[track_caller]
    pub fn limit_on(
        self,
        backend: impl AsRef<str>,
        namespace: impl AsRef<str>,
        limit: Limit,
    ) -> Self {
        self.configure(Some(backend.as_ref()), namespace.as_ref(), limit)
    }

    #[track_caller]
    fn configure(mut self, backend: Option<&str>, namespace: &str, limit: Limit) -> Self {
        let namespace = &*usual_spelling(namespace);
        let error = match limit.into_rules() {
            Ok(rules) => {
                let state = self.namespaces.entry(namespace.into()).or_default();
                let earlier = state.configured.replace(Configured::new(rules, backend));
                earlier.map(|_| ConfigError::DuplicateLimit(namespace.into()))
            }
            Err(error) => Some(error),
        };
        self.error = self.error.or(error);
        self
    }

    /// Client addresses and networks that bypass this registry's limits, whatever their key. Calls
    /// add up. Without [`client_ip`](Self::client_ip), a forwarded request is never allowed.
    pub fn allow(mut self, entries: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        for entry in entries {
            let Some(entry) = range::entry(entry.as_ref()) else { continue };
            if let Some(range) = range::network(entry) {
                self.allowed.push(range);
            } else {
                self.error.get_or_insert(ConfigError::InvalidAllowedAddress(entry.into()));
            }
        }
        self
    }

    /// Has [`Registry::limited`] list the namespace's clients by their plain keys, for ids that are no
    /// secret. The keys of refused clients are then stored in the `"default"` backend for ten minutes.
    pub fn show_keys(mut self, namespace: impl AsRef<str>) -> Self {
        self.config.shown.insert(usual_spelling(namespace.as_ref()).into_owned());
        self
    }

    /// What `key = ip` means. The default is [`PeerIp`](crate::extract::PeerIp).
    pub fn client_ip(mut self, extractor: impl KeyExtractor) -> Self {
        self.config.client_ip = Arc::new(extractor);
        self.has_client_ip = true;
        self
    }

    /// The default for attributes without `headers`.
    pub fn headers(mut self, mode: HeaderMode) -> Self {
        self.config.defaults.response.headers = mode;
        self
    }

    /// The default for attributes without `responder`.
    pub fn responder(mut self, responder: impl RejectionResponder) -> Self {
        self.config.defaults.response.responder = Arc::new(responder);
        self
    }

    /// The default for attributes without `on_error`. A fallback serves all of their windows.
    pub fn on_backend_error(mut self, policy: BackendErrorPolicy) -> Self {
        self.config.defaults.on_error = OnError::Policy(policy);
        self
    }

    /// Has `hook` called once for each final cost above 0, also where a failure policy or shadow mode
    /// served it. Calls add up.
    ///
    /// It runs in the request, or on the thread that talks to the backend, so it must be quick: hand slow
    /// work to a channel. If it panics, that is logged and the request goes on.
    ///
    /// ```
    /// let (sender, charges) = std::sync::mpsc::channel();
    /// let registry = actix_trypema::Registry::builder()
    ///     .on_charge(move |charge| _ = sender.send(charge.clone()))
    ///     .build()?;
    /// # Ok::<_, actix_trypema::ConfigError>(())
    /// ```
    pub fn on_charge(mut self, hook: impl Fn(&Charge) + Send + Sync + 'static) -> Self {
        self.config.defaults.budget.on_charge.push(Arc::new(hook));
        self
    }

    /// With `false`, every attribute, middleware and client of this registry admits without counting.
    pub fn enabled(mut self, enabled: bool) -> Self {
        self.config.defaults.is_disabled = !enabled;
        self
    }

    /// Finishes the registry. [`Registry::verify`] then checks the attributes against it.
    ///
    /// # Errors
    ///
    /// If a name is given twice, a limit or an allowed address cannot be used, nothing uses a backend
    /// while limits count in process, or `show_keys` names an unknown namespace or one of credentials.
    pub fn build(mut self) -> Result<Registry, ConfigError> {
        if let Some(error) = self.error {
            return Err(error);
        }
        self.config.check_backends_are_used(&self.namespaces)?;
        let client_ip = if self.has_client_ip {
            Arc::clone(&self.config.client_ip)
        } else {
            Arc::new(DirectPeer)
        };
        self.config.defaults.request.allowed.set_addresses(self.allowed, client_ip);
        let namespaces: Vec<_> = self.namespaces.keys().cloned().collect();
        let registry = Registry::new(self.config, self.namespaces);
        // A configured limit is checked as far as it can be without the namespace's attributes.
        for namespace in &namespaces {
            match Site::of_namespace(namespace) {
                [] => drop(registry.namespace_limiter(namespace)?),
                _ => {
                    drop(registry.with(namespace, |state| registry.0.config.backend(state, None))?);
                }
            }
        }
        for namespace in &registry.0.config.shown {
            registry.with(namespace, |state| state.check_is_known(namespace))?;
            for site in Site::of_namespace(namespace) {
                if let Err(fault @ ConfigError::SecretKeys(_)) = registry.limiter(site) {
                    return Err(fault);
                }
            }
        }
        Ok(registry)
    }
}

impl fmt::Debug for RegistryBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegistryBuilder").finish_non_exhaustive()
    }
}
