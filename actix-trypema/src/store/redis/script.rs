//! How orders are packed for `decide.lua`.
//!
//! `KEYS` are the clients. `ARGV[1]` is a list of steps, and the other arguments are policies, which many
//! steps share. A step has a part for each of a job's orders. A part has four numbers of two bytes: how
//! many equal jobs the step stands for, how many parts follow, and the indexes of its key and its policy.
//! Then comes its action, with four numbers. The reply has an element for each step: its parts' answers,
//! or a pair of those and the error that kept it from being saved.
//!
//! Other numbers are little-endian doubles, times are microseconds, and `NONE` stands for no value.

use std::sync::LazyLock;

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use redis::Cmd;

use super::lua::LuaScript;
use crate::{
    clock::{Clock, Nanos, SECOND},
    limit::{RuleKind, Strategy},
    record::{Action, Config, Entry, Grant, Quota, Settle},
    store::remote::Order,
};

/// Declares numbers for Rust, and under the same names for Lua.
macro_rules! shared_constants {
    ($($name:ident = $value:literal),* $(,)?) => {
        $(pub(super) const $name: u8 = $value;)*
        const LUA_CONSTANTS: &str = concat!($("local ", stringify!($name), " = ", $value, "\n"),*);
    };
}

shared_constants! {
    // Actions.
    SPEND = 0, HOLD = 1, RENEW = 2, SETTLE = 3, READ = 4, RESET = 5, SET_OVERRIDE = 6,
    CLEAR_OVERRIDES = 7, COUNT_SLOTS = 8, ADD_SHED_LOAD = 9, TOUCH = 10, SET_BLOCK = 11, GRANT = 12,
    UNBLOCK = 13, INSPECT = 14,
    // Kinds of rule.
    SLIDING_RULE = 0, CALENDAR_RULE = 1, AT_ONCE_RULE = 2, BUCKET_RULE = 3,
    // What an answer says, and which further fields it has.
    IS_REFUSED = 1, IS_PROVISIONAL = 2, HAS_SHARE = 4, HAS_LEASE = 8, HAS_ZERO_OVERRIDE = 16,
    NOT_SAVED = 32, WAS_DAMAGED = 64, STARTS_BLOCK = 128,
    // What became of a grant.
    GRANT_ADDED = 0, GRANT_REPEATED = 1, GRANT_EXPIRED = 2, GRANT_FULL = 3,
}

pub(super) const NONE: f64 = -1.0;

pub(super) const START: &str = include_str!("start.lua");
pub(super) const RECORD: &str = include_str!("record.lua");
pub(super) static SCRIPT: LazyLock<LuaScript> = LazyLock::new(|| {
    let parts = [
        LUA_CONSTANTS,
        START,
        include_str!("plain.lua"),
        RECORD,
        include_str!("billing.lua"),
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
        pack(&mut policy, [self.config.hard_limit_factor, micros(self.config.factor_lifetime)]);
        policy.push(terms.block_for.len().try_into().unwrap_or(u8::MAX));
        order.quotas().for_each(|quota| self.pack_rule(&quota, &order.drawn, &mut policy));
        for &length in terms.block_for {
            pack(&mut policy, [micros(length)]);
        }
        policy
    }

    fn pack_rule(&self, quota: &Quota, drawn: &[Entry], out: &mut Vec<u8>) {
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
            let drawn = if quota.takes_credit { drawn } else { &[] };
            pack(
                out,
                [matches!(kind, RuleKind::Month(_)).into(), 16 * drawn.len() as u64].map(float),
            );
            for entry in drawn {
                pack(out, [micros(entry.expires), float(entry.amount)]);
            }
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
        Action::Inspect => (INSPECT, [0.0; 4]),
        Action::Unblock => (UNBLOCK, [0.0; 4]),
        Action::Touch => (TOUCH, [0.0; 4]),
        Action::Reset => (RESET, [0.0; 4]),
        Action::Block(length) => (SET_BLOCK, [micros(length), 0.0, 0.0, 0.0]),
        Action::Override { seconds, limit } => {
            (SET_OVERRIDE, [seconds.into(), limit, 0, 0].map(float))
        }
        Action::ClearOverrides => (CLEAR_OVERRIDES, [0.0; 4]),
        Action::Grant(Grant { id: [first, second], amount, expires }) => {
            (GRANT, [float(first), float(second), float(amount), micros(expires)])
        }
    }
}

fn pack<const N: usize>(out: &mut Vec<u8>, numbers: [f64; N]) {
    out.extend_from_slice(numbers.map(f64::to_le_bytes).as_flattened());
}

#[expect(clippy::cast_precision_loss, reason = "counts and times are below 2^53")]
fn float(number: u64) -> f64 {
    number as f64
}

fn micros(time: Nanos) -> f64 {
    float(time.div_ceil(1000))
}

#[cfg(test)]
#[path = "../../../tests/unit/script.rs"]
mod tests;
