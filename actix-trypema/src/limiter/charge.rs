//! A cost that has become final, as the registry's `on_charge` is told it.

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock},
};

use smallvec::SmallVec;

use crate::{
    key::{Namespace, StoredKey},
    record::Quota,
};

pub type Hook = Arc<dyn Fn(&Charge) + Send + Sync>;

/// A final cost, as [`on_charge`](crate::RegistryBuilder::on_charge) is told it. Clone it to hand it on.
///
/// ```
/// fn warn(charge: &actix_trypema::Charge) {
///     if charge.crossed(0.8) {
///         println!("{} has used 80% of its {}", charge.key(), charge.namespace());
///     }
/// }
/// ```
#[derive(Clone)]
pub struct Charge {
    namespace: Namespace,
    client: StoredKey,
    /// An address is spelt out only if it is asked for.
    key: OnceLock<Box<str>>,
    cost: u64,
    steps: SmallVec<[Step; 2]>,
}

/// What a charge did to the final costs in one calendar window.
#[derive(Clone, Copy)]
struct Step {
    limit: u64,
    before: u64,
    after: u64,
}

impl Charge {
    /// The namespace that it was charged in.
    #[must_use]
    pub fn namespace(&self) -> &str {
        self.namespace.name()
    }

    /// The client's plain key, as [`Registry::client`](crate::Registry::client) takes it. Under
    /// `key = bearer` that is the token itself, so do not log it.
    #[must_use]
    pub fn key(&self) -> &str {
        self.key.get_or_init(|| match self.client.address() {
            Some(address) => address.to_string().into(),
            None => self.namespace.key_text(&self.client).as_str().into(),
        })
    }

    /// The cost, which is above 0.
    #[must_use]
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// Whether this is the charge that took a calendar window's final costs to that share of its limit,
    /// such as 0.8. Credit does not raise that limit. It is `false` if the backend failed to answer.
    #[must_use]
    #[expect(clippy::cast_precision_loss, reason = "counts are below 2^53")]
    pub fn crossed(&self, share: f64) -> bool {
        self.steps.iter().any(|step| {
            // 7 of 100 is exactly the float 0.07, where 0.07 times 100 is above 7.
            let share_of = |used| used as f64 / step.limit as f64;
            share_of(step.before) < share && share <= share_of(step.after)
        })
    }

    #[inline]
    pub(super) fn new(
        namespace: Namespace,
        client: StoredKey,
        key: Option<Box<str>>,
        cost: u64,
    ) -> Self {
        let key = key.map_or_else(OnceLock::new, OnceLock::from);
        Self { namespace, client, key, cost, steps: SmallVec::new() }
    }

    /// Notes the quotas that the store told after it. `added` is what it made final under one.
    pub(super) fn note_quotas(&mut self, quotas: &[Quota], added: impl Fn(&Quota) -> u64) {
        for quota in quotas.iter().filter(|quota| quota.rule.kind.is_calendar()) {
            self.note_window(quota, quota.used.saturating_sub(quota.balance.held), added(quota));
        }
    }

    /// Notes that it has brought a calendar window's final costs to `after`.
    #[inline]
    pub(super) fn note_window(&mut self, quota: &Quota, after: u64, added: u64) {
        if let Some(limit @ 1..) = quota.limit() {
            self.steps.push(Step { limit, before: after.saturating_sub(added), after });
        }
    }

    pub(super) fn report(&self, hooks: &[Hook]) {
        for hook in hooks {
            if catch_unwind(AssertUnwindSafe(|| hook(self))).is_err() {
                tracing::error!(
                    namespace = self.namespace(),
                    key = self.namespace.key_text(&self.client).as_str(),
                    cost = self.cost,
                    "`on_charge` panicked, so it may have missed this charge"
                );
            }
        }
    }
}

/// It leaves out the plain key, which may be a token.
impl fmt::Debug for Charge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Charge")
            .field("client", &self.namespace.key_text(&self.client).as_str())
            .field("cost", &self.cost)
            .finish_non_exhaustive()
    }
}
