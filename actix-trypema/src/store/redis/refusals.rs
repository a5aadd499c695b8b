//! What Redis last said of the clients that it refused, or that have limits of their own. It keeps a
//! flood off Redis, and those clients limited while Redis fails.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use foldhash::fast::RandomState;
use lru::LruCache;

use super::script::Errand;
use crate::{
    clock::nanos,
    key::StoredKey,
    limit::MAX_COUNT,
    store::{
        decision::{Decision, Quota, Refusal},
        operation::{Action, Operation},
        settings::Settings,
    },
    sync::lock,
};

/// Of one namespace, unless `max_clients` is lower. Past it, those seen least recently are forgotten.
const MAX_CLIENTS: usize = 65_536;
/// How long a refusal is repeated while Redis is up, and so how soon a reset elsewhere is noticed.
const FRESH_FOR: Duration = Duration::from_secs(1);

/// One namespace's.
pub(super) struct Refusals {
    clients: Mutex<LruCache<StoredKey, Known, RandomState>>,
    max_clients: usize,
    /// Whether shed requests raise the share that is shed, so that Redis must be told of them.
    is_gradual: bool,
}

struct Known {
    /// With Redis's decision.
    operation: Operation,
    /// In microseconds, on the clock of the client's record.
    time: u64,
    /// Redis answered between these. What ends is timed from the first, and waits from the second.
    asked: Instant,
    answered: Instant,
    /// What was shed here, and has yet to be added to the load that Redis has seen.
    shed: u64,
}

impl Refusals {
    pub fn new(settings: &Settings) -> Self {
        Self {
            clients: Mutex::new(LruCache::unbounded_with_hasher(RandomState::default())),
            max_clients: settings.max_clients.map_or(MAX_CLIENTS, |max| max.min(MAX_CLIENTS)),
            is_gradual: settings.hard_limit_factor.as_multiplier() > 1.0,
        }
    }

    /// Refuses the spend, if Redis is sure to do the same. If Redis must be asked, this may return an
    /// errand to send first.
    pub fn repeat(&self, operation: &mut Operation) -> Option<Errand> {
        let mut clients = lock(&self.clients);
        let known = clients.get_mut(&operation.key).filter(|known| known.is_like(operation))?;
        let (now, last) = (Instant::now(), &known.operation.decision);
        let (cost, refusal) = (operation.cost(), *last.refusal()?);
        let same_wait = known.operation.cost()
            ..=refusal.remaining_after_waiting.unwrap_or(known.operation.cost());
        let asks = |quota: &Quota| (quota.rule, quota.paid);
        let is_same = same_wait.contains(&cost)
            && last.quotas.iter().map(asks).eq(operation.decision.quotas.iter().map(asks));
        if now < known.asked + FRESH_FOR && is_same && known.is_refused(now) {
            if last.factor.is_some() && self.is_gradual {
                known.shed = known.shed.saturating_add(cost);
            }
            known.refuse_again(&mut operation.decision, refusal, now);
            return None;
        }
        let cost = std::mem::take(&mut known.shed).min(MAX_COUNT);
        (cost > 0).then_some(Errand::AddShedLoad { quota: refusal.quota, cost })
    }

    /// For a spend that Redis did not decide: gives it the client's own limits, and refuses it if the
    /// client's wait has not ended.
    pub fn recall(&self, operation: &mut Operation) {
        let mut clients = lock(&self.clients);
        let Some(known) = clients.get(&operation.key) else { return };
        let (last, cost) = (&known.operation.decision, operation.cost());
        for quota in &mut operation.decision.quotas {
            let same =
                last.quotas.iter().find(|it| it.rule.kind.seconds() == quota.rule.kind.seconds());
            quota.own_limit = same.and_then(|it| it.own_limit);
        }
        if last.quotas.iter().any(|quota| quota.own_limit == Some(0)) {
            operation.decision.apply_zero_override();
        }
        let Some(&refusal) = last.refusal().filter(|_| known.is_like(operation)) else { return };
        let now = Instant::now();
        let is_blocked = refusal.blocked_for.is_some_and(|left| now < known.asked + left);
        let is_full = |(quota, last): (&Quota, &Quota)| {
            quota.is_rate() && !Quota { used: last.used, ..*quota }.has_room_for(cost)
        };
        let is_over = operation.decision.quotas.iter().zip(&last.quotas).any(is_full);
        if is_blocked || (is_over && known.is_refused(now)) {
            known.refuse_again(&mut operation.decision, refusal, now);
        }
    }

    /// `time` is the record's when Redis decided the operation.
    pub fn learn(&self, operation: &Operation, time: u64, asked: Instant) {
        let clients = &mut *lock(&self.clients);
        let is_refused = matches!(operation.action, Action::Spend(_) | Action::Block(_))
            && operation.decision.refusal().is_some();
        // Answers are handed to several threads, so an earlier one can come second.
        let is_later = |known: &Known| {
            let was_refused = known.operation.decision.refusal().is_some();
            operation.spend().is_some()
                && known.asked + FRESH_FOR > asked
                && (known.time, was_refused) > (time, is_refused)
        };
        if clients.peek(&operation.key).is_some_and(is_later) {
            return;
        }
        if !is_refused && !has_override(operation) {
            clients.pop(&operation.key);
            return;
        }
        let mut known =
            Known { operation: operation.clone(), time, asked, answered: Instant::now(), shed: 0 };
        if !is_refused {
            known.forget_refusal();
        }
        clients.put(operation.key, known);
        if clients.len() > self.max_clients {
            clients.pop_lru();
        }
    }

    /// Notes that the client may have more room than Redis last said.
    pub fn invalidate(&self, key: &StoredKey) {
        if let Some(known) = lock(&self.clients).peek_mut(key) {
            known.forget_refusal();
        }
    }

    pub fn sweep(&self) {
        let (mut clients, now) = (lock(&self.clients), Instant::now());
        if !clients.is_empty() {
            clients.retain(|_, known| known.is_refused(now) || has_override(&known.operation));
            if clients.is_empty() {
                // This frees the table that a flood has grown.
                *clients = LruCache::unbounded_with_hasher(RandomState::default());
            }
        }
    }
}

fn has_override(operation: &Operation) -> bool {
    operation.decision.quotas.iter().any(|quota| quota.own_limit.is_some())
}

impl Known {
    /// Limiters that share a namespace may differ in windows, strategy or blocking.
    fn is_like(&self, operation: &Operation) -> bool {
        let (ours, theirs) = (&self.operation, operation);
        let kind = |quota: &Quota| quota.rule.kind;
        (ours.terms.strategy, ours.terms.block_for)
            == (theirs.terms.strategy, theirs.terms.block_for)
            && ours.decision.quotas.iter().map(kind).eq(theirs.decision.quotas.iter().map(kind))
    }

    /// Whether only a reset or a changed limit can have ended the refusal.
    fn is_refused(&self, now: Instant) -> bool {
        let decision = &self.operation.decision;
        let Some(refusal) = decision.refusal().filter(|it| !it.is_provisional) else {
            return false;
        };
        let quota = &decision.quotas[refusal.quota];
        let lasts = match (refusal.wait, decision.factor) {
            (Some(wait), _) => wait,
            (None, Some(1.0)) => quota.frees_in().unwrap_or_default(),
            (None, Some(_)) => Duration::ZERO,
            (None, None) => quota.rule.kind.length(),
        };
        now < self.asked + lasts
    }

    fn forget_refusal(&mut self) {
        self.operation.decision.verdict = crate::store::Verdict::Admitted;
    }

    fn refuse_again(&self, decision: &mut Decision, refusal: Refusal, now: Instant) {
        let (last, age) = (&self.operation.decision, now - self.answered);
        for (quota, last) in decision.quotas.iter_mut().zip(&last.quotas) {
            (quota.own_limit, quota.used) = (last.own_limit, last.used);
            quota.frees_in = last.frees_in.saturating_sub(nanos(age));
        }
        let left = |time: Option<Duration>| time.map(|time| time.saturating_sub(age));
        decision.factor = last.factor;
        decision.refuse(Refusal {
            wait: left(refusal.wait),
            blocked_for: left(refusal.blocked_for),
            starts_block: false,
            ..refusal
        });
    }
}
