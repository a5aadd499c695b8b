//! The mistakes that only the whole binary shows.

use strsim::osa_distance;

use super::{
    config::{Config, backend_name},
    namespace::NamespaceState,
    registry::Registry,
};
use crate::{
    error::{ConfigError, Fault},
    policy::site::Site,
    sync::lock,
};

impl Registry {
    /// Checks every attribute linked into the binary against this registry. Call it at start-up. It logs a
    /// configured limit that nothing uses, and whose name is nearly an attribute's.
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
        self.warn_of_likely_typos();
        if faults.is_empty() { Ok(()) } else { Err(ConfigError::Faults(faults)) }
    }

    /// It is no fault, as a middleware or a `Client` may yet be made of such a limit.
    fn warn_of_likely_typos(&self) {
        for (name, state) in lock(&self.0.namespaces).iter() {
            if state.configured.is_none() || state.is_used || !Site::of_namespace(name).is_empty() {
                continue;
            }
            let distances =
                Site::all().iter().map(|site| (osa_distance(name, site.namespace), site.namespace));
            let is_near = |(distance, _): &(usize, _)| *distance <= (name.len() / 3).clamp(1, 2);
            if let Some((_, likely)) = distances.min().filter(is_near) {
                tracing::warn!(
                    "no limiter uses the limit configured for {name:?}; did you mean {likely:?}?"
                );
            }
        }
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
