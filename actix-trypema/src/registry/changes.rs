//! Changes to a namespace's limit: in this process, and for every instance.

use std::sync::{Arc, Weak};

use super::{
    config::{Configured, overlay, usual_spelling},
    registry::{Inner, Registry},
};
use crate::{
    error::{ConfigError, FleetError},
    limit::{Limit, Rule},
    policy::{http_limiter::HttpLimiter, intern::intern, policy::Policy, site::Site},
    store::{Change, Watcher},
    sync::lock,
};

/// A limit that has been published, as this instance last saw it.
///
/// ```
/// for published in actix_trypema::Registry::default().published_limits() {
///     println!("{}: {}", published.namespace, published.fault.unwrap_or(published.limit));
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PublishedLimit {
    /// Its namespace.
    pub namespace: String,
    /// The limit's text.
    pub limit: String,
    /// Why this instance keeps its own limit, if it does.
    pub fault: Option<String>,
}

/// The limiters that `middleware_builder` has led to, and whether each follows the registry's limit.
#[derive(Default)]
pub(super) struct Middlewares(pub Vec<(Weak<HttpLimiter>, bool)>);

/// A limiter, and the rules that it is to have.
type Planned = (Arc<HttpLimiter>, Vec<Rule>);

impl Middlewares {
    pub fn of(&self, namespace: &str, picks: impl Fn(bool) -> bool) -> Vec<Arc<HttpLimiter>> {
        let picked = self.0.iter().filter(|(_, follows)| picks(*follows));
        let live = picked.filter_map(|(limiter, _)| limiter.upgrade());
        live.filter(|limiter| *limiter.policy.namespace == *namespace).collect()
    }
}

impl Registry {
    /// Changes a namespace's limit in this process, from the next request on. A window that stays
    /// keeps its usage. A [published](Self::publish_limit) limit stays over it.
    ///
    /// # Errors
    ///
    /// If the namespace is unknown, or one of its limiters cannot enforce the limit. Nothing changes.
    #[track_caller]
    pub fn set_limit(&self, namespace: &str, limit: Limit) -> Result<(), ConfigError> {
        let (config, namespace) = (&self.0.config, &*usual_spelling(namespace));
        let (rules, middlewares) = (limit.into_rules()?, lock(&self.0.middlewares));
        let mut plan = self.plan(&middlewares, namespace, Some(&rules))?;
        let published = lock(&config.published).get(namespace).cloned();
        if let Some(published) = published {
            let rules = Rule::overlay(&rules, &published);
            plan = self.plan(&middlewares, namespace, Some(&rules))?;
        }
        let backend = config.configured(namespace).and_then(|before| before.backend);
        lock(&config.limits).insert(intern(namespace), Configured::new(rules, backend));
        self.carry_out(namespace, plan);
        Ok(())
    }

    /// Puts a limit over the namespace's written or configured one, on every instance that shares the
    /// `"default"` backend, within two seconds. It stays until it is withdrawn. An instance that cannot
    /// enforce it keeps its own, and logs why.
    ///
    /// # Errors
    ///
    /// If this instance does not know the namespace or cannot enforce the limit, or the backend fails.
    pub async fn publish_limit(&self, namespace: &str, limit: Limit) -> Result<(), FleetError> {
        let namespace = usual_spelling(namespace).into_owned();
        self.plan_published(&lock(&self.0.middlewares), &namespace, Some(limit.checked(false)?))?;
        let change = Change::Limit(namespace, Some(limit.to_string()));
        self.0.config.default_backend().change(change).await?;
        Ok(())
    }

    /// Gives every instance its own limit for the namespace back. Returns whether one was published.
    ///
    /// # Errors
    ///
    /// If the namespace has no published limit and is unknown, or the backend fails.
    pub async fn withdraw_limit(&self, namespace: &str) -> Result<bool, FleetError> {
        let namespace = usual_spelling(namespace);
        let change = Change::Limit(namespace.to_string(), None);
        let was_published = self.0.config.default_backend().change(change).await?;
        if !was_published {
            self.check_is_known(&namespace)?;
        }
        Ok(was_published)
    }

    /// The published limits that this instance last saw, whether or not it can enforce them.
    #[must_use]
    pub fn published_limits(&self) -> Vec<PublishedLimit> {
        lock(&self.0.published).values().cloned().collect()
    }

    /// If it `follows`, it gets its namespace's limit, now and whenever that changes.
    pub(crate) fn add_middleware(
        &self,
        http: &Arc<HttpLimiter>,
        follows: bool,
    ) -> Result<(), ConfigError> {
        let (config, namespace) = (&self.0.config, &*http.policy.namespace);
        let mut middlewares = lock(&self.0.middlewares);
        if follows {
            let configured = config.configured(namespace).map(|it| it.rules);
            http.limiter.set_rules(rules_under(&http.policy, configured.as_deref())?);
        }
        middlewares.0.retain(|(limiter, _)| limiter.strong_count() > 0);
        middlewares.0.push((Arc::downgrade(http), follows));
        // A published limit that it cannot enforce must not keep the app from starting.
        let text = lock(&self.0.published).get(namespace).map(|it| it.limit.clone());
        if follows && text.is_some() {
            self.enforce(&middlewares, namespace, text);
        }
        Ok(())
    }

    /// Takes in the published limits that have changed.
    pub(super) fn enforce_published(&self) {
        let middlewares = lock(&self.0.middlewares);
        let now = self.0.config.default_backend().controls().limits();
        let before = lock(&self.0.published).clone();
        for namespace in before.keys().filter(|namespace| !now.contains_key(*namespace)) {
            self.enforce(&middlewares, namespace, None);
        }
        for (namespace, text) in now {
            if before.get(&namespace).is_none_or(|known| known.limit != text) {
                self.enforce(&middlewares, &namespace, Some(text));
            }
        }
    }

    /// `text` is the namespace's published limit, if it has one.
    fn enforce(&self, middlewares: &Middlewares, namespace: &str, text: Option<String>) {
        let put_in_force = |text: Option<&str>| {
            let rules = text.map(|text| text.parse::<Limit>()?.into_rules()).transpose()?;
            let plan = self.plan_published(middlewares, namespace, rules.as_deref())?;
            match rules {
                Some(rules) => lock(&self.0.config.published).insert(namespace.into(), rules),
                None => lock(&self.0.config.published).remove(namespace),
            };
            self.carry_out(namespace, plan);
            Ok::<_, ConfigError>(())
        };
        let fault = put_in_force(text.as_deref()).err().map(|fault| fault.to_string());
        let Some(limit) = text else { return drop(lock(&self.0.published).remove(namespace)) };
        if let Some(fault) = &fault {
            tracing::warn!(
                namespace,
                ?limit,
                "this instance keeps its own limit, as it cannot enforce the published one: {fault}"
            );
            let _ = put_in_force(None);
        }
        let seen = PublishedLimit { namespace: namespace.into(), limit, fault };
        lock(&self.0.published).insert(namespace.into(), seen);
    }

    fn plan_published(
        &self,
        middlewares: &Middlewares,
        namespace: &str,
        published: Option<&[Rule]>,
    ) -> Result<Vec<Planned>, ConfigError> {
        let configured = self.0.config.configured(namespace).map(|it| it.rules);
        // It must have a limit of its own to go back to.
        if configured.is_none() && Site::of_namespace(namespace).iter().any(|it| it.is_configured) {
            return Err(ConfigError::MissingLimit(namespace.into()));
        }
        self.plan(middlewares, namespace, overlay(configured, published).as_deref())
    }

    /// What the namespace's limiters would enforce with `rules` over their written ones.
    fn plan(
        &self,
        middlewares: &Middlewares,
        namespace: &str,
        rules: Option<&[Rule]>,
    ) -> Result<Vec<Planned>, ConfigError> {
        self.check_is_known(namespace)?;
        let (config, mut limiters) = (&self.0.config, middlewares.of(namespace, |follows| follows));
        for site in Site::of_namespace(namespace) {
            // An attribute that has no limit yet has no limiter, and is built with these rules.
            if site.is_configured && config.configured(namespace).is_none() {
                rules_under(&config.written(site), rules)?;
            } else {
                limiters.push(Arc::clone(self.limiter(site)?));
            }
        }
        limiters.extend(lock(&self.0.by_namespace).get(namespace).cloned());
        let planned =
            |http: Arc<HttpLimiter>| rules_under(&http.policy, rules).map(|it| (http, it));
        limiters.into_iter().map(planned).collect()
    }

    /// The registry's limits must have been changed first.
    fn carry_out(&self, namespace: &str, plan: Vec<Planned>) {
        for (http, rules) in plan {
            http.limiter.set_rules(rules);
        }
        // It may have been built since the plan was made, under the old limit.
        if let Some(http) = lock(&self.0.by_namespace).get(namespace)
            && let Ok(rules) =
                rules_under(&http.policy, self.0.config.in_force(namespace).as_deref())
        {
            http.limiter.set_rules(rules);
        }
    }
}

/// The policy's written rules with the registry's over them, if its options can work under those.
fn rules_under(policy: &Policy, over: Option<&[Rule]>) -> Result<Vec<Rule>, ConfigError> {
    let rules = over.map_or_else(|| Ok(policy.written.clone()), |over| policy.rules_with(over))?;
    if rules.is_empty() && over.is_none() && !policy.has_plan {
        return Err(ConfigError::MissingLimit(policy.namespace.to_string()));
    }
    policy.check(&rules).map(|_| rules)
}

impl Watcher for Inner {
    fn limits_changed(self: Arc<Self>) {
        Registry(self).enforce_published();
    }
}
