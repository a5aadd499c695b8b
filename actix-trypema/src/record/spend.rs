//! The steps of a spend: judging it, and then charging or refusing it.

use std::time::Duration;

use super::{
    blocks::{self, Blocked},
    calendar::Calendar,
    counter::{Counter, in_force, read, read_all},
    credit,
    open::OpenRecord,
    operation::{Operation, Spend},
    outcome::{Refusal, Ticket, Verdict},
    overrides,
    quota::{Quota, Standing},
    series::Kind,
    shedding::{self, Load},
};
use crate::{
    clock::Nanos,
    limit::{MAX_COUNT, Strategy},
};

/// Whether the cost fits under every rule. If so, the outcome gets the standing that it would leave.
#[inline(always)]
pub fn fits(open: &mut OpenRecord<'_>, operation: &mut Operation<'_>, cost: u64) -> bool {
    let (mut tightest, mut is_overridden) = (None::<Standing>, false);
    let has_room = Quota::all(
        operation.rules,
        operation.priors,
        #[inline(always)]
        |quota| {
            let mut quota = read(open, quota, operation.terms.strategy);
            if !quota.has_room_for(cost) {
                return false;
            }
            quota.used += quota.needs(cost);
            is_overridden |= quota.is_overridden;
            let is_tighter =
                |it: &Standing| tightest.is_none_or(|other| it.remaining() <= other.remaining());
            tightest = quota.standing().filter(is_tighter).or(tightest);
            true
        },
    );
    operation.wants_details |= is_overridden;
    operation.outcome.standing = tightest;
    has_room && !is_barred(open, operation)
}

/// Whether the client is refused whatever its windows have left.
#[inline(always)]
fn is_barred(open: &OpenRecord<'_>, operation: &Operation<'_>) -> bool {
    open.record.has_kind(|kind| matches!(kind, Kind::OVERRIDE | Kind::BLOCK | Kind::MANUAL_BLOCK))
        && (overrides::any_is_zero(open) || Blocked::of(open, operation.terms.blocks()).is_some())
}

/// For a cost that does not fit: whether the suppressed strategy may admit it all the same.
#[cold]
pub fn may_shed(open: &mut OpenRecord<'_>, operation: &mut Operation<'_>, cost: u64) -> bool {
    if operation.terms.strategy != Strategy::Suppressed || is_barred(open, operation) {
        return false;
    }
    describe(open, operation);
    let is_soft = |it: &Quota| it.rule.kind.is_window() && !it.is_too_low_for(cost);
    operation.outcome.quotas().iter().all(|quota| quota.has_room_for(cost) || is_soft(quota))
}

/// Admits or sheds a cost that [`may_shed`] has let pass. Returns whether it is admitted.
#[cold]
pub fn offer(open: &mut OpenRecord<'_>, operation: &mut Operation<'_>, spend: Spend) -> bool {
    let details = operation.outcome.details_mut();
    let is_admitted = shedding::offer(open, details, spend);
    let full =
        details.quotas.iter().rev().find(|quota| quota.remaining() <= quota.needs(spend.cost));
    let standing = full.and_then(Quota::standing).map(|it| Standing::new(it.limit, 0));
    operation.outcome.standing = standing;
    is_admitted
}

#[inline(always)]
pub fn charge(open: &mut OpenRecord<'_>, operation: &mut Operation<'_>, spend: Spend) {
    let (ticket, strategy) = (open.ticket(), operation.terms.strategy);
    if credit::is_involved(open) {
        pay_from_credit(open, operation, spend.cost);
    }
    Quota::all(
        operation.rules,
        operation.priors,
        #[inline(always)]
        |quota| {
            let quota = in_force(open, quota);
            let counter = Counter::of(&quota, strategy);
            match quota.takes(spend.cost) {
                0 => {}
                amount if spend.is_held => counter.hold(open, ticket, amount),
                amount => counter.charge(open, amount),
            }
            true
        },
    );
    if strategy == Strategy::Suppressed {
        add_load(open, operation, spend.cost);
    }
    operation.outcome.verdict = Verdict::Admitted;
    operation.outcome.ticket = Some(Ticket::Charged(ticket));
    if operation.terms.is_metered {
        note_final_costs(open, operation);
    }
}

#[inline(never)]
fn pay_from_credit(open: &mut OpenRecord<'_>, operation: &mut Operation<'_>, cost: u64) {
    let Some(quota) = operation.quotas().find(|quota| quota.takes_credit) else { return };
    let drawn = credit::pay(open, &in_force(open, quota), quota.takes(cost));
    if !drawn.is_empty() {
        operation.outcome.details_mut().drawn = drawn;
        operation.wants_details = true;
    }
}

/// Tells the final costs in each calendar window: in the outcome itself if there is room, as details take
/// as long as the decision.
#[inline(never)]
fn note_final_costs(open: &mut OpenRecord<'_>, operation: &mut Operation<'_>) {
    let calendars = operation.rules.iter().filter(|rule| rule.kind.is_calendar());
    for (index, rule) in calendars.enumerate() {
        match operation.outcome.final_costs.get_mut(index) {
            Some(total) => *total = Calendar(rule.kind).final_costs(open),
            None => operation.wants_details = true,
        }
    }
}

/// Counts an admitted cost in the load that each window is shed by.
#[inline(never)]
fn add_load(open: &mut OpenRecord<'_>, operation: &Operation<'_>, cost: u64) {
    let offered_to = operation.outcome.details.as_ref().and_then(|details| details.offered_to);
    for (index, quota) in operation.quotas().enumerate().filter(|(_, it)| it.rule.kind.is_window())
    {
        let load = Load(quota.rule.kind.seconds());
        match quota.takes(cost) {
            0 => {}
            amount if offered_to == Some(index) => load.note(open, amount),
            amount => load.add(open, amount),
        }
    }
}

/// Says why the cost is refused and for how long, and starts a block if one is due.
#[cold]
pub fn refuse(open: &mut OpenRecord<'_>, operation: &mut Operation<'_>, cost: u64) {
    update_buckets(open, operation);
    describe(open, operation);
    let (terms, outcome) = (operation.terms, &mut *operation.outcome);
    outcome.standing = None;
    if outcome.refuse_if_hopeless(cost) {
        return;
    }
    let details = outcome.details_mut();
    let lacks_slot = |it: &Quota| !it.rule.kind.is_window() && !it.has_room_for(cost);
    let no_slot = details.quotas.iter().position(lacks_slot).map(Refusal::provisional);
    let over_limit = match terms.strategy {
        Strategy::Absolute => longest_wait(open, &details.quotas, cost),
        Strategy::Suppressed => {
            details.offered_to.map(|quota| Refusal { quota, ..Refusal::default() })
        }
    };
    let mut refusal = over_limit.or(no_slot).unwrap_or_default();
    if over_limit.is_some() && !refusal.is_provisional {
        // Shedding names no wait, but a whole window without admissions always ends it.
        let wait = refusal.wait.unwrap_or(details.quotas[refusal.quota].rule.kind.length());
        refusal.starts_block = blocks::start_if_due(open, terms.block_for, wait);
    }
    let blocked = Blocked::of(open, terms.blocks());
    outcome.refuse(blocked.map_or(refusal, |blocked| blocked.extend(refusal)));
}

/// The refusal of the absolute strategy, if any window is too full.
pub fn longest_wait(open: &mut OpenRecord<'_>, quotas: &[Quota], cost: u64) -> Option<Refusal> {
    // A wait for settled costs outranks one for held ones.
    let mut longest: Option<(bool, Nanos, usize)> = None;
    let mut least_room = MAX_COUNT;
    for (index, quota) in quotas.iter().enumerate().filter(|(_, it)| it.rule.kind.is_window()) {
        let counter = Counter::of(quota, Strategy::Absolute);
        let room = if quota.has_room_for(cost) {
            quota.remaining()
        } else if quota.used + quota.needs(cost) <= quota.ceiling() + counter.held(open) {
            longest = longest.max(Some((false, 0, index)));
            cost
        } else {
            let (wait, room) = counter.wait(open, quota, cost);
            longest = longest.max(Some((true, wait, index)));
            room
        };
        least_room = least_room.min(room);
    }
    let (is_settled, wait, quota) = longest?;
    let settled = Refusal { quota, wait: Some(Duration::from_nanos(wait)), ..Refusal::default() };
    let refusal = if is_settled { settled } else { Refusal::provisional(quota) };
    Some(Refusal { remaining_after_waiting: Some(least_room), ..refusal })
}

/// Has the operation's buckets refill at the rates that are now in force.
pub fn update_buckets(open: &mut OpenRecord<'_>, operation: &Operation<'_>) {
    for quota in operation.quotas().filter(|quota| quota.rule.kind.is_bucket()) {
        let counter = Counter::of(&in_force(open, quota), Strategy::Absolute);
        counter.charge(open, 0);
    }
}

/// Gives the outcome a quota for each rule.
#[inline(never)]
pub fn describe(open: &mut OpenRecord<'_>, operation: &mut Operation<'_>) {
    let mut details = operation.outcome.details.take().unwrap_or_default();
    details.quotas.clear();
    for quota in operation.quotas() {
        details.quotas.push(read_all(open, quota, operation.terms.strategy, &operation.action));
    }
    if operation.action.shows_credit(operation.rules) {
        details.credit = credit::left(open);
    }
    if overrides::any_is_zero(open) {
        details.apply_zero_override();
    }
    details.is_read = true;
    operation.outcome.details = Some(details);
}
