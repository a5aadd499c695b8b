//! What each action does to one client's record. `redis/decide.lua` does the same in Redis.

use std::time::Duration;

use super::{
    counter::{Method, Wait, expiry},
    ledger::Entry,
    record::{Block, Lease, Record},
    series::hard_limit,
    table::Place,
};
use crate::{
    clock::{Nanos, SECOND, nanos},
    limit::{MAX_COUNT, Strategy},
    store::{
        decision::{Decision, Quota, Refusal, Standing, Verdict},
        operation::{Action, Charge, Operation, Settle, Spend, Ticket},
    },
};

/// The wait of a provisional refusal.
const SHORT_WAIT: Nanos = SECOND;

/// A client whose stripe is locked.
pub(super) struct Client<'a> {
    pub record: &'a mut Record,
    pub place: &'a Place<'a>,
    /// The stripe's tick.
    pub tick: &'a mut u32,
}

impl Client<'_> {
    /// The first step of a spend: reads the client's standing, and refuses a cost that may not pass.
    /// Returns the index of the window that has counted the cost already, as shedding does.
    #[inline]
    pub fn judge(&mut self, operation: &mut Operation, cost: u64) -> Option<usize> {
        self.read(operation);
        let fits = operation.decision.quotas.iter().all(|quota| quota.has_room_for(cost));
        let may_be_blocked = self.record.extras.is_some();
        if fits && !may_be_blocked { None } else { self.examine(operation, cost) }
    }

    /// The second step of a spend that nothing refused. `offered` is what `judge` returned.
    #[inline]
    pub fn charge(&mut self, operation: &mut Operation, spend: Spend, offered: Option<usize>) {
        let (strategy, decision) = (operation.terms.strategy, &mut operation.decision);
        for (index, quota) in decision.quotas.iter_mut().enumerate() {
            let (kind, amount) = (quota.rule.kind, quota.takes(spend.cost));
            quota.used += quota.needs(spend.cost);
            if amount == 0 || offered == Some(index) {
                continue;
            }
            if !kind.is_window() {
                self.record.extras.get_or_insert_default().slots += 1;
                continue;
            }
            let counter = self.record.counter_or_new(kind.seconds(), Method::of(kind, strategy));
            if spend.charge == Charge::Held {
                counter.hold(Entry { expires: expiry(kind, self.place.now), amount });
            } else {
                counter.add(self.place, quota, amount);
                counter.is_exhausted = quota.remaining() == 0;
            }
            if quota.frees_in == 0 {
                quota.frees_in = quota.interval().unwrap_or(u64::from(kind.seconds()) * SECOND);
            }
        }
        decision.verdict = Verdict::Admitted;
        decision.ticket =
            Some(Ticket::Local { time: self.place.now, generation: self.record.generation });
    }

    /// Lets the client's next requests spend the room that an admitted spend has left.
    #[inline]
    pub fn grant_lease(&mut self, operation: &Operation) {
        let quotas = &operation.decision.quotas;
        // Trypema sheds by the load that it has seen, so it must see every request.
        let is_leasable = operation.terms.strategy == Strategy::Absolute
            && operation.may_lease()
            && !self.place.is_watched();
        let Some(standing) = is_leasable.then(|| Standing::of(quotas)).flatten() else { return };
        if quotas.iter().any(|quota| quota.rule.kind.is_bucket()) {
            if let ([_], [counter]) = (&quotas[..], &self.record.counters[..])
                && counter.is_plain_bucket()
            {
                self.record.lease =
                    Lease { rules: operation.rules_id, expires: Lease::OF_A_BUCKET, standing };
            }
            return;
        }
        let mut lifetime = Nanos::MAX;
        for quota in quotas {
            let (kind, strategy) = (quota.rule.kind, operation.terms.strategy);
            let counter = self.record.counter_or_new(kind.seconds(), Method::of(kind, strategy));
            counter.is_leased = true;
            lifetime = lifetime
                .min(counter.open_for(self.place.settings(), self.place.now))
                .min(quota.frees_in);
        }
        let expires = (self.place.now.steady + lifetime).max(1);
        self.record.lease = Lease { rules: operation.rules_id, expires, standing };
    }

    /// Takes the cost back out of the window that `judge` let count it.
    pub fn uncount(&mut self, quota: &Quota, cost: u64) {
        let kind = quota.rule.kind;
        let charge = Entry { expires: expiry(kind, self.place.now), amount: quota.takes(cost) };
        self.record
            .counter_or_new(kind.seconds(), Method::Suppressed)
            .take_back(self.place, charge);
    }

    /// Carries out any action but a spend.
    #[inline(never)]
    pub fn manage(&mut self, operation: &mut Operation) {
        operation.decision.verdict = Verdict::Admitted;
        let extras = self.record.extras.as_deref_mut();
        match (operation.action, extras) {
            (Action::Settle(settle), _) => return self.settle(operation, settle),
            (Action::FreeSlot, Some(extras)) => {
                return extras.slots = extras.slots.saturating_sub(1);
            }
            (Action::ClearOverrides, Some(extras)) => extras.overrides.clear(),
            (Action::Reset, extras) => {
                if let Some(extras) = extras {
                    (extras.block, extras.manual_block_ends) = Default::default();
                }
                self.record.delete_counters(self.place);
                *self.tick = self.tick.wrapping_add(1);
                self.record.generation = *self.tick;
            }
            (Action::Block(length), _) => {
                let ends = self.place.now.steady + nanos(length);
                self.record.extras.get_or_insert_default().manual_block_ends = ends;
            }
            (Action::Override { seconds, limit }, _) => {
                let overrides = &mut self.record.extras.get_or_insert_default().overrides;
                overrides.retain(|(window, _)| *window != seconds);
                overrides.push((seconds, limit));
            }
            _ => {}
        }
        self.read(operation);
        if let Some(refusal) = self.with_blocks(None, self.record.block(self.place.now)) {
            operation.decision.refuse(refusal);
        }
    }

    #[inline]
    fn read(&mut self, operation: &mut Operation) {
        let wants_reset = match &operation.action {
            Action::Spend(spend) => spend.wants_reset,
            action => matches!(action, Action::Read),
        };
        operation.decision.is_read = true;
        if self.record.extras.is_some() {
            self.read_extras(&mut operation.decision);
        }
        for quota in &mut operation.decision.quotas {
            let kind = quota.rule.kind;
            let method = Method::of(kind, operation.terms.strategy);
            if let Some(counter) = self.record.counter(kind.seconds(), method) {
                counter.read(self.place, quota, wants_reset);
            }
            if kind.is_calendar() && quota.frees_in == 0 {
                quota.frees_in = expiry(kind, self.place.now) - self.place.now.unix;
            }
        }
    }

    #[inline(never)]
    fn read_extras(&self, decision: &mut Decision) {
        let Some(extras) = &self.record.extras else { return };
        for quota in &mut decision.quotas {
            let kind = quota.rule.kind;
            let own = extras.overrides.iter().find(|(seconds, _)| *seconds == kind.seconds());
            quota.own_limit = own.map(|(_, limit)| *limit).or(quota.own_limit);
            quota.used += if kind.is_window() { 0 } else { extras.slots };
        }
        if extras.overrides.iter().any(|(_, limit)| *limit == 0) {
            decision.apply_zero_override();
        }
    }

    /// As [`judge`](Self::judge), for a cost that does not fit or a client that may be blocked.
    #[inline(never)]
    fn examine(&mut self, operation: &mut Operation, cost: u64) -> Option<usize> {
        let (terms, decision) = (operation.terms, &mut operation.decision);
        if decision.refuse_if_hopeless(cost) {
            return None;
        }
        let mut block = terms.block_for.and_then(|_| self.record.block(self.place.now));
        let is_blocked = self.with_blocks(None, block).is_some();
        let lacks_slot = |quota: &Quota| !quota.rule.kind.is_window() && !quota.has_room_for(cost);
        let no_slot = decision.quotas.iter().position(lacks_slot).map(Refusal::provisional);
        let mut refusal = match terms.strategy {
            Strategy::Absolute => self.longest_wait(&mut decision.quotas, cost).or(no_slot),
            Strategy::Suppressed if is_blocked || no_slot.is_some() => no_slot,
            Strategy::Suppressed => match self.offer(decision, cost)? {
                (quota, true) => return Some(quota),
                (quota, false) => Some(Refusal { quota, ..Refusal::default() }),
            },
        };
        if let (Some(refusal), None, Some(length)) = (&mut refusal, block, terms.block_for)
            && !refusal.is_provisional
        {
            // Shedding names no wait, but a whole window without admissions always ends it.
            let wait = refusal.wait.unwrap_or(decision.quotas[refusal.quota].rule.kind.length());
            let now = self.place.now.steady;
            let started =
                Block { ends: now + nanos(length), wait_ends: now + nanos(wait.max(length)) };
            self.record.extras.get_or_insert_default().block = started;
            (block, refusal.starts_block) = (Some(started), true);
        }
        decision.refuse(self.with_blocks(refusal, block)?);
        None
    }

    /// The refusal of the absolute strategy, if any window is too full.
    fn longest_wait(&mut self, quotas: &mut [Quota], cost: u64) -> Option<Refusal> {
        let mut longest: Option<(bool, Nanos, usize)> = None;
        let mut least_room = MAX_COUNT;
        for (index, quota) in
            quotas.iter_mut().enumerate().filter(|(_, it)| it.rule.kind.is_window())
        {
            let mut room = quota.remaining();
            if !quota.has_room_for(cost) {
                let kind = quota.rule.kind;
                let counter = self
                    .record
                    .counter_or_new(kind.seconds(), Method::of(kind, Strategy::Absolute));
                let (is_settled, wait);
                (is_settled, wait, room) = match counter.wait(self.place, quota, cost) {
                    Some(Wait::Provisional) => (false, SHORT_WAIT, cost),
                    Some(Wait::For(wait, room)) => (true, wait, room),
                    None => continue,
                };
                counter.is_exhausted = is_settled;
                longest = longest.max(Some((is_settled, wait, index)));
            }
            least_room = least_room.min(room);
        }
        longest.map(|(is_settled, wait, quota)| Refusal {
            quota,
            wait: Some(Duration::from_nanos(wait)),
            remaining_after_waiting: Some(least_room),
            is_provisional: !is_settled,
            ..Refusal::default()
        })
    }

    /// Lets one window admit or shed the cost for all, so that a shed request spends none. That is the
    /// longest past its hard limit, or else the longest past its limit, which sheds the most. Returns
    /// its index and whether it admitted, or `None` if no window is past its limit.
    fn offer(&mut self, decision: &mut Decision, cost: u64) -> Option<(usize, bool)> {
        let is_past_hard_limit = |quota: &Quota| {
            quota.used + quota.needs(cost) > hard_limit(self.place.settings(), quota.capacity())
        };
        let quotas = &decision.quotas;
        let hard = quotas.iter().rposition(is_past_hard_limit);
        let index = hard.or_else(|| quotas.iter().rposition(|quota| !quota.has_room_for(cost)))?;
        let quota = &quotas[index];
        let counter = self.record.counter_or_new(quota.rule.kind.seconds(), Method::Suppressed);
        let (is_admitted, factor) =
            counter.offer(self.place, quota, quota.takes(cost), hard.is_none());
        (counter.is_exhausted, decision.factor) = (true, factor);
        Some((index, is_admitted))
    }

    /// Counts the final cost from now. A window that the charge has already left gets only the excess.
    fn settle(&mut self, operation: &mut Operation, settle: Settle) {
        #[cfg_attr(
            not(feature = "redis"),
            expect(irrefutable_let_patterns, reason = "only Redis has others")
        )]
        let Ticket::Local { time, generation } = settle.ticket else { return };
        self.read(operation);
        for quota in
            operation.decision.quotas.iter_mut().filter(|quota| quota.rule.kind.is_window())
        {
            let kind = quota.rule.kind;
            let charge = Entry { expires: expiry(kind, time), amount: quota.takes(settle.charged) };
            let mut due = quota.needs(settle.cost);
            let is_same_record = generation == self.record.generation;
            let counter = self
                .record
                .counter_or_new(kind.seconds(), Method::of(kind, operation.terms.strategy));
            if charge.expires <= counter.time(self.place.now) && !kind.is_bucket() {
                due = due.saturating_sub(charge.amount);
            } else if is_same_record && settle.was_held {
                counter.release(charge, counter.time(self.place.now));
            } else if is_same_record && charge.amount > 0 {
                counter.take_back(self.place, charge);
            }
            // Costs that are charged past the limit must not wrap the total.
            if due > 0 && quota.used < 3 * MAX_COUNT {
                counter.add(self.place, quota, due);
            }
            counter.is_exhausted = counter.used() >= quota.capacity();
            counter.tidy_ledgers(counter.time(self.place.now));
        }
    }

    /// The refusal, made to last as long as `block` and the client's manual block do.
    #[inline]
    fn with_blocks(&self, refusal: Option<Refusal>, block: Option<Block>) -> Option<Refusal> {
        if self.record.extras.is_none() {
            return refusal;
        }
        let now = self.place.now;
        let until = |end: Nanos| Some(Duration::from_nanos(end - now.steady));
        let blocks = [block, self.record.manual_block(now)].into_iter().flatten();
        blocks.filter(|block| now.steady < block.ends).fold(refusal, |refusal, block| {
            let refusal = refusal.unwrap_or_default();
            Some(Refusal {
                wait: refusal.wait.max(until(block.wait_ends)),
                blocked_for: refusal.blocked_for.max(until(block.ends)),
                is_provisional: false,
                ..refusal
            })
        })
    }
}
