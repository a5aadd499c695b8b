//! The attributes of a binary, as data and as a table.

use std::{fmt, ops::Deref, time::Duration};

use super::config::Config;
use crate::{error::Location, http::site::Site, limit::Rate};

/// One attribute.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PolicyInfo {
    /// Where it is.
    pub location: Location,
    /// Its namespace.
    pub namespace: &'static str,
    /// Its limits, shortest window first.
    pub limits: Vec<WindowLimit>,
    /// Its `key`, as written.
    pub key: &'static str,
    /// Its backend's name.
    pub backend: &'static str,
    /// Its failure policy or else the registry's, spelt as `on_error` is.
    pub on_error: &'static str,
}

/// One of an attribute's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WindowLimit {
    /// The limit, or `None` for `arg(..)`.
    pub limit: Option<u64>,
    /// Its window.
    pub window: Duration,
}

impl fmt::Display for WindowLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limit = self.limit.map_or("arg".to_owned(), |limit| limit.to_string());
        write!(f, "{limit}/{}", humantime::format_duration(self.window))
    }
}

/// The result of [`Registry::policies`](crate::Registry::policies): a slice in source order, which
/// prints as a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policies(Vec<PolicyInfo>);

impl Policies {
    pub(super) fn list(config: &Config) -> Self {
        let limit = |rate: &Rate| WindowLimit { limit: rate.limit, window: rate.window.length() };
        let info = |site: &&Site| {
            let policy = config.policy(site);
            PolicyInfo {
                location: site.location,
                namespace: site.namespace,
                limits: policy.plan.rates.iter().map(limit).collect(),
                key: site.key_source,
                backend: site.backend,
                on_error: policy.on_error.name(),
            }
        };
        Self(Site::all().iter().map(info).collect())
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
            let limits: Vec<_> = policy.limits.iter().map(WindowLimit::to_string).collect();
            let cells = [location.handler, namespace, &limits.join(", "), key, backend, on_error];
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
