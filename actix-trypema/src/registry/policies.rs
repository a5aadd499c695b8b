//! The attributes of a binary, as data and as a table.

use std::{fmt, ops::Deref, time::Duration};

use super::Config;
use crate::attribute::site::{OnError, Site};

/// Where an attribute is in the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    /// The handler, with its module path.
    pub handler: &'static str,
    /// The source file.
    pub file: &'static str,
    /// The attribute's line.
    pub line: u32,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}:{})", self.handler, self.file, self.line)
    }
}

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

/// The result of [`Registry::policies`](super::Registry::policies): a slice in source order, which
/// prints as a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policies(Vec<PolicyInfo>);

impl Policies {
    pub(super) fn list(config: &Config) -> Self {
        let info = |Site { spec, .. }: &Site| PolicyInfo {
            location: spec.location,
            namespace: spec.namespace,
            limits: (spec.rates.iter())
                .map(|rate| WindowLimit {
                    limit: rate.limit,
                    window: Duration::from_secs(rate.window),
                })
                .collect(),
            key: spec.key_source,
            backend: spec.backend,
            on_error: match spec.on_error {
                None => config.on_error.name(),
                Some(OnError::FailOpen) => "fail_open",
                Some(OnError::FailClosed) => "fail_closed",
                Some(OnError::Fallback) => "fallback",
                Some(OnError::Custom(_)) => "custom",
            },
        };
        Self(Site::all().into_iter().map(info).collect())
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
