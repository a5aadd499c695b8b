//! What a registry was told, and how an attribute becomes a limiter under it.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

use crate::{
    error::ConfigError,
    http::{
        extract::{KeyExtractor, PeerIp},
        limiter::HttpLimiter,
        policy::Policy,
        site::{KeySpec, Site},
    },
    store::{Local, Store},
};

const DEFAULT_BACKEND: &str = "default";

#[derive(Default)]
pub(super) struct Config {
    pub backends: BTreeMap<String, Box<dyn Store>>,
    pub client_ip: Option<Arc<dyn KeyExtractor>>,
    /// What every attribute's options are set over.
    pub defaults: Policy,
    pub disabled: bool,
}

impl Config {
    pub fn backend(&self, name: &str) -> Result<&dyn Store, ConfigError> {
        // One for the process, so that workers never multiply a limit.
        static IMPLICIT: LazyLock<Local> = LazyLock::new(Local::default);
        match self.backends.get(name) {
            Some(backend) => Ok(&**backend),
            None if name == DEFAULT_BACKEND => Ok(&*IMPLICIT),
            None => Err(ConfigError::UnknownBackend(name.to_owned())),
        }
    }

    pub fn extractor(&self, key: &KeySpec) -> Result<Option<Arc<dyn KeyExtractor>>, ConfigError> {
        Ok(match key {
            KeySpec::Ip => self.client_ip.clone().or_else(|| Some(Arc::new(PeerIp::default()))),
            KeySpec::Extractor(build) => Some(build()?),
            KeySpec::Arg => None,
        })
    }

    /// The attribute's policy but for its extractor, which may fail to build.
    pub fn policy(&self, site: &Site) -> Policy {
        let mut policy = self.defaults.clone();
        policy.plan.namespace = site.namespace.into();
        (site.configure)(&mut policy);
        policy
    }

    pub fn resolve(&self, site: &Site) -> Result<HttpLimiter, ConfigError> {
        let backend = self.backend(site.backend)?;
        let policy = Policy { extractor: self.extractor(&site.key)?, ..self.policy(site) };
        HttpLimiter::new(policy, backend)
    }
}
