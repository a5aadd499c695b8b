//! The attributes of a binary, as data and as a table.

use std::{fmt, ops::Deref, time::Duration};

use super::{
    config::{Config, backend_name},
    namespace::{NamespaceState, PublishedLimit, usual_spelling},
    registry::Registry,
};
use crate::{
    error::{ConfigError, Location},
    limit::{Limit, Rule, RuleKind},
    policy::{intern::intern, policy::Policy, site::Site},
    sync::lock,
};

/// One attribute, or the limit of a namespace that no attribute has.
///
/// ```
/// let registry = actix_trypema::Registry::builder().limit("site", "5/s".parse()?).build()?;
/// assert!(registry.policies().iter().any(|policy| policy.namespace == "site"));
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(clippy::struct_excessive_bools, reason = "they are separate facts")]
pub struct PolicyInfo {
    /// Where it is.
    pub location: Location,
    /// Its namespace.
    pub namespace: &'static str,
    /// Its limits, shortest window first.
    pub limits: Vec<WindowLimit>,
    /// Where those limits come from.
    pub source: LimitSource,
    /// Whether each request brings a whole limit, as with `limit = arg(..)`.
    pub has_plan: bool,
    /// Whether it is in shadow mode.
    pub is_shadow: bool,
    /// Whether a published limit would be enforced.
    pub can_publish: bool,
    /// Its `key`, as written.
    pub key: &'static str,
    /// Its backend's name.
    pub backend: &'static str,
    /// Its failure policy or else the registry's, spelt as `on_error` is.
    pub on_error: &'static str,
    /// How long a request may wait its turn.
    pub max_delay: Option<Duration>,
    /// False for a configured limit that no middleware or `Client` has been made of so far.
    pub is_used: bool,
    /// Whether it says `limit = configured`, and the registry has none for it.
    lacks_limit: bool,
}

/// Where a namespace's limit in force comes from.
///
/// ```
/// fn is_published(policy: &actix_trypema::PolicyInfo) -> bool {
///     policy.source == actix_trypema::LimitSource::Published
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LimitSource {
    /// The attribute, or a middleware's builder.
    Written,
    /// The registry's `limit`, `limit_on` or `set_limit`.
    Configured,
    /// [`Registry::publish_limit`](crate::Registry::publish_limit).
    Published,
}

/// One of an attribute's limits.
///
/// ```
/// fn is_computed(policy: &actix_trypema::PolicyInfo) -> bool {
///     policy.limits.iter().any(|window| window.limit.is_none())
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WindowLimit {
    /// The limit, or `None` for `arg(..)` and `unlimited`. For a token bucket, it is what refills.
    pub limit: Option<u64>,
    /// Its window. A calendar month is given as 30 days, a year as 365, and a limit on concurrency as zero.
    pub window: Duration,
    /// Whether the window follows the calendar.
    pub calendar: bool,
    /// For a token bucket, its size.
    pub burst: Option<u64>,
    rule: Rule,
}

impl WindowLimit {
    fn of(&rule: &Rule) -> Self {
        Self {
            limit: rule.limit,
            window: rule.kind.length(),
            calendar: rule.kind.is_calendar(),
            burst: if let RuleKind::Bucket(_, size) = rule.kind { Some(size) } else { None },
            rule,
        }
    }
}

impl fmt::Display for WindowLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rule.fmt(f)
    }
}

/// The result of [`Registry::policies`](crate::Registry::policies): a slice in source order, which
/// prints as a table.
///
/// ```
/// print!("{}", actix_trypema::Registry::default().policies());
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policies(Vec<PolicyInfo>);

impl Registry {
    /// Every attribute linked into the binary and every configured limit, as now in force.
    #[must_use]
    pub fn policies(&self) -> Policies {
        let (config, mut policies) = (&self.0.config, Vec::new());
        for &site in Site::all() {
            policies
                .push(self.with(site.namespace, |state| PolicyInfo::of_site(config, site, state)));
        }
        for (namespace, state) in lock(&self.0.namespaces).iter() {
            if Site::of_namespace(namespace).is_empty() {
                policies.extend(PolicyInfo::of_configured(config, namespace, state));
            }
        }
        Policies(policies)
    }

    /// What the namespace's policies would be if that limit were [published](Self::publish_limit).
    ///
    /// # Errors
    ///
    /// If it could not be published.
    pub fn policies_under(&self, namespace: &str, limit: &Limit) -> Result<Policies, ConfigError> {
        let (namespace, config) = (&*usual_spelling(namespace), &self.0.config);
        self.check_publishing(namespace, limit)?;
        let seen =
            PublishedLimit { namespace: namespace.into(), limit: limit.to_string(), fault: None };
        let published = Some((seen, Some(limit.rules().to_vec())));
        let state = self.with(namespace, |state| NamespaceState { published, ..state.clone() });
        Ok(Policies(match Site::of_namespace(namespace) {
            [] => Vec::from_iter(PolicyInfo::of_configured(config, namespace, &state)),
            sites => sites.iter().map(|site| PolicyInfo::of_site(config, site, &state)).collect(),
        }))
    }
}

impl PolicyInfo {
    fn of_site(config: &Config, site: &Site, state: &NamespaceState) -> Self {
        let Policy { budget, on_error, .. } = config.policy_to_show(site, state);
        Self {
            location: site.location,
            namespace: site.namespace,
            limits: budget.rules.iter().map(WindowLimit::of).collect(),
            source: LimitSource::of(state),
            key: site.key_source,
            backend: backend_name(state, Some(site)),
            on_error: on_error.name(),
            has_plan: budget.has_plan,
            is_shadow: budget.permissive,
            can_publish: !budget.has_plan && state.why_not_published(site.namespace).is_none(),
            max_delay: budget.max_delay,
            is_used: true,
            lacks_limit: site.is_configured && state.configured.is_none(),
        }
    }

    fn of_configured(config: &Config, namespace: &str, state: &NamespaceState) -> Option<Self> {
        const MIDDLEWARE: Location = Location { handler: "(middleware)", file: "", line: 0 };
        let are_all = state.has_only_built_middlewares(namespace);
        let follows = !are_all || state.middlewares(|follows| follows).next().is_some();
        let own = state.middlewares(|_| true).next().filter(|_| !follows);
        let rules =
            own.as_ref().map_or_else(|| state.in_force(), |http| Some(http.limiter.rules()));
        Some(Self {
            location: if follows { state.configured.as_ref()?.location } else { MIDDLEWARE },
            namespace: intern(namespace),
            limits: rules.iter().flatten().map(WindowLimit::of).collect(),
            source: if follows { LimitSource::of(state) } else { LimitSource::Written },
            key: if own.as_ref().is_none_or(|http| http.policy.request.key_is_ip) {
                "ip"
            } else {
                "its own"
            },
            backend: backend_name(state, None),
            on_error: config.defaults.on_error.name(),
            has_plan: own.is_some_and(|http| http.policy.budget.has_plan),
            is_shadow: are_all && state.middlewares(|_| true).all(|it| it.policy.budget.permissive),
            can_publish: state.why_not_published(namespace).is_none(),
            max_delay: None,
            is_used: state.is_used || !follows,
            lacks_limit: false,
        })
    }
}

impl LimitSource {
    fn of(state: &NamespaceState) -> Self {
        match (state.published_rules(), &state.configured) {
            (Some(_), _) => Self::Published,
            (None, Some(_)) => Self::Configured,
            (None, None) => Self::Written,
        }
    }
}

impl Deref for Policies {
    type Target = [PolicyInfo];

    fn deref(&self) -> &[PolicyInfo] {
        &self.0
    }
}

impl IntoIterator for Policies {
    type Item = PolicyInfo;
    type IntoIter = std::vec::IntoIter<PolicyInfo>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl fmt::Display for Policies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let heading = ["HANDLER", "NAMESPACE", "LIMITS", "KEY", "BACKEND", "ON ERROR"];
        let mut rows = vec![heading.map(String::from)];
        for policy in &self.0 {
            let PolicyInfo { location, namespace, key, backend, on_error, .. } = *policy;
            let limits = policy.limits.iter().map(WindowLimit::to_string);
            let limits: Vec<_> =
                policy.has_plan.then(|| "arg".into()).into_iter().chain(limits).collect();
            let nothing = if policy.lacks_limit { "missing" } else { "unlimited" };
            let limits = if limits.is_empty() { nothing.into() } else { limits.join(", ") };
            let handler = if policy.is_used { location.handler } else { "(no limiter yet)" };
            let cells = [handler, namespace, &limits, key, backend, on_error];
            rows.push(cells.map(String::from));
        }
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let widths: Vec<_> = (0..heading.len()).filter_map(width).collect();
        for [cells @ .., last] in &rows {
            for (cell, width) in cells.iter().zip(&widths) {
                write!(f, "{cell:width$}  ")?;
            }
            writeln!(f, "{last}")?;
        }
        Ok(())
    }
}
