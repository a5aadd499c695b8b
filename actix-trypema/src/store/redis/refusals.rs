//! What Redis last said of the clients that it refused, or that have limits of their own. It keeps a
//! flood off Redis, and those clients limited while Redis fails.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::fast::RandomState;
use lru::LruCache;

use super::script::{ScriptAnswer, ScriptPolicy};
use crate::{
    key::StoredKey,
    limit::{Decision, Quotas, Refusal},
    store::{
        counter::{Charge, Limits},
        stripes::{STRIPES, Stripes},
    },
};

/// Of one namespace. Past it, those seen least recently are forgotten.
const MAX_CLIENTS: usize = 65_536;
/// How long a refusal is repeated while Redis is up, and so how soon a reset elsewhere is noticed.
const FRESH_FOR: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Refusals(Stripes<Stripe>);

struct Stripe(LruCache<StoredKey, Known, RandomState>);

impl Default for Stripe {
    fn default() -> Self {
        Self(LruCache::unbounded_with_hasher(RandomState::default()))
    }
}

struct Known {
    policy: Arc<ScriptPolicy>,
    limits: Limits,
    cost: u64,
    answer: ScriptAnswer,
    /// Redis answered between these. What ends is timed from the first, and waits from the second.
    asked: Instant,
    answered: Instant,
    /// What was shed here, and has yet to be added to the load that Redis has seen.
    shed: u64,
}

pub(super) enum Lookup {
    Repeat(Decision),
    /// Ask Redis, after telling it of this cost that was shed in this window, if any.
    Ask(Option<(usize, u64)>),
}

impl Refusals {
    /// Repeats a refusal, if Redis is sure to give the same.
    pub fn look_up(&self, policy: &ScriptPolicy, charge: &Charge) -> Lookup {
        let mut stripe = self.0.lock(&charge.key);
        let Some(known) = stripe.0.get_mut(&charge.key).filter(|known| known.is_for(policy)) else {
            return Lookup::Ask(None);
        };
        let now = Instant::now();
        let Some(refusal) = known.answer.refusal else { return Lookup::Ask(None) };
        let same_wait = known.cost..=refusal.remaining_after_waiting.unwrap_or(known.cost);
        let is_same = known.limits == charge.limits
            && known.policy.plan.rates == policy.plan.rates
            && same_wait.contains(&charge.cost);
        if now < known.asked + FRESH_FOR && is_same && known.is_refused(now) {
            if known.answer.factor.is_some() && policy.hard_limit_factor > 1.0 {
                known.shed = known.shed.saturating_add(charge.cost);
            }
            return Lookup::Repeat(known.repeat(known.answer.quotas.clone(), refusal, now));
        }
        let shed = std::mem::take(&mut known.shed).min(crate::limit::MAX_COUNT);
        Lookup::Ask((shed > 0).then_some((refusal.quota, shed)))
    }

    /// For a charge that Redis did not decide: gives `quotas` the client's own limits, and returns
    /// a refusal if the client's wait has not ended.
    pub fn recall(
        &self,
        policy: &ScriptPolicy,
        charge: &Charge,
        quotas: &mut Quotas,
    ) -> Option<Decision> {
        let mut stripe = self.0.lock(&charge.key);
        let known = stripe.0.get(&charge.key).filter(|known| known.is_for(policy))?;
        let mut standing = known.answer.quotas.clone();
        for (quota, last) in quotas.iter_mut().zip(&mut standing) {
            if last.is_overridden {
                (quota.limit, quota.is_overridden) = (last.limit, true);
            }
            last.limit = quota.limit;
        }
        let (now, refusal) = (Instant::now(), known.answer.refusal?);
        let is_blocked = policy.plan.block_for.is_some()
            && refusal.blocked_for.is_some_and(|left| now < known.asked + left);
        let is_over =
            standing.iter().any(|quota| quota.is_rate() && !quota.has_room_for(charge.cost));
        (is_blocked || (is_over && known.is_refused(now)))
            .then(|| known.repeat(standing, refusal, now))
    }

    pub fn learn(
        &self,
        policy: &Arc<ScriptPolicy>,
        charge: &Charge,
        answer: &ScriptAnswer,
        asked: Instant,
    ) {
        let Stripe(clients) = &mut *self.0.lock(&charge.key);
        // Answers are handed to several threads, so an earlier one can come second.
        let is_later = |known: &Known| {
            (known.answer.time, known.answer.refusal.is_some())
                > (answer.time, answer.refusal.is_some())
        };
        if clients
            .peek(&charge.key)
            .is_some_and(|known| known.asked + FRESH_FOR > asked && is_later(known))
        {
            return;
        }
        if answer.refusal.is_none() && !answer.quotas.iter().any(|quota| quota.is_overridden) {
            clients.pop(&charge.key);
            return;
        }
        let (policy, limits, answer) = (Arc::clone(policy), charge.limits.clone(), answer.clone());
        let (cost, answered) = (charge.cost, Instant::now());
        clients.put(charge.key, Known { policy, limits, cost, answer, asked, answered, shed: 0 });
        if clients.len() > MAX_CLIENTS / STRIPES {
            clients.pop_lru();
        }
    }

    /// Notes that the client may have more room than Redis last said.
    pub fn invalidate(&self, key: &StoredKey) {
        if let Some(known) = self.0.lock(key).0.peek_mut(key) {
            known.answer.refusal = None;
        }
    }

    pub fn sweep(&self) {
        let now = Instant::now();
        for mut stripe in self.0.each() {
            stripe.0.retain(|_, known| {
                known.is_refused(now) || known.answer.quotas.iter().any(|quota| quota.is_overridden)
            });
            if stripe.0.is_empty() {
                *stripe = Stripe::default();
            }
        }
    }
}

impl Known {
    /// Limiters that share a namespace may differ in windows, strategy or blocking.
    fn is_for(&self, policy: &ScriptPolicy) -> bool {
        let (ours, theirs) = (&self.policy.plan, &policy.plan);
        (ours.strategy, ours.block_for) == (theirs.strategy, theirs.block_for)
            && ours.rates.iter().map(|it| it.window).eq(theirs.rates.iter().map(|it| it.window))
    }

    /// Whether only a reset or a changed limit can have ended the refusal.
    fn is_refused(&self, now: Instant) -> bool {
        let Some(refusal) = self.answer.refusal.filter(|it| !it.is_provisional) else {
            return false;
        };
        let lasts = match (refusal.wait, self.answer.factor) {
            (Some(wait), _) => wait,
            (None, Some(1.0)) => self.answer.quotas[refusal.quota].frees_in.unwrap_or_default(),
            (None, Some(_)) => Duration::ZERO,
            (None, None) => self.answer.quotas[refusal.quota].window.length(),
        };
        now < self.asked + lasts
    }

    fn repeat(&self, mut quotas: Quotas, refusal: Refusal, now: Instant) -> Decision {
        let left = |time: Option<Duration>| time.map(|it| it.saturating_sub(now - self.answered));
        quotas.iter_mut().for_each(|quota| quota.frees_in = left(quota.frees_in));
        let (wait, blocked_for) = (left(refusal.wait), left(refusal.blocked_for));
        let decision = Decision::refused(quotas, Refusal { wait, blocked_for, ..refusal });
        Decision { factor: self.answer.factor, ..decision }
    }
}
