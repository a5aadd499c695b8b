//! Changes to a namespace's limit: in this process, and for every instance.

use std::sync::Arc;

use super::{
    namespace::{Configured, NamespaceState, PublishedLimit, usual_spelling},
    registry::{Inner, Registry},
};
use crate::{
    error::{ConfigError, FleetError},
    limit::{Limit, Rule},
    limiter::wake_all,
    policy::{http_limiter::HttpLimiter, policy::Policy, site::Site},
    store::{Change, Watcher},
    sync::lock,
};

/// Limiters, each with the rules that it is to have.
type Plan = Vec<(Arc<HttpLimiter>, Vec<Rule>)>;

impl Registry {
    /// Changes a namespace's limit in this process, from the next request on. A window that stays
    /// keeps its usage. A [published](Self::publish_limit) limit stays over it.
    ///
    /// # Errors
    ///
    /// If the namespace is unknown, or one of its limiters cannot enforce the limit. Nothing changes.
    #[track_caller]
    pub fn set_limit(&self, namespace: &str, limit: Limit) -> Result<(), ConfigError> {
        let namespace = &*usual_spelling(namespace);
        let mut configured = Configured::new(limit.into_rules()?, None);
        self.with(namespace, |state| {
            state.check_is_known(namespace)?;
            configured.backend = state.configured.as_ref().and_then(|before| before.backend);
            let changed = NamespaceState { configured: Some(configured), ..state.clone() };
            // It must also hold once a published limit is withdrawn.
            self.plan(namespace, &changed, None)?;
            carry_out(self.plan(namespace, &changed, changed.published_rules())?);
            *state = changed;
            Ok(())
        })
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
        self.check_publishing(&namespace, &limit)?;
        let change = Change::Limit(namespace, Some(limit.to_string()));
        self.0.config.default_backend().change(change).await?;
        Ok(())
    }

    pub(super) fn check_publishing(
        &self,
        namespace: &str,
        limit: &Limit,
    ) -> Result<(), ConfigError> {
        let rules = limit.checked(false)?;
        self.with(namespace, |state| match state.why_not_published(namespace) {
            Some(reason) => Err(ConfigError::Incompatible(reason)),
            None => self.plan(namespace, state, Some(rules)).map(drop),
        })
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
            self.with(&namespace, |state| state.check_is_known(&namespace))?;
        }
        Ok(was_published)
    }

    /// The published limits that this instance last saw, whether or not it can enforce them.
    #[must_use]
    pub fn published_limits(&self) -> Vec<PublishedLimit> {
        lock(&self.0.namespaces)
            .values()
            .flat_map(|it| &it.published)
            .map(|(seen, _)| seen.clone())
            .collect()
    }

    /// If it `follows`, it gets its namespace's limit, now and whenever that changes.
    pub(crate) fn add_middleware(
        &self,
        http: &Arc<HttpLimiter>,
        follows: bool,
    ) -> Result<(), ConfigError> {
        let namespace = &*http.policy.budget.namespace;
        self.with(namespace, |state| {
            if follows {
                http.limiter.set_rules(rules_under(&http.policy, state.configured_rules())?);
            }
            state.middlewares.retain(|(limiter, _)| limiter.strong_count() > 0);
            state.middlewares.push((Arc::downgrade(http), follows));
            // A published limit that it cannot enforce must not keep the app from starting.
            if let Some((seen, _)) = state.published.take_if(|_| follows) {
                self.enforce(namespace, state, Some(seen.limit));
            }
            Ok(())
        })
    }

    /// Takes in the published limits that have changed.
    pub(super) fn enforce_published(&self) {
        let mut namespaces = lock(&self.0.namespaces);
        let mut published = self.0.config.default_backend().controls().limits();
        for namespace in published.keys() {
            namespaces.entry(namespace.clone()).or_default();
        }
        namespaces.retain(|namespace, state| {
            let text = published.remove(namespace);
            if text.as_ref() != state.published.as_ref().map(|(seen, _)| &seen.limit) {
                self.enforce(namespace, state, text);
            }
            !state.is_empty()
        });
    }

    /// `text` is the namespace's published limit, if it has one.
    fn enforce(&self, namespace: &str, state: &mut NamespaceState, text: Option<String>) {
        let put_in_force = |text: Option<&str>| {
            let rules = text.map(|text| text.parse::<Limit>()?.into_rules()).transpose()?;
            carry_out(self.plan(namespace, state, rules.as_deref())?);
            Ok::<_, ConfigError>(rules)
        };
        let result = put_in_force(text.as_deref());
        let fault = result.as_ref().err().map(ToString::to_string);
        if let (Some(fault), Some(limit)) = (&fault, &text) {
            tracing::warn!(
                namespace,
                ?limit,
                "this instance keeps its own limit, as it cannot enforce the published one: {fault}"
            );
            let _ = put_in_force(None);
        }
        let seen = text.map(|limit| PublishedLimit { namespace: namespace.into(), limit, fault });
        state.published = seen.map(|seen| (seen, result.ok().flatten()));
    }

    /// What the namespace's limiters would enforce under that published limit.
    fn plan(
        &self,
        namespace: &str,
        state: &NamespaceState,
        published: Option<&[Rule]>,
    ) -> Result<Plan, ConfigError> {
        state.check_is_known(namespace)?;
        let rules = state.under(published);
        let mut limiters: Vec<_> =
            state.middlewares(|follows| follows).chain(state.limiter.clone()).collect();
        for site in Site::of_namespace(namespace) {
            // It must have a limit of its own to go back to.
            if site.is_configured && state.configured.is_none() {
                return Err(ConfigError::MissingLimit(namespace.into()));
            }
            match self.0.limiters.get(site.index()) {
                Some(limiter) => limiters.push(Arc::clone(limiter)),
                // It is built with the rules that are in force then.
                None => drop(rules_under(&self.0.config.written(site), rules.as_deref())?),
            }
        }
        let planned = |http: Arc<HttpLimiter>| {
            rules_under(&http.policy, rules.as_deref()).map(|it| (http, it))
        };
        limiters.into_iter().map(planned).collect()
    }
}

fn carry_out(plan: Plan) {
    for (http, rules) in plan {
        http.limiter.set_rules(rules);
        wake_all(&http.limiter);
    }
}

/// The policy's written rules with the registry's over them, if its options can work under those.
fn rules_under(policy: &Policy, over: Option<&[Rule]>) -> Result<Vec<Rule>, ConfigError> {
    let rules = over
        .map_or_else(|| Ok(policy.budget.written.clone()), |over| policy.budget.rules_with(over))?;
    if rules.is_empty() && over.is_none() && !policy.budget.has_plan {
        return Err(ConfigError::MissingLimit(policy.budget.namespace.to_string()));
    }
    policy.check(&rules).map(|()| rules)
}

impl Watcher for Inner {
    fn limits_changed(self: Arc<Self>) {
        Registry(self).enforce_published();
    }
}
