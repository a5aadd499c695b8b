//! Reads the script's answers, which `script.rs` lays out.

use std::time::Duration;

use smallvec::SmallVec;

use super::script::{
    GRANT_ADDED, GRANT_EXPIRED, GRANT_FULL, GRANT_REPEATED, HAS_LEASE, HAS_SHARE,
    HAS_ZERO_OVERRIDE, IS_PROVISIONAL, IS_REFUSED, NONE, NOT_SAVED, STARTS_BLOCK, WAS_DAMAGED,
};
use crate::{
    clock::Nanos,
    error::BackendFailure,
    record::{
        Action, Balance, Config, Details, Entry, GrantResult, OpenRecord, Outcome, Quota, Refusal,
        Ticket, Verdict, bytes, stored_quotas, tightest,
    },
    store::remote::{Lease, Order, Reply},
};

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
            let later = others * quota.takes(order.cost());
            quota.used = quota.used.saturating_sub(later + lease.amount);
            if order.is_held() {
                quota.balance.held = quota.balance.held.saturating_sub(later);
            }
        }
        if let Some(quota) = details.quotas.iter().find(|quota| quota.takes_credit) {
            let each = quota.takes(order.cost());
            let own = if self.place <= admitted { each } else { 0 };
            details.drawn = share_of(&details.drawn, others * each, own);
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
        if order.action.shows_credit(&order.rules) {
            self.billing(details)?;
        }
        if order.action == Action::Inspect {
            details.stored = self.stored(order)?;
        }
        if has_zero_override {
            details.apply_zero_override();
        }
        details.is_read = true;
        Some(outcome)
    }

    /// What `describe_billing` packs.
    fn billing(&mut self, details: &mut Details) -> Option<()> {
        for quota in details.quotas.iter_mut().filter(|quota| quota.rule.kind.is_calendar()) {
            let [added_room, credit, held, previous, in_earlier_period] =
                self.numbers()?.map(whole);
            quota.balance = Balance {
                added_room: added_room?,
                credit: credit?,
                held: held?,
                previous: previous?,
                in_earlier_period: in_earlier_period?,
            };
            if quota.is_overridden {
                quota.set_override(quota.rule.limit?);
            }
        }
        let [credit, grant, draws] = self.numbers()?.map(whole);
        details.credit = credit?;
        details.grant = match grant.and_then(|code| u8::try_from(code).ok()) {
            Some(GRANT_ADDED) => Some(GrantResult::Added),
            Some(GRANT_REPEATED) => Some(GrantResult::Repeated),
            Some(GRANT_EXPIRED) => Some(GrantResult::Expired),
            Some(GRANT_FULL) => Some(GrantResult::Full),
            _ => None,
        };
        for _ in 0..draws? {
            let [expires, amount] = self.numbers()?;
            details.drawn.push(Entry { expires: length(expires)?, amount: whole(amount)? });
        }
        Some(())
    }

    fn stored(&mut self, order: &Order) -> Option<Vec<Quota>> {
        // Nothing in it bears on what is read.
        const CONFIG: Config = Config {
            window: 0,
            bucket_size: None,
            hard_limit_factor: 1.0,
            factor_lifetime: 0,
            instance: Some(0),
        };
        let [unix, size] = self.numbers()?;
        let value = self.bytes.split_off(..usize::try_from(whole(size)?).ok()?)?;
        let Some((mut record, now)) = bytes::decode(value, length(unix)?) else {
            return Some(Vec::new());
        };
        let mut open = OpenRecord { record: &mut record, now, config: &CONFIG, archive: None };
        Some(stored_quotas(&mut open, order.terms.strategy))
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

/// One job's part of what several equal ones drew: at most `own`, before the last `later` of it. The
/// first jobs had the limit's room, so it is counted from the end.
fn share_of(drawn: &[Entry], mut later: u64, mut own: u64) -> Vec<Entry> {
    let mut share = Vec::new();
    for &Entry { expires, amount } in drawn.iter().rev() {
        let taken = amount.saturating_sub(later).min(own);
        later = later.saturating_sub(amount);
        own -= taken;
        if taken > 0 {
            share.insert(0, Entry { expires, amount: taken });
        }
    }
    share
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "they are whole")]
fn whole(number: f64) -> Option<u64> {
    (number > NONE).then_some(number as u64)
}

fn length(micros: f64) -> Option<Nanos> {
    whole(micros).map(|micros| micros.saturating_mul(1000))
}
