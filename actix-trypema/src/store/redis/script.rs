//! What `decide.lua` is asked and answers, and how both are packed.

use std::{sync::LazyLock, time::Duration};

use redis::Script;

use crate::{
    error::ConfigError,
    key::KeyText,
    limit::{Quota, Quotas, Refusal, Strategy, unix_time},
    store::{
        counter::{Command, Plan},
        settings::Settings,
    },
};

pub(super) const RECORD: &str = include_str!("record.lua");
pub(super) static SOURCE: LazyLock<String> =
    LazyLock::new(|| [RECORD, include_str!("decide.lua")].concat());
pub(super) static HASH: LazyLock<String> =
    LazyLock::new(|| Script::new(&SOURCE).get_hash().to_owned());

/// A series counts its entries in 16 bits.
const MAX_BUCKETS: u32 = 50_000;

/// A plan, with the backend's settings that the script needs.
pub(super) struct ScriptPolicy {
    pub plan: Plan,
    /// A small number that no other namespace of the backend has.
    pub namespace_id: usize,
    pub stem: KeyText,
    pub hard_limit_factor: f64,
    factor_lifetime: Duration,
    bucket_widths: Vec<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operation {
    /// With `if_known`, a client that has no record gets none, and no decision.
    Spend {
        cost: u64,
        is_held: bool,
        lease: u64,
        slot: Option<u64>,
        if_known: bool,
    },
    /// Takes back `refund` of what was charged at the time `since`, and charges `cost` whatever the
    /// limit.
    Amend {
        since: u64,
        was_held: bool,
        refund: u64,
        cost: u64,
    },
    /// Adds to the load offered to one window what was shed in process.
    Shed {
        quota: usize,
        cost: u64,
    },
    RenewSlot(u64),
    FreeSlot(u64),
    Manage(Command),
    /// Saves the record as it is, which needs every right that a decision does.
    Touch,
}

/// The script's answer to one operation.
#[derive(Clone)]
pub(super) struct ScriptAnswer {
    /// How many of the operation's requests were admitted. The others get the refusal.
    pub admitted: u64,
    pub is_unknown: bool,
    pub refusal: Option<Refusal>,
    pub quotas: Quotas,
    pub factor: Option<f64>,
    /// The time on the client's record, by which an amendment finds this charge.
    pub time: u64,
    pub lease: u64,
    pub lease_lifetime: Duration,
}

impl ScriptPolicy {
    pub fn new(plan: &Plan, namespace_id: usize, settings: &Settings) -> Result<Self, ConfigError> {
        let mut bucket_widths = Vec::new();
        for rate in plan.timed_rates() {
            // Trypema keeps a bucket open for a millisecond longer than its size.
            let size = settings.for_window(rate.window.seconds)?.bucket().as_milliseconds();
            let width = Duration::from_millis(size + 1);
            bucket_widths.push(width.max(rate.window.length() / MAX_BUCKETS));
        }
        Ok(Self {
            plan: plan.clone(),
            namespace_id,
            stem: KeyText::stem(&plan.namespace),
            hard_limit_factor: settings.hard_limit_factor.as_multiplier(),
            factor_lifetime: Duration::from_millis(settings.factor_cache.as_milliseconds()),
            bucket_widths,
        })
    }

    pub fn pack(&self, limits: &[Option<u64>]) -> Vec<u8> {
        let quotas = self.plan.quotas(limits);
        let mut numbers = vec![
            f64::from(u8::from(self.plan.strategy == Strategy::Suppressed)),
            micros(self.plan.block_for.unwrap_or_default()),
            self.hard_limit_factor,
            micros(self.factor_lifetime),
            quotas.get(self.bucket_widths.len()).map_or(-1.0, |slots| float(slots.capacity())),
        ];
        for (quota, width) in quotas.iter().zip(&self.bucket_widths) {
            numbers.extend([float(quota.window.seconds), float(quota.capacity()), micros(*width)]);
            let turns = quota.window.is_calendar().then(|| {
                let period = quota.window.period(unix_time().as_secs());
                [period.start, period.end, quota.window.period(period.end).end]
            });
            numbers.extend(turns.unwrap_or_default().map(|seconds| float(seconds) * 1e6));
        }
        numbers.into_iter().flat_map(f64::to_le_bytes).collect()
    }
}

impl Operation {
    /// `key` and `argument` are the places of the client and the policy, from 1.
    pub fn pack(self, policy: &ScriptPolicy, [key, argument, times]: [u16; 3], out: &mut Vec<u8>) {
        let (kind, cost, extra, detail) = match self {
            Self::Spend { cost, is_held, lease, slot, if_known } => (
                u8::from(is_held) + 128 * u8::from(if_known),
                cost,
                slot.unwrap_or(lease),
                fastrand::f64(),
            ),
            Self::Amend { since, was_held, refund, cost } => {
                (2 + u8::from(was_held), refund, cost, float(since))
            }
            Self::Shed { quota, cost } => (4, cost, quota as u64 + 1, 0.0),
            Self::Manage(Command::Read) => (5, 0, 0, 0.0),
            Self::Manage(Command::Reset) => (6, 0, 0, 0.0),
            Self::Manage(Command::Override { window, limit }) => {
                let shorter = policy.plan.rates.iter().filter(|rate| rate.window < window);
                (7, limit, shorter.count() as u64 + 1, 0.0)
            }
            Self::Manage(Command::ClearOverrides) => (8, 0, 0, 0.0),
            Self::Touch => (9, 0, 0, 0.0),
            Self::RenewSlot(id) => (10, id, 0, 0.0),
            Self::FreeSlot(id) => (11, id, 0, 0.0),
        };
        out.push(kind);
        for place in [key, argument, times] {
            out.extend_from_slice(&place.to_le_bytes());
        }
        for number in [float(cost), float(extra), detail] {
            out.extend_from_slice(&number.to_le_bytes());
        }
    }
}

/// Reads answers from the script's reply, in the order of their operations.
pub(super) struct Answers<'a>(pub &'a [u8]);

impl Answers<'_> {
    /// `None` if Redis could not save the operation, or the reply is cut short.
    pub fn next(&mut self, mut quotas: Quotas) -> Option<ScriptAnswer> {
        let [state, admitted, time, factor, lease, lease_lifetime] = self.numbers()?;
        for quota in &mut quotas {
            let [own_limit, used, frees_in] = self.numbers()?;
            *quota = Quota {
                limit: whole(own_limit).or(quota.limit),
                is_overridden: own_limit >= 0.0,
                used: whole(used)?,
                frees_in: duration(frees_in),
                ..*quota
            };
        }
        let refusal = match whole(state)? {
            0 | 4 => None,
            state @ (1 | 2) => {
                let [quota, wait, room, blocked_for] = self.numbers()?;
                Some(Refusal {
                    quota: usize::try_from(whole(quota - 1.0)?).ok()?,
                    wait: duration(wait),
                    remaining_after_waiting: whole(room),
                    blocked_for: duration(blocked_for),
                    is_provisional: state == 2,
                })
            }
            _ => return None,
        };
        Some(ScriptAnswer {
            admitted: whole(admitted)?,
            is_unknown: whole(state)? == 4,
            refusal,
            quotas,
            factor: (factor >= 0.0).then_some(factor),
            time: whole(time)?,
            lease: whole(lease)?,
            lease_lifetime: duration(lease_lifetime).unwrap_or_default(),
        })
    }

    fn numbers<const N: usize>(&mut self) -> Option<[f64; N]> {
        let (bytes, rest) = self.0.split_at_checked(8 * N)?;
        self.0 = rest;
        Some(std::array::from_fn(|index| f64::from_le_bytes(bytes.as_chunks().0[index])))
    }
}

#[expect(clippy::cast_precision_loss, reason = "counts and times are below 2^53")]
fn float(number: u64) -> f64 {
    number as f64
}

/// The script writes -1 for none.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "they are whole")]
fn whole(number: f64) -> Option<u64> {
    (number >= 0.0).then_some(number as u64)
}

fn micros(length: Duration) -> f64 {
    (length.as_secs_f64() * 1e6).round()
}

fn duration(micros: f64) -> Option<Duration> {
    whole(micros).map(Duration::from_micros)
}
