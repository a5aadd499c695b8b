//! The reference model: what the manual says that each request is charged.

use std::collections::HashMap;

/// Time passes in whole ticks. Windows are known by how many they last.
pub const SHORT: u64 = 1;
pub const LONG: u64 = 3;
/// A token bucket, whose limit is its size. Unless it is overridden, it gains a token a tick.
pub const BUCKET: u64 = 4;
/// A calendar month.
pub const MONTH: u64 = 720;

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
    Served { fails: bool, actual_cost: u64 },
}

#[derive(Default)]
pub struct Budget {
    pub configured: Windows,
    pub published: Option<Windows>,
    pub overrides: HashMap<u64, u64>,
    pub is_blocked: bool,
    pub is_blocked_by_hand: bool,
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
    is_held: bool,
}

/// What one limiter has charged a request in one window, or its slot if the window is 0.
#[derive(Clone, Copy)]
pub struct Charge {
    id: usize,
    limiter: Limiter,
    window: u64,
    expires: u64,
    amount: u64,
}

#[derive(Default)]
pub struct Model {
    pub budgets: [Budget; 4],
    now: u64,
    /// The tick at which the month ends, if it does.
    pub month_ends: Option<u64>,
    /// Whether buckets refill at all.
    pub has_refills: bool,
    pub is_banned: bool,
    charges: usize,
}

impl Budget {
    pub fn reset(&mut self) {
        self.entries.clear();
        self.missing_tokens = 0.0;
        self.is_blocked = false;
        self.is_blocked_by_hand = false;
    }

    pub fn windows(&self) -> &Windows {
        self.published.as_ref().unwrap_or(&self.configured)
    }

    fn total(&self, window: u64, now: u64, with_held: bool) -> u64 {
        let live = self.entries.iter().filter(|it| it.window == window && it.expires > now);
        let missing = if window == BUCKET { self.missing_tokens.ceil() as u64 } else { 0 };
        missing + live.filter(|it| with_held || !it.is_held).map(|it| it.amount).sum::<u64>()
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
        for budget in self.budgets.iter_mut().filter(|_| self.has_refills) {
            let rate = budget.overrides.get(&BUCKET).map_or(BUCKET, |&limit| limit.max(1));
            budget.missing_tokens = (budget.missing_tokens - rate as f64 / BUCKET as f64).max(0.0);
        }
    }

    pub fn used(&self, budget: usize) -> Vec<u64> {
        let budget = &self.budgets[budget];
        budget.windows().iter().map(|&(window, _)| budget.total(window, self.now, true)).collect()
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
                    let has_bucket = self.windows(&limiter).iter().any(|it| it.0 == BUCKET);
                    let may_go_back =
                        point == Point::BeforeExtraction && limiter.budget > 0 && !is_last;
                    if has_bucket && may_go_back && limiter.billing == Billing::Plain {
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
        self.end(&plain, Ending::Served { fails: false, actual_cost: 0 });
        Ok(rest)
    }

    pub fn end(&mut self, charges: &[Charge], ending: Ending) {
        for &Charge { id, limiter, window, expires, amount } in charges {
            let stays = limiter.point == Point::Middleware || limiter.budget == 0;
            let cost = match (limiter.billing, ending) {
                _ if window == 0 => {
                    self.budgets[limiter.budget].running -= 1;
                    continue;
                }
                (Billing::Plain, Ending::Refused) if !stays => 0,
                (Billing::Plain, _) => continue,
                (Billing::HeldPlain, Ending::ExtractionFailed | Ending::Served { .. }) => amount,
                (Billing::Reserved, Ending::Served { actual_cost, .. }) => actual_cost,
                (Billing::Failures, Ending::Served { fails: true, .. }) => amount,
                _ => 0,
            };
            // A window that the hold has already left gets only the excess.
            let amount = if expires <= self.now { cost.saturating_sub(amount) } else { cost };
            let entry = Entry { id, window, expires: self.expiry(window), amount, is_held: false };
            let budget = &mut self.budgets[limiter.budget];
            budget.entries.retain(|entry| entry.id != id);
            budget.add(entry);
        }
    }

    /// Starts a block if one is due.
    fn refuses(&mut self, limiter: &Limiter, charges: &[Charge]) -> bool {
        let (windows, now) = (self.windows(limiter), self.now);
        let budget = &mut self.budgets[limiter.budget];
        if budget.overrides.values().any(|&limit| limit == 0)
            || windows.iter().any(|&(_, limit)| limiter.cost > limit)
        {
            return true;
        }
        let is_over = |with_held| {
            windows.iter().any(|&(window, limit)| {
                let due = limiter.cost.saturating_sub(paid(charges, limiter, window));
                budget.total(window, now, with_held) + due > limit
            })
        };
        let (is_full, is_full_when_settled) = (is_over(true), is_over(false));
        let slots = budget.running + 1 - paid(charges, limiter, 0);
        budget.is_blocked |= limiter.blocks && is_full_when_settled;
        is_full
            || budget.is_blocked_by_hand
            || (limiter.blocks && budget.is_blocked)
            || limiter.slots.is_some_and(|limit| slots > limit)
    }

    fn charge(&mut self, limiter: Limiter, charges: &mut Vec<Charge>) {
        let windows = self.windows(&limiter).into_iter().map(|(window, _)| (window, limiter.cost));
        for (window, cost) in windows.chain(limiter.slots.map(|_| (0, 1))) {
            let amount = cost.saturating_sub(paid(charges, &limiter, window));
            let (id, expires) = (self.charges, self.expiry(window));
            let (budget, is_held) =
                (&mut self.budgets[limiter.budget], limiter.billing != Billing::Plain);
            if amount > 0 {
                budget.running += u64::from(window == 0);
                budget.add(Entry { id, window, expires, amount, is_held });
                charges.push(Charge { id, limiter, window, expires, amount });
                self.charges += 1;
            }
        }
    }

    fn windows(&self, limiter: &Limiter) -> Windows {
        let budget = &self.budgets[limiter.budget];
        let windows = limiter.fixed_window.map_or(budget.windows().clone(), |window| vec![window]);
        let own = |(window, limit)| (window, *budget.overrides.get(&window).unwrap_or(&limit));
        windows.into_iter().map(own).collect()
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
