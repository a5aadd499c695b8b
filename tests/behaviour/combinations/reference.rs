//! The reference model: what the manual says that each request is charged.

use std::collections::HashMap;

use super::credit::{Credit, Units};

/// Time passes in whole ticks. Windows are known by how many they last.
pub const SHORT: u64 = 1;
pub const LONG: u64 = 3;
/// A token bucket, whose limit is its size. Unless it is overridden, it gains a token a tick.
pub const BUCKET: u64 = 4;
/// A calendar month.
pub const MONTH: u64 = 720;
/// Stands in place of a window, for what `on_charge` is told.
const BILL: u64 = u64::MAX;

/// A window, and its limit.
pub type Windows = Vec<(u64, u64)>;

/// When a limiter decides. Those that decide at the same point are one decision.
#[derive(Clone, Copy, PartialEq)]
pub enum Point {
    Middleware,
    BeforeExtraction,
    AfterExtraction,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Billing {
    Plain,
    Reserved,
    Failures,
    /// A plain cost that is held until the last decision, which may yet refuse it a bucket's tokens.
    HeldPlain,
}

#[derive(Clone, Copy)]
pub struct Limiter {
    /// An index into the model's budgets. The first is the one by address.
    pub budget: usize,
    pub point: Point,
    pub cost: u64,
    pub billing: Billing,
    pub slots: Option<u64>,
    pub blocks: bool,
    /// For a limiter whose windows do not follow the registry.
    pub fixed_window: Option<(u64, u64)>,
}

#[derive(Clone, Copy)]
pub enum Ending {
    Refused,
    Banned,
    ExtractionFailed,
    /// One that fails without a cost is a 500.
    Served {
        fails: bool,
        actual_cost: Option<u64>,
    },
}

#[derive(Default)]
pub struct Budget {
    pub configured: Windows,
    pub published: Option<Windows>,
    pub overrides: HashMap<u64, u64>,
    pub is_blocked: bool,
    pub is_blocked_by_hand: bool,
    /// How many blocks it has had since its reset.
    pub blocks: u32,
    pub credit: Credit,
    /// The sum of what `on_charge` is told.
    pub billed: u64,
    /// By the id of the charge.
    drawn: HashMap<usize, Units>,
    running: u64,
    entries: Vec<Entry>,
    missing_tokens: f64,
}

/// A cost in a window. `id` is the index of its charge.
struct Entry {
    id: usize,
    window: u64,
    expires: u64,
    amount: u64,
    /// The part of the amount that credit has paid.
    paid: u64,
    is_held: bool,
}

/// What one limiter has charged a request in one window, or its slot if the window is 0.
#[derive(Clone, Copy)]
pub struct Charge {
    id: usize,
    limiter: Limiter,
    window: u64,
    /// The window's, without any override.
    limit: u64,
    expires: u64,
    amount: u64,
}

#[derive(Default)]
pub struct Model {
    pub budgets: [Budget; 4],
    pub now: u64,
    /// The tick at which the month ends, if it does.
    pub month_ends: Option<u64>,
    /// Whether buckets refill at all.
    pub has_refills: bool,
    pub is_banned: bool,
    /// Whether the registry has an `on_charge`.
    pub is_metered: bool,
    charges: usize,
}

impl Budget {
    /// Last month's total stays, and no request changes it any more.
    pub fn reset(&mut self, now: u64) {
        self.entries.retain(|entry| entry.window == MONTH && entry.expires <= now);
        self.entries.iter_mut().for_each(|entry| entry.id = usize::MAX);
        self.missing_tokens = 0.0;
        self.is_blocked = false;
        self.is_blocked_by_hand = false;
        self.blocks = 0;
    }

    pub fn windows(&self) -> &Windows {
        self.published.as_ref().unwrap_or(&self.configured)
    }

    fn total(&self, window: u64, now: u64, with_held: bool) -> u64 {
        let live = self.entries.iter().filter(|it| it.window == window && it.expires > now);
        let missing = if window == BUCKET { self.missing_tokens.ceil() as u64 } else { 0 };
        missing + live.filter(|it| with_held || !it.is_held).map(|it| it.amount).sum::<u64>()
    }

    fn paid(&self, now: u64) -> u64 {
        self.entries.iter().filter(|it| it.expires > now).map(|it| it.paid).sum()
    }

    /// What is left of a month's limit without credit. It is below 0 for a client in debt.
    fn own_room(&self, limit: u64, now: u64) -> i64 {
        (limit + self.paid(now)) as i64 - self.total(MONTH, now, true) as i64
    }

    pub fn previous(&self, now: u64) -> u64 {
        let ended = self.entries.iter().filter(|it| it.window == MONTH && it.expires <= now);
        ended.map(|it| it.amount).sum()
    }

    fn add(&mut self, entry: Entry) {
        if entry.window == BUCKET && !entry.is_held {
            self.missing_tokens += entry.amount as f64;
        } else {
            self.entries.push(entry);
        }
    }
}

impl Model {
    pub fn tick(&mut self) {
        self.now += 1;
        self.budgets.iter_mut().for_each(|budget| budget.credit.expire(self.now));
        for budget in self.budgets.iter_mut().filter(|_| self.has_refills) {
            let rate = budget.overrides.get(&BUCKET).map_or(BUCKET, |&limit| limit.max(1));
            budget.missing_tokens = (budget.missing_tokens - rate as f64 / BUCKET as f64).max(0.0);
        }
    }

    pub fn used(&self, budget: usize) -> Vec<u64> {
        let budget = &self.budgets[budget];
        budget.windows().iter().map(|&(window, _)| budget.total(window, self.now, true)).collect()
    }

    /// Whether a cost of 1 fits in each window, without credit.
    pub fn has_room(&self, budget: usize) -> bool {
        let state = &self.budgets[budget];
        let limits = state
            .windows()
            .iter()
            .map(|(window, limit)| state.overrides.get(window).unwrap_or(limit));
        self.used(budget).iter().zip(limits).all(|(used, limit)| used < limit)
    }

    /// What `Client::reserve` is charged, unless it is refused.
    pub fn reserve(&mut self, limiter: Limiter) -> Option<Vec<Charge>> {
        let mut charges = Vec::new();
        (!self.refuses(&limiter, &[])).then(|| self.charge(limiter, &mut charges))?;
        Some(charges)
    }

    /// As `Client::charge`.
    pub fn charge_anyway(&mut self, limiter: Limiter) {
        let mut charges = Vec::new();
        self.charge(limiter, &mut charges);
        self.end(&charges, Ending::Served { fails: false, actual_cost: None });
    }

    /// What a request that reaches its handler is charged. The error is how any other one ends.
    pub fn start(&mut self, route: &[Limiter], extracts: bool) -> Result<Vec<Charge>, Ending> {
        let mut charges = Vec::new();
        for point in [Point::Middleware, Point::BeforeExtraction, Point::AfterExtraction] {
            let limiters = || route.iter().filter(|limiter| limiter.point == point);
            let ending = if point == Point::AfterExtraction && !extracts {
                Ending::ExtractionFailed
            } else if point == Point::BeforeExtraction && self.is_banned {
                // The middlewares here are not the registry's, so they know nothing of its bans.
                Ending::Banned
            } else if limiters().filter(|limiter| self.refuses(limiter, &charges)).count() > 0 {
                Ending::Refused
            } else {
                let is_last = route.iter().all(|it| it.point != Point::AfterExtraction);
                for mut limiter in limiters().copied() {
                    let is_held = |window| window == BUCKET || (window == MONTH && self.is_metered);
                    let must_hold = self.windows(&limiter).iter().any(|it| is_held(it.0));
                    let may_go_back =
                        point == Point::BeforeExtraction && limiter.budget > 0 && !is_last;
                    if must_hold && may_go_back && limiter.billing == Billing::Plain {
                        limiter.billing = Billing::HeldPlain;
                    }
                    self.charge(limiter, &mut charges);
                }
                continue;
            };
            self.end(&charges, ending);
            return Err(ending);
        }
        let (plain, rest): (Vec<_>, _) =
            charges.iter().partition(|it| it.limiter.billing == Billing::HeldPlain);
        self.end(&plain, Ending::Served { fails: false, actual_cost: None });
        Ok(rest)
    }

    pub fn end(&mut self, charges: &[Charge], ending: Ending) {
        for &charge in charges {
            let Charge { id, limiter, window, expires, amount, .. } = charge;
            let stays = limiter.point == Point::Middleware || limiter.budget == 0;
            let cost = match (limiter.billing, ending) {
                _ if window == 0 => {
                    self.budgets[limiter.budget].running -= 1;
                    continue;
                }
                (Billing::Plain, Ending::Refused) if !stays => 0,
                (Billing::Plain, _) if window == BILL => amount,
                (Billing::Plain, _) => continue,
                (Billing::HeldPlain, Ending::ExtractionFailed | Ending::Served { .. }) => amount,
                (Billing::Reserved, Ending::Served { fails, actual_cost }) => {
                    actual_cost.unwrap_or(if fails { 0 } else { amount })
                }
                (Billing::Failures, Ending::Served { fails: true, .. }) => amount,
                _ => 0,
            };
            if window == BILL {
                self.budgets[limiter.budget].billed += cost;
                continue;
            } else if window == MONTH {
                self.end_in_month(charge, cost);
                continue;
            }
            // A window that the hold has already left gets only the excess.
            let amount = if expires <= self.now { cost.saturating_sub(amount) } else { cost };
            let entry =
                Entry { id, window, expires: self.expiry(window), amount, paid: 0, is_held: false };
            let budget = &mut self.budgets[limiter.budget];
            budget.entries.retain(|entry| entry.id != id);
            budget.add(entry);
        }
    }

    fn end_in_month(
        &mut self,
        Charge { id, limiter, limit, expires, amount, .. }: Charge,
        cost: u64,
    ) {
        let (now, month_ends) = (self.now, self.expiry(MONTH));
        let budget = &mut self.budgets[limiter.budget];
        let limit = *budget.overrides.get(&MONTH).unwrap_or(&limit);
        let mut drawn = budget.drawn.remove(&id).unwrap();
        let within_limit = amount - drawn.len() as u64;
        let own = budget.entries.iter().position(|entry| entry.id == id);
        // What the present month counts, what of that is past its limit, and how much stays drawn.
        let (due, short, kept);
        if expires <= now {
            own.inspect(|&own| budget.entries[own].amount = cost.min(amount));
            due = cost.saturating_sub(amount);
            short = due.saturating_sub(budget.own_room(limit, now).max(0) as u64);
            kept = cost.min(amount).saturating_sub(within_limit);
        } else {
            let least_room = own.map(|own| budget.entries.remove(own)).map_or(0, |_| within_limit);
            due = cost;
            short = due.saturating_sub(budget.own_room(limit, now).max(least_room as i64) as u64);
            kept = short.min(drawn.len() as u64);
        }
        budget.credit.give_back(drawn.split_off(kept as usize), now);
        let covered = if expires <= now { 0 } else { kept };
        let paid = covered + budget.credit.draw(short - covered).len() as u64;
        let id = usize::MAX;
        budget.add(Entry {
            id,
            window: MONTH,
            expires: month_ends,
            amount: due,
            paid,
            is_held: false,
        });
    }

    /// Starts a block if one is due.
    fn refuses(&mut self, limiter: &Limiter, charges: &[Charge]) -> bool {
        let (windows, now) = (self.windows(limiter), self.now);
        let budget = &mut self.budgets[limiter.budget];
        let held = |window| budget.total(window, now, true) - budget.total(window, now, false);
        let credit = budget.credit.left() + budget.paid(now).min(held(MONTH));
        let highest_cost =
            |&(window, limit): &(u64, u64)| limit + if window == MONTH { credit } else { 0 };
        if budget.overrides.values().any(|&limit| limit == 0)
            || windows.iter().any(|window| limiter.cost > highest_cost(window))
        {
            return true;
        }
        let is_over = |with_held| {
            windows.iter().any(|&(window, limit)| {
                let due = limiter.cost.saturating_sub(paid(charges, limiter, window));
                if window != MONTH {
                    return budget.total(window, now, with_held) + due > limit;
                }
                let room = match (budget.own_room(limit, now), budget.credit.left()) {
                    (room, 0) => room,
                    (room, credit) => room.max(0) + credit as i64,
                };
                due as i64 > room + if with_held { 0 } else { held(MONTH) as i64 }
            })
        };
        let (is_full, is_full_when_settled) = (is_over(true), is_over(false));
        let slots = budget.running + 1 - paid(charges, limiter, 0);
        budget.blocks += u32::from(limiter.blocks && is_full_when_settled && !budget.is_blocked);
        budget.is_blocked |= limiter.blocks && is_full_when_settled;
        is_full
            || budget.is_blocked_by_hand
            || (limiter.blocks && budget.is_blocked)
            || limiter.slots.is_some_and(|limit| slots > limit)
    }

    fn charge(&mut self, limiter: Limiter, charges: &mut Vec<Charge>) {
        if limiter.point != Point::Middleware {
            charges.push(Charge {
                id: 0,
                limiter,
                window: BILL,
                limit: 0,
                expires: 0,
                amount: limiter.cost,
            });
        }
        for (window, limit) in self.plan(&limiter).into_iter().chain(limiter.slots.map(|_| (0, 0)))
        {
            let cost = if window == 0 { 1 } else { limiter.cost };
            let amount = cost.saturating_sub(paid(charges, &limiter, window));
            let (id, expires) = (self.charges, self.expiry(window));
            let (budget, is_held) =
                (&mut self.budgets[limiter.budget], limiter.billing != Billing::Plain);
            if amount == 0 {
                continue;
            }
            let mut paid = 0;
            if window == MONTH {
                let room =
                    budget.own_room(*budget.overrides.get(&MONTH).unwrap_or(&limit), self.now);
                let drawn = budget.credit.draw(amount.saturating_sub(room.max(0) as u64));
                paid = drawn.len() as u64;
                budget.drawn.insert(id, drawn);
            }
            budget.running += u64::from(window == 0);
            budget.add(Entry { id, window, expires, amount, paid, is_held });
            charges.push(Charge { id, limiter, window, limit, expires, amount });
            self.charges += 1;
        }
    }

    fn plan(&self, limiter: &Limiter) -> Windows {
        let own = self.budgets[limiter.budget].windows();
        limiter.fixed_window.map_or(own.clone(), |window| vec![window])
    }

    /// With the client's overrides.
    fn windows(&self, limiter: &Limiter) -> Windows {
        let overrides = &self.budgets[limiter.budget].overrides;
        let own = |(window, limit)| (window, *overrides.get(&window).unwrap_or(&limit));
        self.plan(limiter).into_iter().map(own).collect()
    }

    fn expiry(&self, window: u64) -> u64 {
        match window {
            MONTH => self.month_ends.filter(|&ends| self.now < ends).unwrap_or(u64::MAX),
            // What a request holds of it lasts as long as the request.
            BUCKET => u64::MAX,
            _ => self.now + window,
        }
    }
}

/// What the request has been charged so far in that window of the limiter's budget.
fn paid(charges: &[Charge], limiter: &Limiter, window: u64) -> u64 {
    let same = |it: &&Charge| it.limiter.budget == limiter.budget && it.window == window;
    charges.iter().filter(same).map(|charge| charge.amount).sum()
}
