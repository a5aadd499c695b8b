//! The mistakes that only the whole binary shows.

use std::collections::HashMap;

use super::config::Config;
use crate::{
    error::{ConfigError, Fault},
    policy::site::Site,
};

pub(super) fn faults(config: &Config) -> Vec<Fault> {
    let mut faults = Vec::new();
    let mut firsts = HashMap::new();
    for &site in Site::all() {
        let mut report = |error| {
            faults.push(Fault { location: site.location, namespace: site.namespace, error });
        };
        match (config.backend(site.namespace, Some(site)), config.extractor(&site.key)) {
            (Ok(_), Ok(_)) => config.resolve(site).err().into_iter().for_each(&mut report),
            (backend, key) => backend.err().into_iter().chain(key.err()).for_each(&mut report),
        }

        let first: &Site = firsts.entry(site.namespace).or_insert(site);
        let what = differences(config, first, site).join(" and ");
        if !what.is_empty() {
            report(ConfigError::NamespaceConflict { what, other: first.location.to_string() });
        }
    }
    faults
}

/// What keeps two attributes from sharing a budget. Two `arg(..)` cannot be compared, and are
/// taken to agree.
fn differences(config: &Config, first: &Site, second: &Site) -> Vec<&'static str> {
    let key = |site: &Site| config.extractor(&site.key).ok().map(|key| key.map(|k| k.describe()));
    let [ours, theirs] = [first, second].map(|site| config.policy_to_show(site));
    let backend = |site: &Site| config.backend_name(site.namespace, Some(site));
    let aspects = [
        ("limits", (&ours.rules, ours.has_plan) != (&theirs.rules, theirs.has_plan)),
        ("key", key(first).zip(key(second)).is_some_and(|(first, second)| first != second)),
        ("backend", backend(first) != backend(second)),
        ("strategy", ours.strategy != theirs.strategy),
    ];
    aspects.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
}
