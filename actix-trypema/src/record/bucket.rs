//! A token bucket, as the time at which it is full again. That is the generic cell rate algorithm.
//!
//! A held cost is set aside, and takes its tokens when it is settled. If it lapses first, as when its
//! instance was killed, it takes them then.

use super::{
    ledger::Entry,
    open::OpenRecord,
    series::{Kind, Series},
};
use crate::{
    clock::{MAX_NANOS, Nanos, SECOND},
    limit::interval,
};

/// A stored amount holds 1,000 times the rate.
const MAX_RATE: u64 = 9_000_000_000_000;

#[derive(Clone, Copy)]
pub struct Bucket {
    pub window: u32,
    /// How many tokens it gains in the window.
    rate: u64,
    /// In which it gains one.
    interval: Nanos,
}

impl Bucket {
    #[inline(always)]
    pub fn new(window: u32, rate: u64) -> Self {
        let rate = rate.clamp(1, MAX_RATE);
        Self { window, rate, interval: interval(window, rate) }
    }

    /// The time until it is full, and whether the record says otherwise: it may have another rate, or
    /// holds that have lapsed.
    #[inline(always)]
    fn debt(self, open: &OpenRecord<'_>) -> (Nanos, bool) {
        let now = open.now.steady;
        let stored = open.live(Kind::BUCKET.of(self.window));
        let holds = open.record.get(Kind::HELD_TOKENS.of(self.window));
        let lapsed = holds.filter(|holds| (1..=now).contains(&holds.oldest().expires));
        if lapsed.is_none() && stored.is_none_or(|it| it.amount == self.rate) {
            return (stored.map_or(0, |it| it.expires - now), false);
        }
        (self.amended_debt(now, stored, lapsed), true)
    }

    #[cold]
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_precision_loss,
        clippy::cast_sign_loss,
        reason = "Lua has only floats, and must get the same"
    )]
    fn amended_debt(self, now: Nanos, stored: Option<Entry>, holds: Option<&Series>) -> Nanos {
        // It lacks as many tokens as before, and refills at the new pace.
        let mut full_at = stored.map_or(0, |Entry { expires, amount: rate }| {
            let missing = (expires - now) as f64 / interval(self.window, rate) as f64;
            let debt = if rate == self.rate {
                expires - now
            } else {
                (missing * self.interval as f64) as u64
            };
            now + debt.min(MAX_NANOS)
        });
        for hold in holds.iter().flat_map(|it| it.entries()).take_while(|it| it.expires <= now) {
            full_at = full_at.max(hold.expires).saturating_add(self.time_for(hold.amount));
        }
        full_at.saturating_sub(now).min(MAX_NANOS)
    }

    fn time_for(self, tokens: u64) -> Nanos {
        tokens.saturating_mul(self.interval)
    }

    /// The tokens that running requests hold.
    #[inline(always)]
    pub fn held(self, open: &mut OpenRecord<'_>) -> u64 {
        if open.record.only().is_some_and(|only| only.kind == Kind::BUCKET) {
            return 0;
        }
        let now = open.now.steady;
        let held = open.record.get(Kind::HELD_TOKENS.of(self.window)).map_or(0, |holds| {
            let lapsed = holds.entries().take_while(|hold| hold.expires <= now);
            holds.total() - lapsed.map(|hold| hold.amount).sum::<u64>()
        });
        // Earlier releases stored a bucket's holds as a window's.
        let windows = [Kind::ABSOLUTE, Kind::CALENDAR].map(|kind| kind.of(self.window));
        let are_ours =
            open.config.instance.is_some() && windows.iter().all(|&id| open.live(id).is_none());
        held + if are_ours { open.total(Kind::HELD.of(self.window)) } else { 0 }
    }

    /// The tokens that it lacks. One that has partly refilled is still missing.
    #[inline(always)]
    pub fn used(self, open: &mut OpenRecord<'_>) -> u64 {
        self.debt(open).0.div_ceil(self.interval) + self.held(open)
    }

    /// Until it gains its next token.
    pub fn frees_in(self, open: &OpenRecord<'_>) -> Nanos {
        (self.debt(open).0 + self.interval - 1) % self.interval + 1
    }

    /// Takes `taken` tokens, whether or not it has them, less `returned`.
    #[inline(always)]
    pub fn amend(self, open: &mut OpenRecord<'_>, taken: u64, returned: u64) {
        let (debt, is_outdated) = self.debt(open);
        if taken == returned && !is_outdated {
            return;
        }
        let debt = debt
            .saturating_add(self.time_for(taken.saturating_sub(returned)))
            .saturating_sub(self.time_for(returned.saturating_sub(taken)));
        if is_outdated {
            open.current(Kind::HELD_TOKENS.of(self.window));
        }
        open.put(Kind::BUCKET.of(self.window), open.now.steady + debt.min(MAX_NANOS), self.rate);
    }

    /// Stores its rate, and takes the tokens of holds that have lapsed.
    pub fn update(self, open: &mut OpenRecord<'_>) {
        self.amend(open, 0, 0);
    }

    pub fn hold(self, open: &mut OpenRecord<'_>, held_at: Nanos, amount: u64) {
        self.update(open);
        let expires = open.lapse(held_at);
        let holds = open.record.series(Kind::HELD_TOKENS.of(self.window));
        holds.add(Entry { expires, amount }, SECOND);
        if open.config.instance.is_some() {
            let refill =
                self.time_for(holds.total()).saturating_add(self.debt(open).0).min(MAX_NANOS);
            let before = open.live(Kind::KEEP.of(0)).map_or(0, |keep| keep.expires);
            open.put(Kind::KEEP.of(0), before.max(expires + refill), 0);
        }
    }

    /// Ends a hold. Returns how much of it had lapsed, and so has taken its tokens already.
    pub fn release(self, open: &mut OpenRecord<'_>, held_at: Nanos, amount: u64) -> u64 {
        self.update(open);
        let hold = Entry { expires: open.lapse(held_at), amount };
        let holds = open.record.get_mut(Kind::HELD_TOKENS.of(self.window));
        let released = holds.map_or(0, |holds| holds.remove(hold, SECOND));
        let may_have_lapsed = hold.expires < open.now.steady + SECOND;
        if may_have_lapsed && !open.was_reset_since(held_at) { amount - released } else { 0 }
    }

    /// Until a bucket of that size has room for the cost, if the holds take their tokens.
    pub fn wait(self, open: &mut OpenRecord<'_>, size: u64, cost: u64) -> Nanos {
        let wanted = self.held(open) + cost;
        let wait = (self.debt(open).0)
            .saturating_add(self.time_for(wanted.saturating_sub(size)))
            .saturating_sub(self.time_for(size.saturating_sub(wanted)));
        wait.min(MAX_NANOS)
    }
}
