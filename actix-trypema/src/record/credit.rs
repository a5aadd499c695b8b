//! Credit, which pays for what the longest calendar window cannot.
//!
//! The window counts the whole cost, and notes beside it how much of that credit has paid. What a charge
//! drew comes back with its settlement, so each part returns to the credit that it came from.

use super::{
    calendar::Calendar,
    ledger::Entry,
    open::OpenRecord,
    operation::Grant,
    outcome::GrantResult,
    quota::{Balance, Quota},
    series::{Kind, Series, SeriesId},
};
use crate::{
    clock::{Nanos, SECOND},
    limit::MAX_COUNT,
};

const CREDIT: SeriesId = Kind::CREDIT.of(0);
const GRANTS: SeriesId = Kind::GRANTS.of(0);

/// When credit without an end expires: the start of the year 2200.
pub const NEVER: Nanos = 7_258_118_400 * SECOND;
const REMEMBERED_FOR: Nanos = 7 * 86_400 * SECOND;
/// A client's record is rewritten with each of its requests, so these keep it small.
const MAX_GRANTS: usize = 1000;
const MAX_EXPIRIES: usize = 100;

/// Whether the client may have credit, or has used any in a period that is not over.
#[inline(always)]
pub fn is_involved(open: &OpenRecord<'_>) -> bool {
    open.record.has_kind(|kind| matches!(kind, Kind::CREDIT | Kind::PAID))
}

pub fn left(open: &mut OpenRecord<'_>) -> u64 {
    open.total(CREDIT)
}

pub fn grant(open: &mut OpenRecord<'_>, Grant { id, amount, expires }: Grant) -> GrantResult {
    let entries = |series: &mut Series| series.entries().filter(|it| it.amount > 0).collect();
    let halves: Vec<_> = open.current(GRANTS).map(entries).unwrap_or_default();
    if halves.chunks(2).any(|pair| pair.iter().map(|half| half.amount).eq(id)) {
        return GrantResult::Repeated;
    }
    if expires <= open.now.unix {
        return GrantResult::Expired;
    }
    let credits: Vec<_> = open.current(CREDIT).map(entries).unwrap_or_default();
    let others = credits.iter().filter(|it| it.expires != expires).count();
    if halves.len() >= 2 * MAX_GRANTS || others >= MAX_EXPIRIES || left(open) + amount > MAX_COUNT {
        return GrantResult::Full;
    }
    open.current_or_new(CREDIT).add(Entry { expires, amount }, 1);
    let forgotten = open.now.steady + REMEMBERED_FOR;
    let grants = open.current_or_new(GRANTS);
    for half in id {
        grants.start_entry(forgotten);
        grants.newest.amount = half;
    }
    GrantResult::Added
}

/// The room that credit adds to the window that takes it. What the quota has used must be read.
#[inline(never)]
pub fn balance(open: &mut OpenRecord<'_>, quota: Quota) -> Balance {
    if quota.is_overridden && quota.limit() == Some(0) {
        return Balance::default();
    }
    let calendar = Calendar(quota.rule.kind);
    let (left, paid) = (left(open), open.total(calendar.paid_id()).min(quota.used));
    // Credit is for what is spent from now on, and not for what is past the limit already.
    let debt = if left > 0 { quota.used.saturating_sub(quota.capacity() + paid) } else { 0 };
    let may_come_back = open.total(calendar.holds_id()) + quota.prior.counted;
    let credit = left + paid.min(may_come_back);
    Balance { added_room: paid + left + debt, credit, ..Balance::default() }
}

/// Pays for the part of an amount that the limit has no room for, before the window counts it. Returns
/// what it drew.
pub fn pay(open: &mut OpenRecord<'_>, quota: &Quota, amount: u64) -> Vec<Entry> {
    let short = amount.saturating_sub(room_in_limit(open, quota, 0));
    let drawn = draw(open, short);
    Calendar(quota.rule.kind).note_paid(open, sum(&drawn));
    drawn
}

/// Has credit pay for `due` in place of `charged`, for which `drawn` was taken, before the window is told.
#[inline(never)]
pub fn settle(
    open: &mut OpenRecord<'_>,
    quota: Quota,
    charged_at: Nanos,
    drawn: &[Entry],
    (charged, due): (u64, u64),
) {
    if drawn.is_empty() && open.live(CREDIT).is_none() {
        return;
    }
    let (calendar, paid) = (Calendar(quota.rule.kind), sum(drawn));
    let within_limit = charged.saturating_sub(paid);
    if calendar.has_left(open, charged_at) {
        give_back(open, drawn, due.saturating_sub(within_limit));
        pay(open, &quota, due.saturating_sub(charged));
        return;
    }
    let room = if open.was_reset_since(charged_at) {
        room_in_limit(open, &quota, 0)
    } else {
        calendar.refund_paid(open, paid);
        room_in_limit(open, &quota, charged).max(within_limit)
    };
    let short = due.saturating_sub(room);
    // What it keeps of its own draw pays even if that credit has expired since.
    let kept = short.min(paid);
    give_back(open, drawn, kept);
    let more = draw(open, short - kept);
    calendar.note_paid(open, kept + sum(&more));
}

/// What is left of the window's limit without credit, once `refund` has gone back.
fn room_in_limit(open: &mut OpenRecord<'_>, quota: &Quota, refund: u64) -> u64 {
    let calendar = Calendar(quota.rule.kind);
    let used = open.total(calendar.id()).saturating_sub(refund + open.total(calendar.paid_id()));
    quota.capacity().saturating_sub(used)
}

/// Takes as much of the amount as there is, from the credit that expires first.
fn draw(open: &mut OpenRecord<'_>, mut amount: u64) -> Vec<Entry> {
    let mut drawn = Vec::new();
    while let Some(credit) = open.current(CREDIT).filter(|it| amount > 0 && it.total() > 0) {
        let expires = credit.oldest().expires;
        let taken = credit.remove(Entry { expires, amount }, 1);
        drawn.push(Entry { expires, amount: taken });
        amount -= taken;
    }
    drawn
}

/// Returns all but the first `kept` of what was drawn, unless its credit has expired.
fn give_back(open: &mut OpenRecord<'_>, drawn: &[Entry], mut kept: u64) {
    for &Entry { expires, amount } in drawn {
        if amount > kept && expires > open.now.unix {
            open.current_or_new(CREDIT).add(Entry { expires, amount: amount - kept }, 1);
        }
        kept = kept.saturating_sub(amount);
    }
}

fn sum(drawn: &[Entry]) -> u64 {
    drawn.iter().map(|entry| entry.amount).sum()
}
