//! The most refused clients of all instances.

use std::{cmp::Reverse, collections::HashMap};

use super::{client::Client, registry::Registry};
use crate::{error::FleetError, store::RefusedClient};

const LISTED: usize = 100;

/// A client that has been refused in the last ten minutes.
///
/// ```
/// async fn forgive_all(registry: &actix_trypema::Registry) -> Result<(), Box<dyn std::error::Error>> {
///     for limited in registry.limited().await? {
///         limited.client().reset().await?;
///     }
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LimitedClient {
    /// The namespace that refused it.
    pub namespace: String,
    /// Its address, or else its stored key. Under [`show_keys`](crate::RegistryBuilder::show_keys) it is
    /// the plain key, cut at 128 characters.
    pub key: String,
    /// How often it was refused. Under a flood of other keys this can be a little too low.
    pub refusals: u64,
    client: Client,
}

impl LimitedClient {
    /// The client, to read, reset, block or override.
    #[must_use]
    pub fn client(&self) -> Client {
        self.client.clone()
    }
}

impl Registry {
    /// The 100 clients that were refused most in the last ten minutes, most first, summed over the
    /// instances that share the `"default"` backend. Bans and failures of a backend do not count.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn limited(&self) -> Result<Vec<LimitedClient>, FleetError> {
        let store = self.0.config.default_backend();
        let (elsewhere, counts) = (store.refused_elsewhere().await?, &store.controls().refused);
        let here = counts.minutes().flat_map(|minute| counts.most_refused(minute, usize::MAX));
        let mut sums = HashMap::<String, (u64, Option<String>)>::new();
        for RefusedClient { key, refusals, plain } in here.chain(elsewhere) {
            let sum = sums.entry(key).or_default();
            *sum = (sum.0.saturating_add(refusals), sum.1.take().or(plain));
        }
        let mut sums = Vec::from_iter(sums);
        sums.sort_unstable_by(|(a, (of_a, _)), (b, (of_b, _))| {
            (Reverse(of_a), a).cmp(&(Reverse(of_b), b))
        });
        // Another program on the same backend may have namespaces that this one cannot manage.
        let listed = sums.into_iter().filter_map(|(stored, (refusals, plain))| {
            let namespace = stored.split_once('_')?.0;
            let client = self.listed_client(namespace, &stored).ok()?;
            let key = plain.filter(|it| !it.is_empty()).unwrap_or_else(|| client.key());
            Some(LimitedClient { namespace: namespace.into(), key, refusals, client })
        });
        Ok(listed.take(LISTED).collect())
    }
}
