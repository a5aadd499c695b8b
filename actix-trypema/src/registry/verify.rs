//! The mistakes that only the whole binary shows.

use std::{collections::HashMap, fmt};

use super::{Config, Location};
use crate::{
    ConfigError,
    attribute::site::{Site, Spec},
};

/// One thing wrong with one attribute.
#[derive(Debug)]
#[non_exhaustive]
pub struct Fault {
    /// Where the attribute is.
    pub location: Location,
    /// Its namespace.
    pub namespace: &'static str,
    /// What is wrong, and how to mend it.
    pub error: ConfigError,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, namespace {:?}: {}", self.location, self.namespace, self.error)
    }
}

pub(super) fn faults(config: &Config) -> Vec<Fault> {
    let mut faults = Vec::new();
    let mut firsts = HashMap::new();
    for site in Site::all() {
        let spec = &site.spec;
        let mut report = |error| {
            faults.push(Fault { location: spec.location, namespace: spec.namespace, error });
        };
        match (config.backend(spec.backend), config.extractor(&spec.key)) {
            (Ok(_), Ok(_)) => config.resolve(spec).err().into_iter().for_each(&mut report),
            (backend, key) => backend.err().into_iter().chain(key.err()).for_each(&mut report),
        }

        let first: &Spec = firsts.entry(spec.namespace).or_insert(spec);
        let what = differences(config, first, spec).join(" and ");
        if !what.is_empty() {
            report(ConfigError::NamespaceConflict { what, other: first.location.to_string() });
        }
    }
    faults
}

/// What keeps two attributes from sharing a budget. Two `arg(..)` cannot be compared, and are
/// taken to agree.
fn differences(config: &Config, first: &Spec, second: &Spec) -> Vec<&'static str> {
    let key = |spec: &Spec| config.extractor(&spec.key).ok().map(|key| key.map(|k| k.describe()));
    let aspects = [
        ("limits", first.rates != second.rates),
        ("key", key(first).zip(key(second)).is_some_and(|(first, second)| first != second)),
        ("backend", first.backend != second.backend),
        ("strategy", first.strategy != second.strategy),
    ];
    aspects.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
}
