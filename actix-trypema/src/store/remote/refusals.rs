//! What the store last said of the clients that it refused, or that have limits of their own. It keeps a
//! flood off the store, and those clients limited while the store fails.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use super::{order::Order, recent::RecentMap};
use crate::{
    clock::{Nanos, nanos},
    key::StoredKey,
    limit::{MAX_COUNT, Rule},
    record::{Action, Operation, Outcome, Quota, Refusal, Terms, Verdict},
    store::settings::Settings,
    sync::lock,
};

/// Of one namespace, unless `max_clients` is lower. Past it, those seen least recently are forgotten.
const MAX_CLIENTS: usize = 65_536;
/// How long a refusal is repeated while the store is up, and so how soon a reset elsewhere is noticed.
const FRESH_FOR: Duration = Duration::from_secs(1);

/// One namespace's.
pub(super) struct Refusals {
    clients: Mutex<RecentMap<StoredKey, Known>>,
    /// Whether shed requests raise the share that is shed, so that the store must be told of them.
    is_gradual: bool,
}

struct Known {
    order: Order,
    outcome: Outcome,
    /// On the clock of the client's record.
    time: Nanos,
    /// The store answered between these. What ends is timed from the first, and waits from the second.
    asked: Instant,
    answered: Instant,
    /// What was shed here, and has yet to be added to the load that the store has seen.
    shed: u64,
}

impl Refusals {
    pub fn new(settings: &Settings) -> Self {
        let max_clients = settings.max_clients.map_or(MAX_CLIENTS, |max| max.min(MAX_CLIENTS));
        Self {
            clients: Mutex::new(RecentMap::new(max_clients)),
            is_gradual: settings.hard_limit_factor.as_multiplier() > 1.0,
        }
    }

    /// Refuses the spend, if the store is sure to do the same. If the store must be asked, this may
    /// return an order to send first.
    pub fn repeat(&self, operation: &mut Operation<'_>) -> Option<Order> {
        let mut clients = lock(&self.clients);
        let known =
            clients.get(operation.key).filter(|it| it.is_like(operation.terms, operation.rules))?;
        let (now, refusal) = (Instant::now(), *known.outcome.refusal()?);
        let (cost, last_cost) = (operation.action.spend()?.cost, known.order.cost());
        let is_same = (last_cost..=refusal.remaining_after_waiting.unwrap_or(last_cost))
            .contains(&cost)
            && *known.order.rules == *operation.rules
            && known.order.priors == operation.priors;
        if now < known.asked + FRESH_FOR && is_same && known.is_refused(now) {
            if known.outcome.factor().is_some() && self.is_gradual {
                known.shed = known.shed.saturating_add(cost);
            }
            operation.outcome.details.clone_from(&known.outcome.details);
            known.refuse_again(operation.outcome, refusal, now);
            return None;
        }
        let cost = std::mem::take(&mut known.shed).min(MAX_COUNT);
        (cost > 0)
            .then(|| known.order.followed_by(Action::AddShedLoad { rule: refusal.quota, cost }))
    }

    /// For a spend that the store did not decide: gives its quotas the client's own limits, and refuses
    /// it if the client's wait has not ended.
    pub fn recall(&self, order: &Order, outcome: &mut Outcome) {
        let mut clients = lock(&self.clients);
        let Some(known) = clients.get(&order.key) else { return };
        let (last, details) = (known.outcome.quotas(), outcome.details_mut());
        for own in last.iter().filter(|quota| quota.is_overridden) {
            let same = details
                .quotas
                .iter_mut()
                .find(|it| it.rule.kind.seconds() == own.rule.kind.seconds());
            same.into_iter().zip(own.limit()).for_each(|(quota, limit)| quota.set_override(limit));
            if own.limit() == Some(0) {
                details.apply_zero_override();
            }
        }
        let is_like = known.is_like(&order.terms, &order.rules);
        let Some(&refusal) = known.outcome.refusal().filter(|_| is_like) else { return };
        let now = Instant::now();
        let is_blocked = refusal.blocked_for.is_some_and(|left| now < known.asked + left);
        let as_last = |(quota, last): (&Quota, &Quota)| Quota {
            used: last.used,
            frees_in: last.frees_in,
            balance: last.balance,
            ..*quota
        };
        let quotas: smallvec::SmallVec<_> = details.quotas.iter().zip(last).map(as_last).collect();
        let is_over =
            quotas.iter().any(|quota: &Quota| quota.is_rate() && !quota.has_room_for(order.cost()));
        if is_blocked || (is_over && known.is_refused(now)) {
            details.quotas = quotas;
            details.factor = known.outcome.factor();
            known.refuse_again(outcome, refusal, now);
        }
    }

    /// `time` is the record's when the store decided the order.
    pub fn learn(&self, order: &Order, outcome: &Outcome, time: Nanos, asked: Instant) {
        let clients = &mut *lock(&self.clients);
        let is_refused =
            matches!(order.action, Action::Spend(_) | Action::Block(_)) && outcome.is_refused();
        // Answers are handed to several threads, so an earlier one can come second.
        let is_later = |known: &Known| {
            order.action.spend().is_some()
                && known.asked + FRESH_FOR > asked
                && (known.time, known.outcome.is_refused()) > (time, is_refused)
        };
        if clients.get(&order.key).is_some_and(|known| is_later(known)) {
            return;
        }
        if !is_refused && !has_override(outcome) {
            clients.remove(&order.key);
            return;
        }
        let verdict = if is_refused { Verdict::Refused } else { Verdict::Admitted };
        let outcome = Outcome { verdict, ..outcome.clone() };
        let known =
            Known { order: order.clone(), outcome, time, asked, answered: Instant::now(), shed: 0 };
        clients.insert(order.key, known);
    }

    /// Notes that the client may have more room than the store last said.
    pub fn invalidate(&self, key: &StoredKey) {
        if let Some(known) = lock(&self.clients).get(key) {
            known.outcome.verdict = Verdict::Admitted;
        }
    }

    pub fn sweep(&self) {
        let now = Instant::now();
        lock(&self.clients).retain(|known| known.is_refused(now) || has_override(&known.outcome));
    }
}

fn has_override(outcome: &Outcome) -> bool {
    outcome.quotas().iter().any(|quota| quota.is_overridden)
}

impl Known {
    /// Limiters that share a namespace may differ in windows, strategy or blocking.
    fn is_like(&self, terms: &Terms, rules: &[Rule]) -> bool {
        let ours = &self.order;
        (ours.terms.strategy, ours.terms.block_for) == (terms.strategy, terms.block_for)
            && ours.rules.iter().map(|it| it.kind).eq(rules.iter().map(|it| it.kind))
    }

    /// Whether only a reset or a changed limit can have ended the refusal.
    fn is_refused(&self, now: Instant) -> bool {
        let Some(refusal) = self.outcome.refusal().filter(|it| !it.is_provisional) else {
            return false;
        };
        let quota = &self.outcome.quotas()[refusal.quota];
        let lasts = match (refusal.wait, self.outcome.factor()) {
            (Some(wait), _) => wait,
            (None, Some(1.0)) => quota.frees_in().unwrap_or_default(),
            (None, Some(_)) => Duration::ZERO,
            (None, None) => quota.rule.kind.length(),
        };
        now < self.asked + lasts
    }

    /// For an outcome that has the last one's quotas.
    fn refuse_again(&self, outcome: &mut Outcome, refusal: Refusal, now: Instant) {
        let age = now - self.answered;
        let details = outcome.details_mut();
        details.is_read = false;
        for quota in &mut details.quotas {
            quota.frees_in = quota.frees_in.saturating_sub(nanos(age));
        }
        let left = |time: Option<Duration>| time.map(|time| time.saturating_sub(age));
        outcome.refuse(Refusal {
            wait: left(refusal.wait),
            blocked_for: left(refusal.blocked_for),
            starts_block: false,
            ..refusal
        });
    }
}
