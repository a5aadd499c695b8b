//! What a registry was told, and how an attribute or a namespace becomes a limiter under it.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock, Mutex},
};

use actix_web::dev::ServiceRequest;

use super::client_ip::WatchedPeer;
use crate::{
    error::{ConfigError, Location},
    key::Key,
    limit::Rule,
    policy::{
        extract::{KeyError, KeyExtractor, Or},
        http_limiter::HttpLimiter,
        intern::intern,
        policy::Policy,
        site::{KeySpec, Site},
    },
    store::{AnyBackend, Local, Store},
    sync::lock,
};

pub(super) const DEFAULT_BACKEND: &str = "default";

pub(super) struct Config {
    pub backends: BTreeMap<String, Arc<dyn Store>>,
    pub client_ip: Arc<dyn KeyExtractor>,
    /// What every attribute's options are set over.
    pub defaults: Policy,
    /// By namespace.
    pub limits: Mutex<BTreeMap<&'static str, Configured>>,
    /// By namespace: the published limits that are in force here.
    pub published: Mutex<BTreeMap<String, Vec<Rule>>>,
    /// The namespaces of `show_keys`.
    pub shown: BTreeSet<String>,
}

/// A limit that the registry gives a namespace.
#[derive(Clone)]
pub(super) struct Configured {
    pub rules: Vec<Rule>,
    pub backend: Option<&'static str>,
    pub location: Location,
}

impl Default for Config {
    fn default() -> Self {
        let (backends, defaults, limits, published, shown) = Default::default();
        let client_ip = Arc::new(WatchedPeer::default());
        Self { backends, client_ip, defaults, limits, published, shown }
    }
}

impl Config {
    pub fn configured(&self, namespace: &str) -> Option<Configured> {
        lock(&self.limits).get(namespace).cloned()
    }

    /// What takes the place of the namespace's written rules, if anything does.
    pub fn in_force(&self, namespace: &str) -> Option<Vec<Rule>> {
        let configured = self.configured(namespace).map(|it| it.rules);
        overlay(configured, lock(&self.published).get(namespace).map(Vec::as_slice))
    }

    /// It also has the bans, the published limits and the counts of refusals.
    pub fn default_backend(&self) -> &Arc<dyn Store> {
        // One for the process, so that workers never multiply a limit.
        static IMPLICIT: LazyLock<Arc<dyn Store>> =
            LazyLock::new(|| AnyBackend::from(Local::default()).0);
        self.backends.get(DEFAULT_BACKEND).unwrap_or_else(|| &IMPLICIT)
    }

    /// The backend that `site` names, or else the one that its namespace was put on.
    pub fn backend_name(&self, namespace: &str, site: Option<&Site>) -> &'static str {
        let configured = || self.configured(namespace)?.backend;
        site.and_then(|site| site.backend).or_else(configured).unwrap_or(DEFAULT_BACKEND)
    }

    pub fn backend(
        &self,
        namespace: &str,
        site: Option<&Site>,
    ) -> Result<Arc<dyn Store>, ConfigError> {
        let name = self.backend_name(namespace, site);
        if let Some(other) =
            self.configured(namespace).and_then(|it| it.backend).filter(|it| *it != name)
        {
            return Err(ConfigError::BackendConflict(other.into()));
        }
        match self.backends.get(name) {
            Some(backend) => Ok(Arc::clone(backend)),
            None if name == DEFAULT_BACKEND => Ok(Arc::clone(self.default_backend())),
            None => Err(ConfigError::UnknownBackend(name.to_owned())),
        }
    }

    /// A backend that nothing names is a mistake if it was probably meant to be the default.
    pub fn check_backends_are_used(&self) -> Result<(), ConfigError> {
        let default = self.backends.get(DEFAULT_BACKEND);
        for (name, backend) in &self.backends {
            let named = Some(name.as_str());
            let is_named = Site::all().iter().any(|site| site.backend == named)
                || lock(&self.limits).values().any(|limit| limit.backend == named);
            if !is_named && default.is_none_or(|it| backend.is_shared() && !it.is_shared()) {
                return Err(ConfigError::UnusedBackend(name.clone()));
            }
        }
        Ok(())
    }

    pub fn extractor(&self, key: &KeySpec) -> Result<Option<Arc<dyn KeyExtractor>>, ConfigError> {
        Ok(match key {
            KeySpec::Ip => Some(Arc::clone(&self.client_ip)),
            KeySpec::Extractor(build) => Some(build()?),
            KeySpec::Arg => None,
            KeySpec::ArgOrIp => Some(address_or_text(&self.client_ip)),
        })
    }

    fn defaults_for(&self, namespace: &str) -> Policy {
        let shows_keys = self.shown.contains(namespace);
        Policy { namespace: namespace.into(), shows_keys, ..self.defaults.clone() }
    }

    /// The attribute's policy as it was written, without its extractor, which may fail to build.
    pub fn written(&self, site: &Site) -> Policy {
        let mut policy = self.defaults_for(site.namespace);
        policy.key_is_ip = matches!(site.key, KeySpec::Ip);
        (site.configure)(&mut policy);
        policy.written.clone_from(&policy.rules);
        policy
    }

    /// The same, with the windows in force.
    pub fn policy(&self, site: &Site) -> Result<Policy, ConfigError> {
        let mut policy = self.written(site);
        match self.in_force(site.namespace) {
            Some(rules) => policy.rules = policy.rules_with(&rules)?,
            None if site.is_configured => {
                return Err(ConfigError::MissingLimit(site.namespace.into()));
            }
            None => {}
        }
        Ok(policy)
    }

    /// The policy in force or, if that is faulty, as it was written.
    pub fn policy_to_show(&self, site: &Site) -> Policy {
        self.policy(site).unwrap_or_else(|_| self.written(site))
    }

    pub fn resolve(&self, site: &Site) -> Result<HttpLimiter, ConfigError> {
        let backend = self.backend(site.namespace, Some(site))?;
        HttpLimiter::new(
            Policy { extractor: self.extractor(&site.key)?, ..self.policy(site)? },
            backend,
        )
    }

    /// The namespace's policy by address, under the registry's defaults alone. It has the constant
    /// windows of the namespace's attribute, with any rules of the registry's `over` them.
    pub fn of_namespace(
        &self,
        namespace: &str,
        over: Option<Vec<Rule>>,
    ) -> Result<(Policy, Arc<dyn Store>), ConfigError> {
        let site = Site::of_namespace(namespace).first().copied();
        let mut policy = self.defaults_for(namespace);
        (policy.extractor, policy.key_is_ip) = (Some(address_or_text(&self.client_ip)), true);
        if let Some(site) = site {
            let written = self.written(site);
            (policy.rules, policy.strategy) = (written.rules, written.strategy);
            policy.rules.retain(|rule| rule.limit.is_some() && rule.kind.is_window());
        }
        policy.written.clone_from(&policy.rules);
        match over {
            Some(rules) => policy.rules = policy.rules_with(&rules)?,
            None if policy.rules.is_empty() => {
                return Err(ConfigError::MissingLimit(namespace.into()));
            }
            None => {}
        }
        Ok((policy, self.backend(namespace, site)?))
    }
}

/// A published limit over a configured one.
pub(super) fn overlay(
    configured: Option<Vec<Rule>>,
    published: Option<&[Rule]>,
) -> Option<Vec<Rule>> {
    let over = |published| Rule::overlay(configured.as_deref().unwrap_or_default(), published);
    published.map(over).or(configured)
}

/// A namespace as attributes spell it. An environment variable's name would spell `login-ip` as `LOGIN_IP`.
pub(super) fn usual_spelling(namespace: &str) -> Cow<'_, str> {
    if namespace.bytes().any(|byte| byte == b'_' || byte.is_ascii_uppercase()) {
        return namespace.to_ascii_lowercase().replace('_', "-").into();
    }
    namespace.into()
}

/// Counts requests by address, and lets code name any other client too.
fn address_or_text(client_ip: &Arc<dyn KeyExtractor>) -> Arc<dyn KeyExtractor> {
    let only_from_code = |_: &ServiceRequest| Err(KeyError::Custom("no user"));
    Arc::new(Or::new(only_from_code, SharedExtractor(Arc::clone(client_ip))))
}

pub(super) struct SharedExtractor(pub Arc<dyn KeyExtractor>);

impl KeyExtractor for SharedExtractor {
    fn extract<'r>(&self, request: &'r ServiceRequest) -> Result<Key<'r>, KeyError> {
        self.0.extract(request)
    }

    fn parse<'t>(&self, text: &'t str) -> Option<Key<'t>> {
        self.0.parse(text)
    }

    fn describe(&self) -> String {
        self.0.describe()
    }
}

impl Configured {
    #[track_caller]
    pub fn new(rules: Vec<Rule>, backend: Option<&str>) -> Self {
        let caller = std::panic::Location::caller();
        let location = Location { handler: "(registry)", file: caller.file(), line: caller.line() };
        Self { rules, backend: backend.map(intern), location }
    }
}
