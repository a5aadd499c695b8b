//! Whom all instances have refused in the last ten minutes.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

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

/// The refusals of the last ten minutes, summed over the instances that share the `"default"` backend. Bans
/// and failures of a backend do not count.
///
/// ```
/// async fn try_out(registry: &actix_trypema::Registry) -> Result<(), actix_trypema::FleetError> {
///     for client in registry.refusals().await?.in_shadow {
///         println!("{} would have been refused {} times", client.key, client.refusals);
///     }
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Refusals {
    /// The 100 clients that were refused most, most first.
    pub clients: Vec<LimitedClient>,
    /// The same for the requests that shadow mode let through.
    pub in_shadow: Vec<LimitedClient>,
    /// For each namespace that has any.
    pub namespaces: BTreeMap<String, NamespaceRefusals>,
}

/// A namespace's refusals in each of the last ten minutes. The present minute comes last.
///
/// ```
/// fn this_minute(counts: &actix_trypema::NamespaceRefusals) -> u64 {
///     counts.refused[9]
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NamespaceRefusals {
    /// The requests that got 429.
    pub refused: [u64; 10],
    /// Those that would have, but for shadow mode.
    pub in_shadow: [u64; 10],
}

/// By stored key: the refusals, and the plain key if it is shown.
type Sums = HashMap<String, (u64, Option<String>)>;

impl Registry {
    /// The 100 clients that were refused most in the last ten minutes, as [`Refusals::clients`].
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn limited(&self) -> Result<Vec<LimitedClient>, FleetError> {
        Ok(self.refusals().await?.clients)
    }

    /// Who was refused in the last ten minutes, who would have been but for shadow mode, and how many
    /// requests in each minute.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn refusals(&self) -> Result<Refusals, FleetError> {
        let store = self.0.config.default_backend();
        let (elsewhere, counts) = (store.refused_elsewhere().await?, &store.controls().refused);
        let now = *counts.minutes().end();
        let here = counts.minutes().flat_map(|minute| counts.most_refused(minute, usize::MAX));
        let (mut sums, mut namespaces) =
            (<[Sums; 2]>::default(), BTreeMap::<_, NamespaceRefusals>::new());
        for RefusedClient { minute, key, is_shadow, refusals, plain } in here.chain(elsewhere) {
            if key.contains('_') {
                let sum = sums[usize::from(is_shadow)].entry(key).or_default();
                *sum = (sum.0.saturating_add(refusals), sum.1.take().or(plain));
                continue;
            }
            let namespace = namespaces.entry(key).or_default();
            let minutes = if is_shadow { &mut namespace.in_shadow } else { &mut namespace.refused };
            let age = usize::try_from(now.saturating_sub(minute)).unwrap_or(usize::MAX);
            if let Some(count) = minutes.iter_mut().nth_back(age) {
                *count = count.saturating_add(refusals);
            }
        }
        let [clients, in_shadow] = sums.map(|sums| self.most_refused(sums));
        Ok(Refusals { clients, in_shadow, namespaces })
    }

    fn most_refused(&self, sums: Sums) -> Vec<LimitedClient> {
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
        listed.take(LISTED).collect()
    }
}
