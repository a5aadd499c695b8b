//! All that a registry knows of one namespace.

use std::{
    borrow::Cow,
    sync::{Arc, Weak},
};

use crate::{
    error::{ConfigError, Location},
    limit::Rule,
    policy::{http_limiter::HttpLimiter, intern::intern, site::Site},
};

#[derive(Clone, Default)]
pub(super) struct NamespaceState {
    pub configured: Option<Configured>,
    /// As it was last seen, with its rules if they are in force here.
    pub published: Option<(PublishedLimit, Option<Vec<Rule>>)>,
    /// For `Registry::middleware`, and for clients that no attribute has.
    pub limiter: Option<Arc<HttpLimiter>>,
    /// The limiters that `middleware_builder` has led to, and whether each follows the registry's limit.
    pub middlewares: Vec<(Weak<HttpLimiter>, bool)>,
    /// Whether a middleware or a `Client` has been made of it.
    pub is_used: bool,
    /// Whether `limiter` has been handed out as a middleware.
    pub is_mounted: bool,
}

/// A limit that the registry gives a namespace.
#[derive(Clone)]
pub(super) struct Configured {
    pub rules: Vec<Rule>,
    pub backend: Option<&'static str>,
    pub location: Location,
}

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

impl NamespaceState {
    pub fn is_empty(&self) -> bool {
        self.configured.is_none()
            && self.published.is_none()
            && self.limiter.is_none()
            && self.middlewares.is_empty()
    }

    pub fn configured_rules(&self) -> Option<&[Rule]> {
        self.configured.as_ref().map(|configured| &configured.rules[..])
    }

    pub fn published_rules(&self) -> Option<&[Rule]> {
        self.published.as_ref()?.1.as_deref()
    }

    /// What takes the place of the namespace's written rules, if anything does.
    pub fn in_force(&self) -> Option<Vec<Rule>> {
        self.under(self.published_rules())
    }

    /// The same, if this were the published limit.
    pub fn under(&self, published: Option<&[Rule]>) -> Option<Vec<Rule>> {
        let configured = self.configured_rules();
        let overlaid = published.map(|it| Rule::overlay(configured.unwrap_or_default(), it));
        overlaid.or(configured.map(<[Rule]>::to_vec))
    }

    /// Those that are alive, and for which `picks` holds of whether they follow.
    pub fn middlewares(&self, picks: fn(bool) -> bool) -> impl Iterator<Item = Arc<HttpLimiter>> {
        self.middlewares
            .iter()
            .filter(move |(_, follows)| picks(*follows))
            .filter_map(|(it, _)| it.upgrade())
    }

    /// Whether requests meet no limiter of the namespace but `middlewares`.
    pub fn has_only_built_middlewares(&self, namespace: &str) -> bool {
        !self.is_mounted
            && Site::of_namespace(namespace).is_empty()
            && self.middlewares(|_| true).next().is_some()
    }

    /// Why a published limit would not be enforced by its middlewares, if it would not.
    pub fn why_not_published(&self, namespace: &str) -> Option<&'static str> {
        if self.middlewares(|_| true).any(|it| it.policy.budget.has_plan) {
            return Some(
                "the namespace's limit comes with each request, so the registry cannot give it one",
            );
        }
        (self.has_only_built_middlewares(namespace) && self.middlewares(|follows| follows).next().is_none())
            .then_some("the namespace's middleware has a limit of its own, so it does not follow the registry's")
    }

    pub fn check_is_known(&self, namespace: &str) -> Result<(), ConfigError> {
        let is_known = self.configured.is_some() || !Site::of_namespace(namespace).is_empty();
        is_known.then_some(()).ok_or_else(|| ConfigError::UnknownNamespace(namespace.into()))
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

/// A namespace as attributes spell it. An environment variable's name would spell `login-ip` as `LOGIN_IP`.
pub(super) fn usual_spelling(namespace: &str) -> Cow<'_, str> {
    if namespace.bytes().any(|byte| byte == b'_' || byte.is_ascii_uppercase()) {
        return namespace.to_ascii_lowercase().replace('_', "-").into();
    }
    namespace.into()
}
