//! A decision over all of a limiter's windows. `decide.lua` makes the same one in Redis.

use std::{
    any::Any,
    future::ready,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use super::{
    clients::{Block, Clients, Hold, Namespace},
    window::LocalWindow,
};
use crate::{
    key::{KeyText, StoredKey},
    limit::{Decision, MAX_COUNT, Quota, Quotas, Refusal, Reply, Reservation, Strategy, Verdict},
    store::{
        ceiling::Tracked,
        counter::{Answer, Charge, Command, Counter, Plan},
    },
};

pub(super) struct LocalCounter {
    this: Weak<Self>,
    plan: Plan,
    lifetime: Duration,
    stem: KeyText,
    windows: Vec<LocalWindow>,
    namespace: Arc<Namespace>,
    /// Other workers find the backend only while something holds it.
    _backend: Arc<dyn Any + Send + Sync>,
}

/// One client, with its stripe locked.
struct Locked<'a> {
    windows: &'a [LocalWindow],
    clients: &'a mut Clients,
    key: &'a StoredKey,
    text: &'a str,
}

impl LocalCounter {
    pub fn new(
        plan: Plan,
        windows: Vec<LocalWindow>,
        namespace: Arc<Namespace>,
        backend: Arc<dyn Any + Send + Sync>,
    ) -> Arc<Self> {
        let (stem, lifetime) = (KeyText::stem(&plan.namespace), plan.lifetime());
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            plan,
            stem,
            windows,
            namespace,
            lifetime,
            _backend: backend,
        })
    }

    #[inline]
    fn with<T>(&self, key: &StoredKey, action: impl FnOnce(Locked<'_>) -> T) -> T {
        let (text, clients) = (self.stem.with(key), &mut *self.namespace.stripes.lock(key));
        action(Locked { windows: &self.windows, clients, key, text: text.as_str() })
    }

    fn reserve(&self, key: StoredKey, hold: Hold) -> Option<Box<Reservation>> {
        let this = self.this.upgrade()?;
        Some(Box::new(Reservation::new(hold.cost, move |cost| {
            this.with(&key, |mut client| client.settle(this.plan.quotas(&[]), hold, cost));
            Box::pin(ready(Ok(())))
        })))
    }
}

impl Counter for LocalCounter {
    fn decide(&self, charge: &Charge) -> Answer {
        let (plan, cost) = (&self.plan, charge.cost);
        let mut decision = Decision::admitted(plan.quotas(&charge.limits));
        decision.is_shared = self.namespace.ceiling.track(&charge.key, self.lifetime)
            == Tracked::No
            && !self.with(&charge.key, |mut client| client.is_known(plan));
        let key = if decision.is_shared { charge.key.shared() } else { charge.key };
        self.with(&key, |mut client| {
            client.read(&mut decision.quotas);
            let fits = decision.quotas.iter().all(|quota| quota.used + cost <= quota.capacity());
            let mut charged = None;
            if !fits || plan.block_for.is_some() {
                charged = client.examine(plan, &mut decision, cost);
            }
            if decision.admits() {
                if charge.is_held {
                    let hold = Hold { since: Instant::now(), cost };
                    client.clients.hold(key, hold);
                    decision.reservation = self.reserve(key, hold);
                }
                for (index, quota) in decision.quotas.iter_mut().enumerate() {
                    if !charge.is_held && charged != Some(index) && cost > 0 {
                        self.windows[index].add(client.text, quota, cost);
                    }
                    quota.used += cost;
                }
            }
            if charge.wants_reset {
                client.read_resets(&mut decision.quotas);
            }
        });
        Answer::Ready(decision)
    }

    fn manage(&self, key: StoredKey, command: Command) -> Reply<Decision> {
        let mut decision = Decision::admitted(self.plan.quotas(&[]));
        self.with(&key, |client| {
            match command {
                Command::Read => {}
                Command::Reset => {
                    client.clients.reset(&key);
                    self.windows.iter().for_each(|window| window.forget(client.text));
                }
                Command::Override { window, limit } => {
                    client.clients.set_override(key, window, Some(limit));
                }
                Command::ClearOverrides => {
                    for rate in &self.plan.rates {
                        client.clients.set_override(key, rate.window, None);
                    }
                }
            }
            client.read(&mut decision.quotas);
            client.read_resets(&mut decision.quotas);
            let now = Instant::now();
            if let Some(block) = client.clients.block(&key, now).filter(|block| now < block.ends) {
                decision.verdict = Verdict::Refused(extend(Refusal::default(), block, now).into());
            }
        });
        Box::pin(ready(Ok(decision)))
    }
}

impl Locked<'_> {
    #[inline]
    fn read(&self, quotas: &mut [Quota]) {
        for (window, quota) in self.windows.iter().zip(quotas) {
            self.clients.apply_override(self.key, quota);
            quota.used = window.used(self.text) + self.clients.held(self.key, quota.window);
        }
    }

    fn is_known(&mut self, plan: &Plan) -> bool {
        let mut quotas = plan.quotas(&[]);
        self.read(&mut quotas);
        quotas.iter().any(|quota| quota.used > 0 || quota.is_overridden)
            || self.clients.block(self.key, Instant::now()).is_some()
    }

    fn read_resets(&self, quotas: &mut [Quota]) {
        for (window, quota) in self.windows.iter().zip(quotas).filter(|(_, quota)| quota.used > 0) {
            let oldest = window.oldest(self.text, quota).filter(|(_, cost)| *cost > 0);
            quota.frees_in = Some(oldest.map_or(quota.window.length(), |(wait, _)| wait));
        }
    }

    /// Decides a cost that does not fit, or whose client may be blocked. Returns the window that
    /// has already counted it, if one has.
    #[inline(never)]
    fn examine(&mut self, plan: &Plan, decision: &mut Decision, cost: u64) -> Option<usize> {
        let now = Instant::now();
        let block = plan.block_for.and_then(|_| self.clients.block(self.key, now));
        let quotas = &decision.quotas;
        if let Some(quota) = quotas.iter().position(|quota| cost > quota.capacity()) {
            decision.verdict = Verdict::Refused(Box::new(Refusal { quota, ..Refusal::default() }));
            return None;
        }

        let is_blocked = block.is_some_and(|block| now < block.ends);
        let refusal = match plan.strategy {
            Strategy::Absolute => self.wait(quotas, cost),
            Strategy::Suppressed if is_blocked => None,
            Strategy::Suppressed => {
                let quota = self.shedding_window(quotas, cost)?;
                let is_admitted;
                (is_admitted, decision.factor) =
                    self.windows[quota].offer(self.text, &quotas[quota], cost);
                if is_admitted {
                    return Some(quota);
                }
                Some(Refusal { quota, ..Refusal::default() })
            }
        };
        let refusal = match (refusal, block, plan.block_for) {
            (refusal, Some(block), _) if is_blocked => {
                extend(refusal.unwrap_or_default(), block, now)
            }
            (Some(refusal), None, Some(length)) if !refusal.is_provisional => {
                // Suppression names no wait, but a whole window without admissions always ends it.
                let wait = refusal.wait.unwrap_or(quotas[refusal.quota].window.length());
                let block = Block { ends: now + length, wait_ends: now + wait.max(length) };
                self.clients.start_block(*self.key, block);
                extend(refusal, block, now)
            }
            (refusal, ..) => refusal?,
        };
        decision.verdict = Verdict::Refused(Box::new(refusal));
        None
    }

    /// The refusal of the absolute strategy, if any window is too full.
    fn wait(&self, quotas: &[Quota], cost: u64) -> Option<Refusal> {
        let mut longest: Option<(bool, Duration, usize)> = None;
        let mut least_room = MAX_COUNT;
        for (index, (window, quota)) in self.windows.iter().zip(quotas).enumerate() {
            let mut room = quota.remaining();
            if quota.used + cost > quota.capacity() {
                let settled = quota.used.saturating_sub(self.clients.held(self.key, quota.window));
                let is_settled = settled + cost > quota.capacity();
                let oldest = window.oldest(self.text, quota);
                let after_oldest = oldest.map(|(wait, freed)| {
                    (wait, (quota.capacity() + freed).saturating_sub(quota.used))
                });
                let wait;
                (wait, room) = match after_oldest.filter(|(_, room)| *room >= cost) {
                    _ if !is_settled => (Refusal::SHORT_WAIT, cost),
                    Some(enough) => enough,
                    None => (quota.window.length(), quota.capacity()),
                };
                longest = longest.max(Some((is_settled, wait, index)));
            }
            least_room = least_room.min(room);
        }
        longest.map(|(is_settled, wait, quota)| Refusal {
            quota,
            wait: Some(wait),
            remaining_after_waiting: Some(least_room),
            blocked_for: None,
            is_provisional: !is_settled,
        })
    }

    /// One window decides for all, so that a shed request spends none: the longest that is past its
    /// hard limit, or else the longest that is past its limit, which sheds the most.
    fn shedding_window(&self, quotas: &[Quota], cost: u64) -> Option<usize> {
        let mut windows = self.windows.iter().zip(quotas);
        (windows.rposition(|(window, quota)| quota.used + cost > window.hard_limit(quota)))
            .or_else(|| quotas.iter().rposition(|quota| quota.used + cost > quota.capacity()))
    }

    /// Counts the final cost from now. A window that the hold has already left gets only the excess.
    fn settle(&mut self, mut quotas: Quotas, hold: Hold, cost: u64) {
        self.clients.release(self.key, hold);
        if cost == 0 {
            return;
        }
        self.read(&mut quotas);
        let now = Instant::now();
        for (window, quota) in self.windows.iter().zip(&quotas) {
            let paid = if hold.is_in(quota.window, now) { 0 } else { hold.cost };
            let due = cost.min(MAX_COUNT).saturating_sub(paid);
            if due > 0 && quota.used < 3 * MAX_COUNT {
                window.add(self.text, quota, due);
            }
        }
    }
}

fn extend(refusal: Refusal, block: Block, now: Instant) -> Refusal {
    Refusal {
        wait: refusal.wait.max(Some(block.wait_ends - now)),
        blocked_for: Some(block.ends - now),
        is_provisional: false,
        ..refusal
    }
}
