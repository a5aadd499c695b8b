//! What one limiter has left to do once a request that it let through has its response.

use std::ops::Deref;

use actix_web::{Error, HttpResponse, dev::ServiceRequest};

use super::{actual_cost::ActualCost, charge::Claim};
use crate::{
    limiter::{Payments, Reservation},
    policy::{headers::PendingHeaders, http_limiter::HttpLimiter},
    store::{Charge, Decision, Operation},
};

pub(crate) enum Admission {
    /// It holds a slot, or a cost whose final amount its headers wait for.
    Open(Box<Open>),
    /// Only its headers are left.
    Closed(Option<PendingHeaders>),
}

/// If this is dropped, as after a panic, the cost stays counted.
pub(crate) struct Open {
    /// `None` if no header will show it.
    decision: Option<Box<Decision>>,
    charged: u64,
    is_by_address: bool,
    cost: Reservation,
    slot: Reservation,
    /// Under `reserve`, the cost is left to this.
    actual_cost: Option<ActualCost>,
}

impl Admission {
    /// `None` if there is nothing left to do.
    #[inline]
    pub fn new<L: Deref<Target = HttpLimiter>>(
        claim: &Claim<L>,
        request: &ServiceRequest,
        operation: &Operation,
        payments: Option<&Payments>,
    ) -> Option<Self> {
        let is_final = operation.spend().is_some_and(|spend| spend.charge == Charge::Final);
        if is_final && !operation.takes_slot() {
            return claim
                .limiter
                .headers
                .prepare(&operation.decision)
                .map(|it| Self::Closed(Some(it)));
        }
        let http = &*claim.limiter;
        let cost = (!is_final).then(|| Reservation::of_cost(&http.limiter, operation, payments));
        Some(Self::Open(Box::new(Open {
            decision: http.headers.are_on().then(|| Box::new(operation.decision.clone())),
            charged: operation.cost(),
            is_by_address: claim.demand.is_some_and(|demand| demand.is_by_address),
            cost: cost.unwrap_or_default(),
            slot: Reservation::of_slot(&http.limiter, operation),
            actual_cost: http.policy.reserves.then(|| ActualCost::of(request)),
        })))
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Open(_))
    }

    /// Works out the request's final cost. Returns that, to be settled now, and its slot. `is_refused`
    /// says that a later limiter of the same entry point refused the request.
    pub fn close(
        &mut self,
        http: &HttpLimiter,
        ending: Result<&HttpResponse, &Error>,
        is_refused: bool,
    ) -> (Reservation, Reservation) {
        let Self::Open(open) = self else { return Default::default() };
        // A limit by address is what guards the extraction, so a refusal after that does not undo it.
        let is_free = (is_refused && !open.is_by_address)
            || !http.policy.count.keeps(ending)
            || open.actual_cost.as_ref().is_some_and(|it| it.handler_never_ran(ending));
        let mut cost = open.actual_cost.as_ref().and_then(ActualCost::get).unwrap_or(open.charged);
        if is_free {
            (cost, open.actual_cost) = (0, None);
            open.cost.set_cost(0);
        }
        if let Some(decision) = open.decision.as_mut().filter(|_| !open.cost.is_empty()) {
            for quota in decision.quotas.iter_mut().filter(|quota| quota.is_rate()) {
                quota.used = quota
                    .used
                    .saturating_sub(quota.needs(open.charged))
                    .saturating_add(quota.needs(cost));
            }
        }
        let cost = if open.actual_cost.is_some() {
            Reservation::default()
        } else {
            std::mem::take(&mut open.cost)
        };
        let slot = std::mem::take(&mut open.slot);
        *self = Self::Closed(open.decision.as_ref().and_then(|it| http.headers.prepare(it)));
        (cost, slot)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        if let Some(actual_cost) = &self.actual_cost {
            actual_cost.adopt(std::mem::take(&mut self.cost));
        }
    }
}
