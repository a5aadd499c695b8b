use super::{
    manage::manage,
    open::OpenRecord,
    operation::{Action, Operation, Spend},
    outcome::Verdict,
    spend,
};

/// The records that a call's operations are on. Two operations may be on the same one.
pub trait Records {
    /// Runs `step` on the record of the operation at that index.
    fn with<T>(&mut self, index: usize, step: impl FnOnce(&mut OpenRecord<'_>) -> T) -> T;
}

/// For operations that are all on one client.
impl Records for OpenRecord<'_> {
    #[inline(always)]
    fn with<T>(&mut self, _: usize, step: impl FnOnce(&mut OpenRecord<'_>) -> T) -> T {
        step(self)
    }
}

/// Applies one request's operations, and fills in their outcomes, which must start empty.
///
/// Spending is all or nothing: if one operation is refused, the others are left `Undecided`, and none
/// is charged.
#[inline(always)]
pub fn decide(records: &mut impl Records, operations: &mut [Operation<'_>]) {
    let (mut is_vetoed, mut any_may_shed) = (false, false);
    for (index, operation) in operations.iter_mut().enumerate() {
        records.with(index, |open| {
            let Action::Spend(Spend { cost, .. }) = operation.action else {
                manage(open, operation);
                return;
            };
            if spend::fits(open, operation, cost) {
                return;
            }
            if spend::may_shed(open, operation, cost) {
                any_may_shed = true;
            } else {
                operation.outcome.verdict = Verdict::Refused;
                is_vetoed |= operation.vetoes();
            }
        });
    }
    // A request that a hard limit refuses must not add to the load that others are shed by.
    if any_may_shed && !is_vetoed {
        is_vetoed = shed(records, operations);
    }
    for (index, operation) in operations.iter_mut().enumerate() {
        let Action::Spend(it) = operation.action else { continue };
        records.with(index, |open| {
            if operation.outcome.is_refused() {
                spend::refuse(open, operation, it.cost);
                return;
            }
            if !is_vetoed {
                spend::charge(open, operation, it);
            }
            if operation.wants_details {
                spend::describe(open, operation);
            }
        });
    }
}

/// Offers the costs that are past a limit of the suppressed strategy, which are those that are undecided
/// and have been described. Returns whether that stops the request.
#[cold]
fn shed(records: &mut impl Records, operations: &mut [Operation<'_>]) -> bool {
    operations.iter_mut().enumerate().any(|(index, operation)| {
        if let Action::Spend(it) = operation.action
            && operation.outcome.is_undecided()
            && operation.outcome.details.is_some()
            && !records.with(index, |open| spend::offer(open, operation, it))
        {
            operation.outcome.verdict = Verdict::Refused;
        }
        operation.vetoes()
    })
}
