//! The mistakes that only the whole binary shows.

use super::{
    config::{Config, backend_name},
    namespace::NamespaceState,
    registry::Registry,
};
use crate::{
    error::{ConfigError, Fault},
    policy::site::Site,
};

impl Registry {
    /// Checks every attribute linked into the binary against this registry. Call it at start-up.
    ///
    /// # Errors
    ///
    /// [`ConfigError::Faults`], with every fault: a backend that is not registered, an extractor
    /// that fails to build, a `limit = configured` without one, or a namespace whose attributes disagree.
    pub fn verify(&self) -> Result<(), ConfigError> {
        let (config, mut faults) = (&self.0.config, Vec::new());
        for &site in Site::all() {
            let mut report = |error| {
                faults.push(Fault { location: site.location, namespace: site.namespace, error });
            };
            let state = self.with(site.namespace, |state| state.clone());
            match (config.backend(&state, Some(site)), config.extractor(&site.key)) {
                (Ok(_), Ok(_)) => {
                    config.resolve(site, &state).err().into_iter().for_each(&mut report);
                }
                (backend, key) => backend.err().into_iter().chain(key.err()).for_each(&mut report),
            }

            let first = Site::of_namespace(site.namespace)[0];
            let what = differences(config, &state, first, site).join(" and ");
            if !what.is_empty() {
                report(ConfigError::NamespaceConflict { what, other: first.location.to_string() });
            }
        }
        if faults.is_empty() { Ok(()) } else { Err(ConfigError::Faults(faults)) }
    }
}

/// What keeps two attributes from sharing a budget. Two `arg(..)` cannot be compared, and are
/// taken to agree.
fn differences(
    config: &Config,
    state: &NamespaceState,
    first: &Site,
    second: &Site,
) -> Vec<&'static str> {
    let key = |site: &Site| config.extractor(&site.key).ok().map(|key| key.map(|k| k.describe()));
    let [ours, theirs] = [first, second].map(|site| config.policy_to_show(site, state).budget);
    let backend = |site: &Site| backend_name(state, Some(site));
    let aspects = [
        ("limits", (&ours.rules, ours.has_plan) != (&theirs.rules, theirs.has_plan)),
        ("key", key(first).zip(key(second)).is_some_and(|(first, second)| first != second)),
        ("backend", backend(first) != backend(second)),
        ("strategy", ours.strategy != theirs.strategy),
    ];
    aspects.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
}
