//! How orders are packed for `decide.lua`, and how their replies are read.
//!
//! `KEYS` are the clients. `ARGV[1]` is a list of steps, and the other arguments are policies, which many
//! steps share. A step has a part for each of a job's orders. A part has four numbers of two bytes: how
//! many equal jobs the step stands for, how many parts follow, and the indexes of its key and its policy.
//! Then comes its action, with four numbers. The reply has an element for each step: its parts' answers,
//! or a pair of those and the error that kept it from being saved.
//!
//! Other numbers are little-endian doubles, times are microseconds, and `NONE` stands for no value.

use std::{sync::LazyLock, time::Duration};

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use redis::Cmd;
use smallvec::SmallVec;

use super::lua::LuaScript;
use crate::{
    clock::{Clock, Nanos, SECOND, nanos},
    error::BackendFailure,
    limit::{RuleKind, Strategy},
    record::{Action, Config, Outcome, Quota, Refusal, Settle, Ticket, Verdict, tightest},
    store::remote::{Lease, Order, Reply},
};

/// Declares numbers for Rust, and under the same names for Lua.
macro_rules! shared_constants {
    ($($name:ident = $value:literal),* $(,)?) => {
        $(const $name: u8 = $value;)*
        const LUA_CONSTANTS: &str = concat!($("local ", stringify!($name), " = ", $value, "\n"),*);
    };
}

shared_constants! {
    // Actions.
    SPEND = 0, HOLD = 1, RENEW = 2, SETTLE = 3, READ = 4, RESET = 5, SET_OVERRIDE = 6,
    CLEAR_OVERRIDES = 7, COUNT_SLOTS = 8, ADD_SHED_LOAD = 9, TOUCH = 10, SET_BLOCK = 11,
    // Kinds of rule.
    SLIDING_RULE = 0, CALENDAR_RULE = 1, AT_ONCE_RULE = 2, BUCKET_RULE = 3,
    // What an answer says, and which further fields it has.
    IS_REFUSED = 1, IS_PROVISIONAL = 2, HAS_SHARE = 4, HAS_LEASE = 8, HAS_ZERO_OVERRIDE = 16,
    NOT_SAVED = 32, WAS_DAMAGED = 64, STARTS_BLOCK = 128,
}

const NONE: f64 = -1.0;

pub(super) const START: &str = include_str!("start.lua");
pub(super) const RECORD: &str = include_str!("record.lua");
pub(super) static SCRIPT: LazyLock<LuaScript> = LazyLock::new(|| {
    let parts = [
        LUA_CONSTANTS,
        START,
        include_str!("plain.lua"),
        RECORD,
        include_str!("rules.lua"),
        include_str!("decide.lua"),
    ];
    LuaScript::new(&parts.concat())
});

/// Packs the orders of one backend.
pub struct Packer {
    /// What every key starts with.
    pub root: String,
    pub config: Config,
    /// It tells which calendar periods are near.
    pub clock: Clock,
}

impl Packer {
    pub fn key(&self, order: &Order) -> String {
        [&self.root, order.terms.namespace.key_text(&order.key).as_str()].concat()
    }

    /// Each step is a job's orders, and how many equal jobs it stands for.
    #[expect(clippy::cast_possible_truncation, reason = "a batch is far smaller")]
    pub fn call<'a>(&self, steps: impl ExactSizeIterator<Item = (&'a [Order], usize)>) -> Cmd {
        let mut keys = IndexSet::with_capacity_and_hasher(steps.len(), RandomState::default());
        let mut policies = IndexSet::<Vec<u8>, RandomState>::default();
        let mut packed = Vec::with_capacity(48 * steps.len());
        let mut latest: Option<(&Order, usize)> = None;
        for (orders, times) in steps {
            for (order, parts_after) in orders.iter().zip((0..orders.len()).rev()) {
                let known = latest.filter(|(other, _)| other.has_policy_of(order));
                let policy =
                    known.map_or_else(|| policies.insert_full(self.policy(order)).0, |it| it.1);
                latest = Some((order, policy));
                let numbers =
                    [times, parts_after, keys.insert_full(order.client()).0 + 1, policy + 2];
                packed.extend(numbers.map(|number| (number as u16).to_le_bytes()).as_flattened());
                let (action, numbers) = action(order);
                packed.push(action);
                pack(&mut packed, numbers);
            }
        }
        let mut call = Cmd::with_capacity(keys.len() + policies.len() + 4, 128 * keys.len() + 256);
        call.arg("EVALSHA").arg(&SCRIPT.hash).arg(keys.len());
        let mut text = self.root.clone();
        for (namespace, key) in keys {
            text.replace_range(self.root.len().., namespace.key_text(&key).as_str());
            call.arg(&text);
        }
        call.arg(packed).arg(Vec::from_iter(policies));
        call
    }

    /// What `parse_policy` reads.
    fn policy(&self, order: &Order) -> Vec<u8> {
        let (terms, mut policy) = (&order.terms, Vec::with_capacity(32 + 72 * order.rules.len()));
        policy.extend([terms.strategy == Strategy::Suppressed, terms.is_shadow].map(u8::from));
        let block_for = micros(terms.block_for.map_or(0, nanos));
        pack(
            &mut policy,
            [block_for, self.config.hard_limit_factor, micros(self.config.factor_lifetime)],
        );
        order.quotas().for_each(|quota| self.pack_rule(&quota, &mut policy));
        policy
    }

    fn pack_rule(&self, quota: &Quota, out: &mut Vec<u8>) {
        let (kind, prior) = (quota.rule.kind, quota.prior);
        out.push(match kind {
            RuleKind::Sliding(_) => SLIDING_RULE,
            RuleKind::Calendar(..) | RuleKind::Month(_) | RuleKind::Year(_) => CALENDAR_RULE,
            RuleKind::Bucket(..) => BUCKET_RULE,
            RuleKind::AtOnce => AT_ONCE_RULE,
        });
        let width =
            if kind.is_window() { self.config.bucket_width(kind.seconds()) / 1000 } else { 0 };
        pack(
            out,
            [quota.capacity(), prior.counted, prior.covered, kind.seconds().into(), width]
                .map(float),
        );
        if let Some(refill) = quota.refill() {
            pack(out, [float(refill)]);
        } else if kind.is_calendar() {
            let period = kind.period(self.clock.unix_time() / SECOND);
            let turns = [period.start, period.end, kind.period(period.end).end];
            pack(out, turns.map(|seconds| float(seconds) * 1e6));
        } else if !kind.is_window() {
            let instance = self.config.instance.unwrap_or(0).into();
            pack(out, [quota.demand(1), instance, prior.used].map(float));
        }
    }
}

fn action(order: &Order) -> (u8, [f64; 4]) {
    let charge = |Settle { ticket, charged, held_at, cost }| {
        [float(charged), float(cost), micros(ticket.time()), held_at.map_or(NONE, micros)]
    };
    match order.action {
        Action::Spend(spend) => {
            let action = if spend.is_held { HOLD } else { SPEND };
            (action, [float(spend.cost), float(order.lease), spend.draw.into(), 0.0])
        }
        Action::Settle(settle) => (SETTLE, charge(settle)),
        Action::Renew(hold) => (RENEW, charge(hold)),
        Action::CountSlots { freed, least, most } => {
            (COUNT_SLOTS, [freed, least, most, 0].map(float))
        }
        Action::AddShedLoad { rule, cost } => {
            (ADD_SHED_LOAD, [rule as u64 + 1, cost, 0, 0].map(float))
        }
        // The store turns the three about slots into a count.
        Action::Read | Action::FreeSlot | Action::WithdrawSlot | Action::EndSlot => {
            (READ, [0.0; 4])
        }
        Action::Touch => (TOUCH, [0.0; 4]),
        Action::Reset => (RESET, [0.0; 4]),
        Action::Block(length) => (SET_BLOCK, [micros(length), 0.0, 0.0, 0.0]),
        Action::Override { seconds, limit } => {
            (SET_OVERRIDE, [seconds.into(), limit, 0, 0].map(float))
        }
        Action::ClearOverrides => (CLEAR_OVERRIDES, [0.0; 4]),
    }
}

fn pack<const N: usize>(out: &mut Vec<u8>, numbers: [f64; N]) {
    out.extend_from_slice(numbers.map(f64::to_le_bytes).as_flattened());
}

/// The script's answer to one step.
#[derive(Clone, Copy)]
pub struct Answers<'a> {
    pub bytes: &'a [u8],
    /// Why the step could not be saved.
    pub write_error: Option<&'a BackendFailure>,
    /// The job's place among the equal ones that the step stood for, from 1.
    pub place: u64,
}

impl Answers<'_> {
    /// The replies, as they would be had the job been sent alone. `None` if the answer is cut short.
    pub fn read(mut self, orders: &[Order]) -> Option<SmallVec<[Reply; 1]>> {
        orders.iter().map(|order| self.reply(order)).collect()
    }

    fn reply(&mut self, order: &Order) -> Option<Reply> {
        let flags = *self.bytes.split_off_first()?;
        let has = |flag: u8| flags & flag != 0;
        let [admitted, time] = self.numbers()?;
        let (admitted, time) = (whole(admitted)?, length(time)?);
        let mut outcome = self.quotas(order, has(HAS_ZERO_OVERRIDE))?;
        let details = outcome.details_mut();
        if has(HAS_SHARE) {
            details.factor = Some(self.numbers::<1>()?[0]);
        }
        let [amount, lifetime] = if has(HAS_LEASE) { self.numbers()? } else { [0.0; 2] };
        let lease = Lease { amount: whole(amount)?, lifetime: length(lifetime).unwrap_or(0) };
        let refusal = if has(IS_REFUSED) { Some(self.refusal(order)?) } else { None };
        let write_error = if has(NOT_SAVED) { Some(self.write_error?.clone()) } else { None };

        // The script's totals include the lease, and what the requests behind this one spent.
        let others = if has(NOT_SAVED) { admitted } else { admitted.saturating_sub(self.place) };
        for quota in &mut details.quotas {
            quota.used =
                quota.used.saturating_sub(others * quota.takes(order.cost()) + lease.amount);
        }
        let is_spend = order.action.spend().is_some();
        match refusal {
            _ if self.place <= admitted => {
                outcome.standing = tightest(&details.quotas).and_then(Quota::standing);
                outcome.verdict = Verdict::Admitted;
                outcome.ticket = Some(Ticket::Charged(time));
            }
            Some(_) if is_spend && outcome.refuse_if_hopeless(order.cost()) => {}
            Some(refusal) => {
                let starts_block = has(STARTS_BLOCK) && self.place == admitted + 1;
                outcome.refuse(Refusal {
                    is_provisional: has(IS_PROVISIONAL),
                    starts_block,
                    ..refusal
                });
            }
            None if is_spend => {}
            None => outcome.verdict = Verdict::Admitted,
        }
        let lease = Some(lease).filter(|lease| lease.amount > 0);
        Some(Reply { outcome, time, lease, write_error, was_damaged: has(WAS_DAMAGED) })
    }

    fn quotas(&mut self, order: &Order, has_zero_override: bool) -> Option<Outcome> {
        let mut outcome = order.blank_outcome();
        let details = outcome.details_mut();
        for quota in &mut details.quotas {
            let [own_limit, used, frees_in] = self.numbers()?;
            if let Some(limit) = whole(own_limit) {
                quota.set_override(limit);
            }
            quota.used = whole(used)?;
            quota.frees_in = length(frees_in).unwrap_or(0);
        }
        if has_zero_override {
            details.apply_zero_override();
        }
        details.is_read = true;
        Some(outcome)
    }

    fn refusal(&mut self, order: &Order) -> Option<Refusal> {
        let [rule, wait, room, blocked_for] = self.numbers()?;
        Some(Refusal {
            quota: usize::try_from(whole(rule - 1.0)?).ok().filter(|&it| it < order.rules.len())?,
            wait: length(wait).map(Duration::from_nanos),
            remaining_after_waiting: whole(room),
            blocked_for: length(blocked_for).map(Duration::from_nanos),
            ..Refusal::default()
        })
    }

    fn numbers<const N: usize>(&mut self) -> Option<[f64; N]> {
        let bytes = self.bytes.split_off(..8 * N)?;
        Some(std::array::from_fn(|index| f64::from_le_bytes(bytes.as_chunks().0[index])))
    }
}

#[expect(clippy::cast_precision_loss, reason = "counts and times are below 2^53")]
fn float(number: u64) -> f64 {
    number as f64
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "they are whole")]
fn whole(number: f64) -> Option<u64> {
    (number > NONE).then_some(number as u64)
}

fn micros(time: Nanos) -> f64 {
    float(time.div_ceil(1000))
}

fn length(micros: f64) -> Option<Nanos> {
    whole(micros).map(|micros| micros.saturating_mul(1000))
}

#[cfg(test)]
#[path = "../../../tests/unit/script.rs"]
mod tests;
