//! Every action but a spend.

use super::{
    blocks::{self, Blocked},
    counter::{Counter, in_force, read},
    credit,
    open::{OpenRecord, TICK},
    operation::{Action, Operation, Settle},
    outcome::{Refusal, Ticket, Verdict},
    overrides,
    quota::Quota,
    series::Kind,
    shedding::Load,
    slots::Slots,
    spend::{describe, longest_wait, update_buckets},
    stored::stored_quotas,
    totals,
};
use crate::{
    clock::{SECOND, nanos},
    limit::Strategy,
};

/// With details, the outcome is a refusal if the client is blocked.
#[inline(never)]
pub fn manage(open: &mut OpenRecord<'_>, operation: &mut Operation<'_>) {
    match operation.action {
        Action::Settle(ref settlement) => settle(open, operation, settlement),
        Action::Renew(ref hold) => renew(open, operation, hold),
        Action::FreeSlot => Slots::change(open, |count| count.saturating_sub(1)),
        Action::CountSlots { freed, least, most } => {
            Slots::change(open, |count| count.saturating_sub(freed).max(least).min(most));
        }
        Action::AddShedLoad { rule, cost } => {
            Load(operation.rules[rule].kind.seconds()).add(open, cost);
        }
        Action::Reset => reset(open),
        Action::Block(length) => blocks::start_manual(open, length),
        Action::Unblock => unblock(open, operation),
        Action::Inspect => {
            operation.outcome.details_mut().stored = stored_quotas(open, operation.terms.strategy);
        }
        Action::Override { seconds, limit } => overrides::set(open, seconds, limit),
        Action::ClearOverrides => {
            overrides::clear(open);
            update_buckets(open, operation);
        }
        Action::Grant(grant) => {
            operation.outcome.details_mut().grant = Some(credit::grant(open, grant));
        }
        Action::Spend(_)
        | Action::Read
        | Action::Touch
        | Action::WithdrawSlot
        | Action::EndSlot => {}
    }
    operation.outcome.verdict = Verdict::Admitted;
    if operation.wants_details {
        describe(open, operation);
        operation.outcome.ticket = Some(Ticket::Charged(open.ticket()));
        if let Some(blocked) = Blocked::of(open, true) {
            operation.outcome.refuse(blocked.extend(Refusal::default()));
        }
    }
}

fn settle(open: &mut OpenRecord<'_>, operation: &Operation<'_>, settle: &Settle) {
    let strategy = operation.terms.strategy;
    Quota::all(
        operation.rules,
        operation.priors,
        #[inline(always)]
        |quota| {
            let quota = in_force(open, quota);
            let (charged, due) = (quota.takes(settle.charged), quota.needs(settle.cost));
            if quota.takes_credit {
                credit::settle(open, quota, settle.ticket.time(), operation.drawn, (charged, due));
            }
            let was_there = Counter::of(&quota, strategy).settle(open, settle, charged, due);
            if strategy == Strategy::Suppressed && was_there {
                Load(quota.rule.kind.seconds()).refund(open, settle.ticket.time(), charged);
            }
            true
        },
    );
}

fn renew(open: &mut OpenRecord<'_>, operation: &Operation<'_>, hold: &Settle) {
    let ticket = open.ticket();
    for quota in operation.quotas() {
        let quota = in_force(open, quota);
        let amount = quota.takes(hold.charged);
        if amount > 0 {
            Counter::of(&quota, Strategy::Absolute).renew(open, hold, ticket, amount);
        }
    }
}

fn unblock(open: &mut OpenRecord<'_>, operation: &Operation<'_>) {
    let strategy = operation.terms.strategy;
    let may_wait = |quota: &Quota| strategy == Strategy::Absolute && !quota.is_too_low_for(1);
    let quotas: Vec<_> =
        operation.quotas().map(|it| read(open, it, strategy)).filter(may_wait).collect();
    let refusal = longest_wait(open, &quotas, 1).filter(|refusal| !refusal.is_provisional);
    let wait = refusal.and_then(|refusal| refusal.wait).map_or(0, nanos);
    blocks::end(open, operation.terms.blocks().then_some(wait));
}

/// The time of the reset is kept for as long as a charge from before it could be given back.
fn reset(open: &mut OpenRecord<'_>) {
    let (now, archive, id) = (open.now, open.archive, Kind::LAST_RESET.of(0));
    let time = open.live(id).map_or(0, |last| last.amount + TICK).max(now.steady);
    let mut keep_for = 0;
    open.record.retain(|series| {
        let left = series.newest.expires.saturating_sub(now.of(series.kind));
        keep_for = keep_for.max(match series.kind {
            Kind::OVERRIDE
            | Kind::REQUEST_SLOTS
            | Kind::INSTANCE_SLOTS
            | Kind::CREDIT
            | Kind::GRANTS => return true,
            _ if totals::has_ended(series, now.unix) => return true,
            Kind::BLOCK | Kind::MANUAL_BLOCK | Kind::BLOCKS_IN_A_ROW => 0,
            // A later hold is told from these by its time, once that has moved on.
            Kind::HELD | Kind::HELD_TOKENS => left.min(SECOND),
            _ => left,
        });
        archive.inspect(|archive| archive.forget(series));
        false
    });
    if keep_for > 0 {
        open.put(id, now.steady + keep_for, time);
    }
}
