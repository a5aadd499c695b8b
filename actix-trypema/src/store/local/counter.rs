//! A decision over all of a limiter's windows. `decide.lua` makes the same one in Redis.

use std::{
    borrow::Cow,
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
    limit::{
        Decision, Lease, MAX_COUNT, Quota, Quotas, Refusal, Reply, Reservation, Strategy, Verdict,
        Window, unix_time,
    },
    store::{
        ceiling::Tracked,
        counter::{Answer, Charge, Command, Counter, Plan},
    },
};

pub(super) struct LocalCounter {
    this: Weak<Self>,
    plan: Plan,
    lifetime: Duration,
    has_calendar: bool,
    stem: KeyText,
    windows: Vec<LocalWindow>,
    namespace: Arc<Namespace>,
}

/// One client, with its stripe locked.
struct Locked<'a> {
    windows: &'a [LocalWindow],
    clients: &'a mut Clients,
    key: &'a StoredKey,
    text: &'a KeyText,
    /// The Unix time, if a window follows the calendar.
    time: Duration,
}

impl LocalCounter {
    pub fn new(plan: Plan, windows: Vec<LocalWindow>, namespace: Arc<Namespace>) -> Arc<Self> {
        let (stem, lifetime) = (KeyText::stem(&plan.namespace), plan.lifetime());
        let has_calendar = plan.rates.iter().any(|rate| rate.window.is_calendar());
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            plan,
            stem,
            windows,
            namespace,
            lifetime,
            has_calendar,
        })
    }

    #[inline]
    fn with<T>(&self, key: &StoredKey, action: impl FnOnce(Locked<'_>) -> T) -> T {
        let (text, clients) = (self.stem.with(key), &mut *self.namespace.stripes.lock(key));
        let time = if self.has_calendar { unix_time() } else { Duration::ZERO };
        action(Locked { windows: &self.windows, clients, key, text: &text, time })
    }

    /// Returns `false`, with nothing decided, if `max_clients` leaves no room for the key.
    fn decide_for(&self, key: StoredKey, charge: &Charge, decision: &mut Decision) -> bool {
        let (plan, cost) = (&self.plan, charge.cost);
        self.with(&key, |mut client| {
            client.read(&mut decision.quotas);
            if !decision.is_shared && !self.track(&mut client, &decision.quotas) {
                return false;
            }
            let fits = decision.quotas.iter().all(|quota| quota.has_room_for(cost));
            let mut charged = None;
            if !fits || plan.block_for.is_some() {
                charged = client.examine(plan, decision, cost);
            }
            if decision.admits() {
                let mut cost = cost;
                if charge.lease > 0 && !decision.is_shared {
                    decision.lease = self.lease(&client, &decision.quotas, charge);
                    cost += decision.lease.as_ref().map_or(0, |lease| lease.amount);
                }
                if charge.is_held {
                    let hold = Hold { since: Instant::now(), cost };
                    client.clients.hold(key, hold);
                    decision.reservation = self.reserve(key, hold);
                }
                for (index, quota) in decision.quotas.iter_mut().enumerate() {
                    match self.windows.get(index) {
                        Some(_) if charge.is_held || charged == Some(index) || cost == 0 => {}
                        Some(window) => window.add(&client.text_in(quota.window), quota, cost),
                        None if quota.limit.is_none() => continue,
                        None => {
                            client.clients.take_slot(key);
                            decision.slot = Some(self.slot(key).into());
                        }
                    }
                    quota.used += quota.demand(cost);
                }
            }
            if charge.wants_reset {
                client.read_resets(&mut decision.quotas);
            }
            true
        })
    }

    /// Whether the client has a budget of its own.
    #[inline]
    fn track(&self, client: &mut Locked<'_>, quotas: &[Quota]) -> bool {
        let ceiling = &self.namespace.ceiling;
        if quotas.iter().any(|quota| quota.used > 0) {
            ceiling.renew(client.key, self.lifetime);
            return true;
        }
        ceiling.track(client.key, self.lifetime) != Tracked::No
            || quotas.iter().any(|quota| quota.is_overridden)
            || client.clients.block(client.key, Instant::now()).is_some()
    }

    fn reserve(&self, key: StoredKey, hold: Hold) -> Option<Box<Reservation>> {
        let this = self.this.upgrade()?;
        Some(Box::new(Reservation::immediate(hold.cost, move |cost| {
            this.with(&key, |mut client| client.settle(this.plan.quotas(&[]), hold, cost));
        })))
    }

    /// What is unspent comes out of the newest bucket. That is the lease's own, since it is given back
    /// before any other charge, and none is granted while a held cost could settle.
    #[inline(never)]
    fn lease(&self, client: &Locked<'_>, quotas: &[Quota], charge: &Charge) -> Option<Box<Lease>> {
        let room = quotas.iter().map(Quota::remaining).min()?.saturating_sub(charge.cost);
        let amount = charge.lease.min(room);
        if amount < charge.cost || client.clients.has_holds(client.key) {
            return None;
        }
        let turn = quotas.iter().filter_map(|quota| client.turns_in(quota.window));
        let lifetime = self.windows.iter().map(|window| window.lease_lifetime).chain(turn).min()?;
        let (this, key, time) = (self.this.upgrade()?, charge.key, client.time);
        let reservation = Reservation::immediate(0, move |spent| {
            if spent < amount {
                this.with(&key, |client| {
                    let client = Locked { time, ..client };
                    for (window, quota) in this.windows.iter().zip(&this.plan.quotas(&[])) {
                        window.take_back(&client.text_in(quota.window), quota, amount - spent);
                    }
                });
            }
        });
        Some(Box::new(Lease { amount, expires: Instant::now() + lifetime, reservation }))
    }

    fn slot(&self, key: StoredKey) -> Reservation {
        let namespace = Arc::clone(&self.namespace);
        Reservation::immediate(1, move |_| {
            namespace.stripes.lock(&key).free_slot(&key);
        })
    }
}

impl Counter for LocalCounter {
    fn decide(&self, charge: &Charge) -> Answer {
        let mut decision = Decision::admitted(self.plan.quotas_for(charge));
        if !self.decide_for(charge.key, charge, &mut decision) {
            decision.is_shared = true;
            self.decide_for(charge.key.shared(), charge, &mut decision);
        }
        Answer::Ready(decision)
    }

    fn manage(&self, key: StoredKey, command: Command) -> Reply<Decision> {
        let mut decision = Decision::admitted(self.plan.quotas(&[]));
        self.with(&key, |client| {
            match command {
                Command::Read => {}
                Command::Reset => {
                    client.clients.reset(&key);
                    for (window, rate) in self.windows.iter().zip(&self.plan.rates) {
                        window.forget(&client.text_in(rate.window));
                    }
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
        if let Some(slots) = quotas.get_mut(self.windows.len()) {
            slots.used = self.clients.slots(self.key);
        }
        for (window, quota) in self.windows.iter().zip(quotas) {
            self.clients.apply_override(self.key, quota);
            quota.used = window.used(&self.text_in(quota.window)) + self.held(quota.window);
            quota.frees_in = self.turns_in(quota.window);
        }
    }

    #[inline]
    fn text_in(&self, window: Window) -> Cow<'_, KeyText> {
        if window.is_calendar() {
            Cow::Owned(self.text.in_period(window.period(self.time.as_secs()).start))
        } else {
            Cow::Borrowed(self.text)
        }
    }

    /// How long until a calendar window starts anew.
    #[inline]
    fn turns_in(&self, window: Window) -> Option<Duration> {
        let end = || Duration::from_secs(window.period(self.time.as_secs()).end);
        window.is_calendar().then(|| end().saturating_sub(self.time))
    }

    /// How far back the window reaches.
    fn reach(&self, window: Window) -> Duration {
        let start = || Duration::from_secs(window.period(self.time.as_secs()).start);
        if window.is_calendar() { self.time.saturating_sub(start()) } else { window.length() }
    }

    #[inline]
    fn held(&self, window: Window) -> u64 {
        self.clients.held(self.key, || self.reach(window))
    }

    fn read_resets(&self, quotas: &mut [Quota]) {
        let windows = self.windows.iter().zip(quotas);
        for (window, quota) in
            windows.filter(|(_, quota)| quota.used > 0 && quota.frees_in.is_none())
        {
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
        if let Some(quota) = quotas.iter().position(|quota| quota.is_too_low_for(cost)) {
            decision.verdict = Verdict::Refused(Box::new(Refusal { quota, ..Refusal::default() }));
            return None;
        }

        let is_blocked = block.is_some_and(|block| now < block.ends);
        let (quotas, slots) = quotas.split_at(self.windows.len());
        let no_slot = slots
            .iter()
            .any(|it| !it.has_room_for(cost))
            .then(|| Refusal::for_want_of_a_slot(quotas.len()));
        let refusal = match plan.strategy {
            Strategy::Absolute => self.wait(quotas, cost).or(no_slot),
            Strategy::Suppressed if is_blocked || no_slot.is_some() => no_slot,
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
            if !quota.has_room_for(cost) {
                let settled = quota.used.saturating_sub(self.held(quota.window));
                let is_settled = settled + cost > quota.capacity();
                let oldest = window.oldest(self.text, quota);
                let after_oldest = oldest.map(|(wait, freed)| {
                    (wait, (quota.capacity() + freed).saturating_sub(quota.used))
                });
                let wait;
                (wait, room) = match after_oldest.filter(|(_, room)| *room >= cost) {
                    _ if !is_settled => (Refusal::SHORT_WAIT, cost),
                    Some(enough) => enough,
                    None => (
                        self.turns_in(quota.window).unwrap_or(quota.window.length()),
                        quota.capacity(),
                    ),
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
            .or_else(|| quotas.iter().rposition(|quota| !quota.has_room_for(cost)))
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
            let paid = if now < hold.since + self.reach(quota.window) { 0 } else { hold.cost };
            let due = cost.min(MAX_COUNT).saturating_sub(paid);
            if due > 0 && quota.used < 3 * MAX_COUNT {
                window.add(&self.text_in(quota.window), quota, due);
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
