//! The attributes of a binary, as data and as a table.

use std::{fmt, ops::Deref, time::Duration};

use super::{
    config::{Config, backend_name},
    namespace::NamespaceState,
    registry::Registry,
};
use crate::{
    error::Location,
    limit::{Rule, RuleKind},
    policy::{intern::intern, policy::Policy, site::Site},
    sync::lock,
};

/// One attribute, or a configured limit that no attribute has.
///
/// ```
/// let registry = actix_trypema::Registry::builder().limit("site", "5/s".parse()?).build()?;
/// assert!(registry.policies().iter().any(|policy| policy.namespace == "site"));
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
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
    /// The attribute.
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
            max_delay: budget.max_delay,
            is_used: true,
            lacks_limit: site.is_configured && state.configured.is_none(),
        }
    }

    fn of_configured(config: &Config, namespace: &str, state: &NamespaceState) -> Option<Self> {
        Some(Self {
            location: state.configured.as_ref()?.location,
            namespace: intern(namespace),
            limits: state.in_force().iter().flatten().map(WindowLimit::of).collect(),
            source: LimitSource::of(state),
            key: "ip",
            backend: backend_name(state, None),
            on_error: config.defaults.on_error.name(),
            has_plan: false,
            max_delay: None,
            is_used: state.is_used,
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
