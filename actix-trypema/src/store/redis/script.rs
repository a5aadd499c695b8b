//! How an operation is packed for `decide.lua`, and how its decision is read from the answer.
//!
//! All numbers are little-endian doubles, times are microseconds, and `NONE` stands for no value.

use std::{collections::HashMap, sync::LazyLock, time::Duration};

use super::transport::{LuaScript, Part};
use crate::{
    clock::{SECOND, nanos},
    limit::{RuleKind, Strategy},
    store::{
        decision::{Lease, Quota, Refusal, Verdict},
        operation::{Action, Charge, Operation, Ticket},
        settings::Settings,
    },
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
    SPEND = 0, HOLD = 1, REFUND = 2, SETTLE = 3, READ = 4, RESET = 5, SET_OVERRIDE = 6,
    CLEAR_OVERRIDES = 7, COUNT_SLOTS = 8, ADD_SHED_LOAD = 9, TOUCH = 10, SET_BLOCK = 11,
    // Kinds of rule.
    SLIDING_RULE = 0, CALENDAR_RULE = 1, AT_ONCE_RULE = 2, BUCKET_RULE = 3,
    // What an answer says, and which further fields it has.
    IS_REFUSED = 1, IS_PROVISIONAL = 2, HAS_SHARE = 4, HAS_LEASE = 8, HAS_ZERO_OVERRIDE = 16,
    NOT_SAVED = 32, WAS_DAMAGED = 64, STARTS_BLOCK = 128,
}

const NONE: f64 = -1.0;
/// A series counts its entries in 16 bits.
const MAX_BUCKETS: u64 = 50_000;

pub(super) const RECORD: &str = include_str!("record.lua");
pub(super) static SCRIPT: LazyLock<LuaScript> = LazyLock::new(|| {
    let parts = [LUA_CONSTANTS, RECORD, include_str!("rules.lua"), include_str!("decide.lua")];
    LuaScript::new(inline_constants(&parts.concat()))
});

/// Puts the value of each top-level `local` with a name in capitals where that name is used. Lua would
/// otherwise capture them anew for every function on every call, which is a third of a lone call's time.
fn inline_constants(source: &str) -> String {
    let mut constants = HashMap::<&str, String>::new();
    let mut script = String::new();
    for line in source.lines() {
        let substitute = |text: &str, constants: &HashMap<&str, String>| -> String {
            let is_in_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
            let words = text.split_inclusive(|c| !is_in_word(c)).map(|piece| {
                let word = piece.trim_end_matches(|c| !is_in_word(c));
                constants.get(word).map_or(piece.into(), |value| piece.replacen(word, value, 1))
            });
            words.collect()
        };
        match line.strip_prefix("local ").and_then(|rest| rest.split_once(" = ")) {
            Some((names, values)) if names.starts_with(char::is_uppercase) => {
                for (name, value) in names.split(", ").zip(values.split(", ")) {
                    constants.insert(name, format!("({})", substitute(value, &constants)));
                }
            }
            _ => script += &substitute(line, &constants),
        }
        script.push('\n');
    }
    script
}

/// What the store asks of the script for itself.
#[derive(Clone, Copy)]
pub(super) enum Errand {
    /// Takes `freed` from this instance's count of the client's slots, keeps that count within
    /// `least..=most`, and renews it.
    CountSlots { freed: u64, least: u64, most: u64 },
    /// Adds what was shed in process to the load that one window has seen.
    AddShedLoad { quota: usize, cost: u64 },
    /// Saves the record as it is, which needs every right that a decision does.
    Touch,
}

/// Packs the operations of one backend.
pub(super) struct Packer {
    pub settings: Settings,
    /// Names this backend's slots in a record.
    pub instance: u32,
}

impl Packer {
    pub fn operation(&self, operation: &Operation) -> Part {
        let body = match operation.action {
            Action::Spend(spend) => {
                let draw = if operation.terms.strategy == Strategy::Suppressed {
                    fastrand::f64()
                } else {
                    0.0
                };
                let action = if spend.charge == Charge::Held { HOLD } else { SPEND };
                body(action, [float(spend.cost), float(spend.lease), draw])
            }
            Action::Settle(settle) => {
                let since = if let Ticket::Redis { time } = settle.ticket { time } else { 0 };
                let action = if settle.was_held { SETTLE } else { REFUND };
                body(action, [settle.charged, settle.cost, since].map(float))
            }
            Action::Read | Action::FreeSlot | Action::WithdrawSlot | Action::EndSlot => {
                body(READ, [])
            }
            Action::Reset => body(RESET, []),
            Action::Block(length) => body(SET_BLOCK, [micros(length)]),
            Action::Override { seconds, limit } => {
                body(SET_OVERRIDE, [seconds.into(), float(limit)])
            }
            Action::ClearOverrides => body(CLEAR_OVERRIDES, []),
        };
        self.part(operation, body)
    }

    /// The errand, for the operation's client and under its rules.
    pub fn errand(&self, operation: &Operation, errand: Errand) -> Part {
        let body = match errand {
            Errand::CountSlots { freed, least, most } => {
                body(COUNT_SLOTS, [freed, least, most].map(float))
            }
            Errand::AddShedLoad { quota, cost } => {
                body(ADD_SHED_LOAD, [quota as u64 + 1, cost].map(float))
            }
            Errand::Touch => body(TOUCH, []),
        };
        self.part(operation, body)
    }

    /// Its argument is the operation's policy, which `parse_policy` reads.
    fn part(&self, operation: &Operation, body: [u8; 25]) -> Part {
        let (terms, quotas) = (&operation.terms, &operation.decision.quotas);
        let mut argument = Vec::with_capacity(32 + 72 * quotas.len());
        argument.extend([terms.strategy == Strategy::Suppressed, terms.is_shadow].map(u8::from));
        let factor_lifetime = Duration::from_millis(self.settings.factor_cache.as_milliseconds());
        let hard_limit_factor = self.settings.hard_limit_factor.as_multiplier();
        let block_for = terms.block_for.unwrap_or_default();
        pack(&mut argument, [micros(block_for), hard_limit_factor, micros(factor_lifetime)]);
        for quota in quotas {
            self.pack_rule(quota, &mut argument);
        }
        Part { key: terms.namespace.key_text(&operation.key), argument, body }
    }

    fn pack_rule(&self, quota: &Quota, out: &mut Vec<u8>) {
        let kind = quota.rule.kind;
        out.push(match kind {
            RuleKind::Sliding(_) => SLIDING_RULE,
            RuleKind::Calendar(..) | RuleKind::Month(_) => CALENDAR_RULE,
            RuleKind::Bucket(..) => BUCKET_RULE,
            RuleKind::AtOnce => AT_ONCE_RULE,
        });
        pack(out, [quota.capacity(), quota.paid.counted, quota.paid.covered].map(float));
        if !kind.is_window() {
            return pack(out, [quota.demand(1), self.instance.into(), quota.used].map(float));
        }
        let width =
            self.settings.bucket_width(kind.seconds()).max(nanos(kind.length()) / MAX_BUCKETS);
        // A period's costs all expire together, and another period's must be kept apart.
        let width = if kind.is_calendar() { SECOND } else { width };
        pack(out, [kind.seconds().into(), float(width / 1000)]);
        if let Some(refill) = quota.refill() {
            pack(out, [float(refill)]);
        } else if kind.is_calendar() {
            let period = kind.period(self.settings.clock.unix_time() / SECOND);
            let turns = [period.start, period.end, kind.period(period.end).end];
            pack(out, turns.map(|seconds| float(seconds) * 1e6));
        }
    }
}

/// An action, and up to three numbers for it.
fn body<const N: usize>(action: u8, numbers: [f64; N]) -> [u8; 25] {
    let mut body = [0; 25];
    body[0] = action;
    body[1..][..8 * N].copy_from_slice(numbers.map(f64::to_le_bytes).as_flattened());
    body
}

fn pack<const N: usize>(out: &mut Vec<u8>, numbers: [f64; N]) {
    out.extend_from_slice(numbers.map(f64::to_le_bytes).as_flattened());
}

/// The answers to one step's parts, the last part's first.
pub(super) struct Answers<'a> {
    pub bytes: &'a [u8],
    /// The job's place among the equal ones that the step stood for, from 1.
    pub place: u64,
}

/// What an answer says beyond the decision.
pub(super) struct Notes {
    /// In microseconds, on the clock of the client's record.
    pub time: u64,
    pub is_saved: bool,
    pub was_damaged: bool,
}

impl Answers<'_> {
    /// Fills in the decision, as it would be had the operation been sent alone. A lease's `expires`
    /// counts from when it was asked for. `None` if the answer is cut short.
    pub fn read_into(&mut self, operation: &mut Operation) -> Option<Notes> {
        let flags = *self.bytes.split_off_first()?;
        let has = |flag: u8| flags & flag != 0;
        let [admitted, time] = self.numbers()?.map(whole);
        let (admitted, time, is_saved) = (admitted?, time?, !has(NOT_SAVED));
        let (cost, is_spend) = (operation.cost(), operation.spend().is_some());
        let decision = &mut operation.decision;
        for quota in &mut decision.quotas {
            let [own_limit, used, frees_in] = self.numbers()?;
            (quota.own_limit, quota.used) = (whole(own_limit), whole(used)?);
            quota.frees_in = duration(frees_in).map_or(0, nanos);
        }
        decision.is_read = true;
        if has(HAS_ZERO_OVERRIDE) {
            decision.apply_zero_override();
        }
        if has(HAS_SHARE) {
            decision.factor = Some(self.numbers::<1>()?[0]);
        }
        let [lease, lifetime] = if has(HAS_LEASE) { self.numbers()? } else { [0.0; 2] };
        let lease = Lease { amount: whole(lease)?, expires: duration(lifetime).map_or(0, nanos) };
        let starts_block = has(STARTS_BLOCK) && self.place == admitted + 1;
        let refusal = if has(IS_REFUSED) {
            Some(Refusal { is_provisional: has(IS_PROVISIONAL), starts_block, ..self.refusal()? })
        } else {
            None
        };

        let is_admitted = self.place <= admitted;
        // The script's totals include the lease, and what the requests behind this one spent.
        let others = if is_saved { admitted.saturating_sub(self.place) } else { admitted };
        for quota in &mut decision.quotas {
            quota.used = quota.used.saturating_sub(others * quota.takes(cost) + lease.amount);
        }
        match refusal {
            _ if is_admitted => {
                decision.verdict = Verdict::Admitted;
                decision.ticket = is_saved.then_some(Ticket::Redis { time });
                decision.lease = (is_saved && lease.amount > 0).then_some(lease);
            }
            Some(_) if is_spend && decision.refuse_if_hopeless(cost) => {}
            Some(refusal) if refusal.quota < decision.quotas.len() => decision.refuse(refusal),
            Some(_) => return None,
            None if is_spend => {}
            None => decision.verdict = Verdict::Admitted,
        }
        Some(Notes { time, is_saved, was_damaged: has(WAS_DAMAGED) })
    }

    fn refusal(&mut self) -> Option<Refusal> {
        let [rule, wait, room, blocked_for] = self.numbers()?;
        Some(Refusal {
            quota: usize::try_from(whole(rule - 1.0)?).ok()?,
            wait: duration(wait),
            remaining_after_waiting: whole(room),
            blocked_for: duration(blocked_for),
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

fn micros(length: Duration) -> f64 {
    (length.as_secs_f64() * 1e6).round()
}

fn duration(micros: f64) -> Option<Duration> {
    whole(micros).map(Duration::from_micros)
}
