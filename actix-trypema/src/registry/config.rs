//! What a registry was told, and how an attribute or a namespace becomes a limiter under it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock},
};

use actix_web::dev::ServiceRequest;

use super::{client_ip::WatchedPeer, namespace::NamespaceState};
use crate::{
    error::ConfigError,
    key::Key,
    limit::Rule,
    policy::{
        extract::{KeyError, KeyExtractor, Or},
        http_limiter::HttpLimiter,
        policy::Policy,
        site::{KeySpec, Site},
    },
    store::{AnyBackend, Local, Store},
};

pub(super) const DEFAULT_BACKEND: &str = "default";

pub(super) struct Config {
    pub backends: BTreeMap<String, Arc<dyn Store>>,
    pub client_ip: Arc<dyn KeyExtractor>,
    /// What every attribute's options are set over.
    pub defaults: Policy,
    /// The namespaces of `show_keys`.
    pub shown: BTreeSet<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            backends: BTreeMap::new(),
            client_ip: Arc::new(WatchedPeer::default()),
            defaults: Policy::default(),
            shown: BTreeSet::new(),
        }
    }
}

/// The backend that `site` names, or else the one that its namespace was put on.
pub(super) fn backend_name(state: &NamespaceState, site: Option<&Site>) -> &'static str {
    let configured = state.configured.as_ref().and_then(|it| it.backend);
    site.and_then(|site| site.backend).or(configured).unwrap_or(DEFAULT_BACKEND)
}

impl Config {
    /// It also has the bans, the published limits and the counts of refusals.
    pub fn default_backend(&self) -> &Arc<dyn Store> {
        // One for the process, so that workers never multiply a limit.
        static IMPLICIT: LazyLock<Arc<dyn Store>> =
            LazyLock::new(|| AnyBackend::from(Local::default()).0);
        self.backends.get(DEFAULT_BACKEND).unwrap_or_else(|| &IMPLICIT)
    }

    pub fn backend(
        &self,
        state: &NamespaceState,
        site: Option<&Site>,
    ) -> Result<Arc<dyn Store>, ConfigError> {
        let name = backend_name(state, site);
        if let Some(other) =
            state.configured.as_ref().and_then(|it| it.backend).filter(|it| *it != name)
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
    pub fn check_backends_are_used(
        &self,
        namespaces: &BTreeMap<String, NamespaceState>,
    ) -> Result<(), ConfigError> {
        let default = self.backends.get(DEFAULT_BACKEND);
        for (name, backend) in &self.backends {
            let named = Some(name.as_str());
            let is_named = Site::all().iter().any(|site| site.backend == named)
                || namespaces.values().flat_map(|it| &it.configured).any(|it| it.backend == named);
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
        let mut policy = self.defaults.clone();
        policy.budget.namespace = namespace.into();
        policy.request.shows_keys = self.shown.contains(namespace);
        policy
    }

    /// The attribute's policy as it was written, without its extractor, which may fail to build.
    pub fn written(&self, site: &Site) -> Policy {
        let mut policy = self.defaults_for(site.namespace);
        policy.request.key_is_ip = matches!(site.key, KeySpec::Ip);
        (site.configure)(&mut policy);
        policy.budget.written.clone_from(&policy.budget.rules);
        policy
    }

    /// The same, with the windows in force.
    fn policy(&self, site: &Site, state: &NamespaceState) -> Result<Policy, ConfigError> {
        let mut policy = self.written(site);
        match state.in_force() {
            Some(rules) => policy.budget.rules = policy.budget.rules_with(&rules)?,
            None if site.is_configured => {
                return Err(ConfigError::MissingLimit(site.namespace.into()));
            }
            None => {}
        }
        Ok(policy)
    }

    /// The policy in force or, if that is faulty, as it was written.
    pub fn policy_to_show(&self, site: &Site, state: &NamespaceState) -> Policy {
        self.policy(site, state).unwrap_or_else(|_| self.written(site))
    }

    pub fn resolve(&self, site: &Site, state: &NamespaceState) -> Result<HttpLimiter, ConfigError> {
        let (backend, extractor) = (self.backend(state, Some(site))?, self.extractor(&site.key)?);
        let mut policy = self.policy(site, state)?;
        policy.request.extractor = extractor;
        HttpLimiter::new(policy, backend)
    }

    /// The namespace's policy by address, under the registry's defaults alone. It has the constant
    /// windows of the namespace's attribute, with any rules of the registry's `over` them.
    pub fn of_namespace(
        &self,
        namespace: &str,
        state: &NamespaceState,
        over: Option<Vec<Rule>>,
    ) -> Result<(Policy, Arc<dyn Store>), ConfigError> {
        let site = Site::of_namespace(namespace).first().copied();
        let mut policy = self.defaults_for(namespace);
        policy.request.extractor = Some(address_or_text(&self.client_ip));
        policy.request.key_is_ip = true;
        if let Some(site) = site {
            let written = self.written(site).budget;
            policy.budget.rules = written.rules;
            policy.budget.strategy = written.strategy;
            policy.budget.rules.retain(|rule| rule.limit.is_some() && rule.kind.is_window());
        }
        policy.budget.written.clone_from(&policy.budget.rules);
        match over {
            Some(rules) => policy.budget.rules = policy.budget.rules_with(&rules)?,
            None if policy.budget.rules.is_empty() => {
                return Err(ConfigError::MissingLimit(namespace.into()));
            }
            None => {}
        }
        Ok((policy, self.backend(state, site)?))
    }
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
