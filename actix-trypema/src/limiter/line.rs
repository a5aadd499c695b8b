//! The requests and callers that wait for one client's budget in this process, in the order they came.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use foldhash::HashMap;

use super::limiter::Limiter;
use crate::{
    clock::{Nanos, nanos},
    key::{Namespace, StoredKey},
    record::{Outcome, Quota, Refusal},
    sync::{Stripes, lock},
};

/// How many may wait for one client.
const MAX_WAITING: usize = 20_000;
/// How many that are known to fit may ask the store together.
const MAX_ASKING: usize = 256;

/// The store's address, and the client in it.
type LineId = (usize, Namespace, StoredKey);

static LINES: LazyLock<Stripes<HashMap<LineId, Line>>> = LazyLock::new(|| Stripes::new(usize::MAX));
/// In all lines. While it is 0, nobody need look for one.
static WAITING: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
struct Line {
    /// By their numbers.
    waiters: BTreeMap<u64, Waiter>,
    next_number: u64,
    /// How many are `Asking`.
    asking: usize,
    forecast: Option<Forecast>,
    /// The waiters before this number have been held against a forecast, and this is their cost.
    checked: u64,
    checked_cost: u128,
}

/// What the first waiter was last told.
struct Forecast {
    cost: u64,
    ready_at: Nanos,
    quotas: Vec<Quota>,
    /// The index of the one that refused.
    quota: usize,
}

struct Waiter {
    cost: u64,
    deadline: Nanos,
    /// It has its rules, and its refusal once it is turned away.
    outcome: Outcome,
    state: State,
    waker: Option<Waker>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Waiting,
    Asking,
    /// Asking, and room may have come free since it began.
    AskingAgain,
    /// It has left the line's counts, and has yet to hear of it.
    TurnedAway,
}

pub(super) enum Turn {
    Go,
    /// It cannot be admitted in time.
    Refused(Outcome),
    TimeIsUp,
}

/// A place in a client's line. Dropping it leaves the line.
pub(super) struct Place {
    client: LineId,
    number: u64,
    /// What the budget is known to have left, and so how much of the line may go together.
    pub room: u64,
}

impl Place {
    /// `None` if the line is full.
    pub fn join(
        limiter: &Limiter,
        key: &StoredKey,
        cost: u64,
        blank: Outcome,
        now: Nanos,
        deadline: Nanos,
    ) -> Option<Self> {
        let client = client(limiter, key);
        let mut lines = lock(LINES.of(&client));
        let line =
            Some(lines.entry(client).or_default()).filter(|it| it.waiters.len() < MAX_WAITING)?;
        let number = line.next_number;
        let waiter = Waiter { cost, deadline, outcome: blank, state: State::Waiting, waker: None };
        line.waiters.insert(number, waiter);
        line.next_number += 1;
        WAITING.fetch_add(1, Relaxed);
        if line.waiters.len() == 1 {
            line.release(0);
        }
        line.turn_away_the_late(now);
        Some(Self { client, number, room: 0 })
    }

    pub fn poll_turn(&self, cx: &Context<'_>) -> Poll<Turn> {
        self.with_line(|line| {
            let Some(waiter) = line.waiters.get_mut(&self.number) else {
                return Poll::Ready(Turn::Go);
            };
            match waiter.state {
                State::Waiting => {
                    waiter.waker = Some(cx.waker().clone());
                    Poll::Pending
                }
                State::TurnedAway => Poll::Ready(Turn::Refused(waiter.outcome.clone())),
                State::Asking | State::AskingAgain => Poll::Ready(Turn::Go),
            }
        })
    }

    /// Notes a refusal that lasts at least until `ready_at`. Returns whether it is first in line, and so must ask
    /// again by itself.
    pub fn note_refusal(&self, outcome: &Outcome, cost: u64, now: Nanos, ready_at: Nanos) -> bool {
        self.with_line(|line| {
            let first = line.waiters.iter().find(|(_, it)| it.state != State::TurnedAway);
            let is_first = first.is_some_and(|(&number, _)| number == self.number);
            match line.waiters.get_mut(&self.number) {
                Some(waiter) if waiter.state == State::AskingAgain && is_first => {
                    waiter.state = State::Asking;
                }
                Some(waiter) if waiter.is_asking() => {
                    waiter.state = State::Waiting;
                    line.asking -= 1;
                }
                _ => {}
            }
            if is_first {
                let quotas = outcome.quotas().to_vec();
                let quota = outcome.refusal().map_or(0, |refusal| refusal.quota);
                line.forecast = Some(Forecast { cost, ready_at, quotas, quota });
                line.turn_away_the_late(now);
            }
            is_first
        })
    }

    /// For the first in line, once its wait is over.
    pub fn ask_again(&self) {
        self.with_line(|line| line.release(0));
    }

    fn with_line<T>(&self, action: impl FnOnce(&mut Line) -> T) -> T {
        action(lock(LINES.of(&self.client)).entry(self.client).or_default())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        WAITING.fetch_sub(1, Relaxed);
        let mut lines = lock(LINES.of(&self.client));
        let Some(line) = lines.get_mut(&self.client) else { return };
        let is_first = line.waiters.keys().next() == Some(&self.number);
        let waiter = line.waiters.remove(&self.number).filter(|it| it.state != State::TurnedAway);
        let was_asking = waiter.as_ref().is_some_and(Waiter::is_asking);
        if let Some(waiter) = waiter.filter(|_| self.number < line.checked) {
            line.checked_cost -= u128::from(waiter.cost);
        }
        line.asking -= usize::from(was_asking);
        if line.waiters.is_empty() {
            lines.remove(&self.client);
        } else if is_first || was_asking {
            line.forecast = None;
            line.release(if line.asking == 0 { self.room } else { 0 });
        }
    }
}

/// While this holds, a request passes nobody by not joining a line.
pub(super) fn nobody_waits() -> bool {
    WAITING.load(Relaxed) == 0
}

/// Has the first in the client's line ask again, as it may now have room.
#[inline]
pub(super) fn wake(limiter: &Limiter, key: &StoredKey) {
    if !nobody_waits() {
        let client = client(limiter, key);
        if let Some(line) = lock(LINES.of(&client)).get_mut(&client) {
            line.wake();
        }
    }
}

pub(super) fn has_waiters(limiter: &Limiter, key: &StoredKey) -> bool {
    let client = client(limiter, key);
    lock(LINES.of(&client)).contains_key(&client)
}

/// For a limiter whose rules have changed: what its lines were told no longer holds.
pub fn wake_all(limiter: &Limiter) {
    let store = Arc::as_ptr(&limiter.store).addr();
    for mut lines in LINES.each().take_while(|_| !nobody_waits()) {
        let own =
            lines.iter_mut().filter(|(id, _)| (id.0, id.1) == (store, limiter.terms.namespace));
        for (_, line) in own {
            line.forecast = None;
            line.wake();
        }
    }
}

fn client(limiter: &Limiter, key: &StoredKey) -> LineId {
    (Arc::as_ptr(&limiter.store).addr(), limiter.terms.namespace, *key)
}

impl Line {
    fn wake(&mut self) {
        if let Some(first) = self.waiters.values_mut().next().filter(|it| it.is_asking()) {
            first.state = State::AskingAgain;
        }
        self.release(0);
    }

    /// Lets the first waiter ask, and those behind it for as long as all of them fit in `room`.
    fn release(&mut self, room: u64) {
        let (mut cost, live) =
            (0, self.waiters.values_mut().filter(|it| it.state != State::TurnedAway));
        for (index, waiter) in live.take(MAX_ASKING).enumerate() {
            cost += waiter.cost;
            if index > 0 && cost > room {
                break;
            }
            if waiter.state == State::Waiting {
                self.asking += 1;
                waiter.set(State::Asking);
            }
        }
    }

    /// Holds each waiter against a forecast once, and refuses those that cannot be admitted in time.
    fn turn_away_the_late(&mut self, now: Nanos) {
        let Some(forecast) = &self.forecast else { return };
        for waiter in self.waiters.range_mut(self.checked..).map(|(_, waiter)| waiter) {
            let ahead = self.checked_cost.try_into().unwrap_or(u64::MAX);
            if ahead > 0 && !waiter.is_asking() && forecast.refuses(waiter, ahead, now) {
                waiter.set(State::TurnedAway);
            } else {
                self.checked_cost += u128::from(waiter.cost);
            }
        }
        self.checked = self.next_number;
    }
}

impl Forecast {
    /// Gives the waiter its refusal, if it is sure to miss its deadline behind that much cost.
    fn refuses(&self, waiter: &mut Waiter, ahead: u64, now: Nanos) -> bool {
        let outcome = &mut waiter.outcome;
        for quota in &mut outcome.details_mut().quotas {
            let seconds = quota.rule.kind.seconds();
            if let Some(known) = self.quotas.iter().find(|it| it.rule.kind.seconds() == seconds) {
                let rule = if known.is_overridden { known.rule } else { quota.rule };
                *quota = Quota { rule, prior: quota.prior, ..*known };
            }
        }
        if outcome.refuse_if_hopeless(waiter.cost) {
            return true;
        }
        let (total, first_wait) =
            (ahead.saturating_add(waiter.cost), self.ready_at.saturating_sub(now));
        let least_wait = |quota: &Quota| {
            let (windows, length) =
                ((total - 1) / quota.highest_cost(), nanos(quota.rule.kind.length()));
            let is_full = !quota.has_room_for(self.cost);
            match quota.interval() {
                _ if !quota.is_rate() => 0,
                Some(interval) if is_full => {
                    total.saturating_sub(self.cost).saturating_mul(interval)
                }
                Some(interval) => total.saturating_sub(quota.capacity()).saturating_mul(interval),
                // A calendar window may turn at any moment after the first waiter goes.
                None if quota.rule.kind.is_calendar() && !is_full => {
                    windows.saturating_sub(1).saturating_mul(length)
                }
                None => windows.saturating_mul(length),
            }
        };
        let (wait, quota) =
            outcome.quotas().iter().map(least_wait).zip(0..).max().unwrap_or_default();
        let (wait, quota) =
            (first_wait.saturating_add(wait), if wait > 0 { quota } else { self.quota.min(quota) });
        let is_late = now.saturating_add(wait) > waiter.deadline;
        if is_late {
            outcome.refuse(Refusal {
                quota,
                wait: Some(Duration::from_nanos(wait)),
                ..Refusal::default()
            });
        }
        is_late
    }
}

impl Waiter {
    fn is_asking(&self) -> bool {
        matches!(self.state, State::Asking | State::AskingAgain)
    }

    fn set(&mut self, state: State) {
        self.state = state;
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}
