//! One request's way through the limiters of one entry point, from its first decision to its response.
//! The attribute and the middleware both use it.

use std::{ops::Deref, sync::Arc};

use actix_web::{Error, HttpMessage, HttpResponse, dev::ServiceRequest};
use smallvec::SmallVec;

use super::{
    actual_cost::ActualCost,
    admission::Admission,
    charge::{Claim, Unclaimed},
    outcome::{LimitOutcome, RateLimitInfo},
    slot_body::hold_until_sent,
};
use crate::{
    clock::whole_seconds,
    limiter::{
        Deciding, Limiter, Payments, Reason, Reservation, Settling, Usage, decide, decide_in_turn,
        nobody_waits,
    },
    policy::{headers::Nesting, http_limiter::HttpLimiter, policy::Args},
    store::{Action, Operation, Verdict},
};

/// `L` is how the entry point holds a limiter.
pub(crate) struct Passage<L> {
    /// The limiters that have something left to do once there is a response, outermost first.
    admissions: SmallVec<[(L, Admission); 1]>,
    /// Whether one of its own limiters has refused the request.
    is_refused: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct RequestContext<'a> {
    pub request: &'a ServiceRequest,
    /// Whether the handler asks for the outcome, whatever the policy says.
    pub wants_outcome: bool,
    /// Whether a limiter that is yet to decide may spend from the same budget.
    pub may_overlap: bool,
    /// Whether more of the entry point's limiters decide later, after extraction.
    pub has_later_point: bool,
}

/// Why a request cannot go on to its handler yet.
pub(crate) enum Stop<L> {
    Respond(Box<HttpResponse>),
    Wait(Box<(Vec<Claim<L>>, Deciding)>),
}

impl<L: Deref<Target = HttpLimiter> + Clone> Passage<L> {
    #[inline]
    pub fn new() -> Self {
        Self { admissions: SmallVec::new(), is_refused: false }
    }

    /// Decides the limiters as one, as far as it can without waiting. `args` is empty, or has the
    /// values for each of them.
    #[inline(always)]
    #[expect(clippy::inline_always, reason = "most callers have one claim and no arguments")]
    pub fn check(
        &mut self,
        context: RequestContext<'_>,
        claims: &mut [Claim<L>],
        args: &[Args],
    ) -> Option<Stop<L>> {
        let payments = payments(context);
        for (index, claim) in claims.iter_mut().enumerate() {
            claim.is_repeated =
                payments.as_ref().is_some_and(|it| it.has_met(&claim.limiter.limiter));
            if claim.is_repeated {
                continue;
            }
            match claim.read(context.request, args.get(index)) {
                Ok(()) if claim.demand.is_none() => claim.limiter.limiter.note_bypass(),
                Ok(()) => {}
                Err(Unclaimed::Banned) => {
                    return Some(self.reject(context, claim.limiter.banned()));
                }
                Err(Unclaimed::Faulty(error)) => {
                    claim.limiter.limiter.note_rejection(Reason::Key, None);
                    if !claim.limiter.policy.permissive {
                        return Some(self.reject(context, error));
                    }
                }
            }
        }
        match claims {
            [claim] if payments.is_none() && self.spend_leased(context, claim, args.first()) => {
                None
            }
            _ => self.decide(context, claims, args, payments.as_ref()),
        }
    }

    /// Admits the request without building a decision, if its client's lease covers it.
    #[inline(always)]
    #[expect(clippy::inline_always, reason = "it is a part of `check`")]
    fn spend_leased(
        &mut self,
        context: RequestContext<'_>,
        claim: &Claim<L>,
        args: Option<&Args>,
    ) -> bool {
        let (http, Some(demand)) = (&*claim.limiter, &claim.demand) else { return false };
        let is_returnable = context.has_later_point && !demand.is_by_address;
        let must_queue = http.policy.max_delay.is_some() && !nobody_waits();
        if !http.may_use_lease || context.wants_outcome || is_returnable || must_queue {
            return false;
        }
        let standing = http.limiter.spend_leased(&demand.key, demand.cost, demand.given(args));
        if let Some(headers) = standing.and_then(|standing| http.headers.prepare_brief(standing)) {
            self.admissions.push((claim.limiter.clone(), Admission::Closed(Some(headers))));
        }
        standing.is_some()
    }

    #[inline(never)]
    fn decide(
        &mut self,
        context: RequestContext<'_>,
        claims: &mut [Claim<L>],
        args: &[Args],
        payments: Option<&Payments>,
    ) -> Option<Stop<L>> {
        let mut operations = SmallVec::<[Operation; 4]>::new();
        for (index, Claim { limiter: http, demand, .. }) in claims.iter().enumerate() {
            if let Some(demand) = demand {
                let action = Action::Spend(demand.spend(
                    http,
                    context.has_later_point,
                    context.wants_outcome,
                ));
                operations.push(http.limiter.operation(
                    demand.key,
                    action,
                    demand.given(args.get(index)),
                ));
            }
        }
        if let Some(payments) = payments {
            payments.deduct(counted(claims), &mut operations);
        }
        let counting = claims.iter().filter(|claim| claim.demand.is_some());
        let delayed =
            counting.enumerate().find_map(|(index, it)| Some((index, it.limiter.policy.delay()?)));
        let deciding = if let Some((index, delay)) = delayed {
            let (limiters, operations) = (counted(claims).cloned().collect(), operations.to_vec());
            Some(Box::pin(decide_in_turn(limiters, index, Some(delay), move || operations.clone()))
                as _)
        } else {
            decide(counted(claims), &mut operations)
        };
        if deciding.is_some() || operations.iter().any(Operation::vetoes) {
            for (index, claim) in claims.iter_mut().enumerate() {
                claim.find_shown_key(context.request, args.get(index));
            }
        }
        match deciding {
            None => self.conclude(context, claims, &mut operations, payments).map(Stop::Respond),
            Some(deciding) => Some(Stop::Wait(Box::new((claims.to_vec(), deciding)))),
        }
    }

    /// Returns the response that takes the place of the handler's, if the request is not served.
    pub async fn wait(
        &mut self,
        context: RequestContext<'_>,
        stop: Stop<L>,
    ) -> Option<Box<HttpResponse>> {
        match stop {
            Stop::Respond(response) => Some(response),
            Stop::Wait(mut waiting) => {
                let (claims, deciding) = &mut *waiting;
                let mut operations = deciding.await;
                self.conclude(context, claims, &mut operations, payments(context).as_ref())
            }
        }
    }

    #[inline]
    fn conclude(
        &mut self,
        context: RequestContext<'_>,
        claims: &[Claim<L>],
        operations: &mut [Operation],
        payments: Option<&Payments>,
    ) -> Option<Box<HttpResponse>> {
        let is_stopped = operations.iter().any(Operation::stops_request);
        let mut rest = operations.iter();
        for claim in claims.iter().filter(|claim| !claim.is_repeated) {
            let (http, operation) = (&claim.limiter, claim.demand.and_then(|_| rest.next()));
            if context.wants_outcome || http.policy.records() {
                record(context.request, http, operation);
            }
            let Some(operation) = operation.filter(|_| !is_stopped) else { continue };
            if let Some(payments) = payments {
                payments.note(&http.limiter, operation);
            }
            if let Some(admission) = Admission::new(claim, context.request, operation, payments) {
                self.admissions.push((http.clone(), admission));
            }
        }
        is_stopped.then(|| self.refuse(context, claims, operations)).flatten()
    }

    /// The answer is that of the limiter with the longest wait, so that after it all have room.
    #[cold]
    fn refuse(
        &mut self,
        context: RequestContext<'_>,
        claims: &[Claim<L>],
        operations: &mut [Operation],
    ) -> Option<Box<HttpResponse>> {
        self.stop(context.request);
        let waits =
            operations.iter().filter(|it| it.vetoes()).map(|it| it.decision.refusal()?.wait);
        let longest_wait = waits.max().flatten();
        let counting = claims.iter().filter(|claim| claim.demand.is_some());
        for (claim, operation) in counting.clone().zip(&*operations).filter(|(_, it)| it.vetoes()) {
            claim.limiter.list_refused(operation.key, claim.shown_key.as_deref());
        }
        let limiters = counting.map(|claim| &claim.limiter);
        let stopping = limiters.clone().zip(&mut *operations).filter(|(_, it)| it.stops_request());
        let (http, operation) =
            stopping.min_by_key(|(_, operation)| std::cmp::Reverse(severity(operation)))?;
        if let Verdict::Refused(refusal) = &mut operation.decision.verdict {
            refusal.wait = refusal.wait.and(longest_wait);
        }
        let mut response = Box::new(http.refusal(operation));
        for (http, operation) in limiters.zip(&*operations) {
            http.headers.beside_refusal(operation, response.headers_mut());
        }
        Some(response)
    }

    #[cold]
    pub fn reject(&mut self, context: RequestContext<'_>, error: Error) -> Stop<L> {
        self.stop(context.request);
        Stop::Respond(Box::new(HttpResponse::from_error(error)))
    }

    /// Notes that one of the entry point's limiters has turned the request away.
    pub fn stop(&mut self, request: &ServiceRequest) {
        self.is_refused = true;
        ActualCost::note_not_started(request);
    }

    /// Whether [`settle`](Self::settle) must come before [`advertise`](Self::advertise).
    #[inline]
    pub fn must_settle(&self) -> bool {
        self.admissions.iter().any(|(_, admission)| admission.is_open())
    }

    /// The outermost limiter that has something left to do.
    #[inline]
    pub fn first(&self) -> Option<&L> {
        self.admissions.first().map(|(limiter, _)| limiter)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.admissions.is_empty()
    }

    /// Keeps or gives back the held costs by how the request ended, and has the response's body hold
    /// its slots. An error is an inner middleware's. The response must wait for what is returned.
    pub fn settle(
        &mut self,
        ending: Result<&mut HttpResponse, &Error>,
        is_head: bool,
    ) -> Option<Settling> {
        let (mut now, mut slots) = (Reservation::default(), Reservation::default());
        for (http, admission) in &mut self.admissions {
            let ending = ending.as_deref().map_err(|error| *error);
            let (cost, slot) = admission.close(http, ending, self.is_refused);
            now.append(cost);
            slots.append(slot);
        }
        match ending {
            Ok(response) if !self.is_refused => {
                now.append(hold_until_sent(response, is_head, slots));
            }
            _ => now.append(slots),
        }
        now.settle()
    }

    /// Adds the limiters' headers, from the innermost outwards.
    #[inline]
    pub fn advertise<B>(&self, response: &mut HttpResponse<B>, nesting: Nesting) {
        for (index, (http, admission)) in self.admissions.iter().enumerate().rev() {
            if let Admission::Closed(Some(headers)) = admission {
                http.headers.admitted(
                    headers,
                    response,
                    if index > 0 { Nesting::Inner } else { nesting },
                );
            }
        }
    }
}

/// The limiters that have an operation, in the order of those.
#[inline]
fn counted<L: Deref<Target = HttpLimiter>>(
    claims: &[Claim<L>],
) -> impl Iterator<Item = &Arc<Limiter>> + Clone {
    claims.iter().filter(|claim| claim.demand.is_some()).map(|claim| &claim.limiter.limiter)
}

/// Keeping them allocates, so it is done only where another limiter might look.
#[inline]
fn payments(context: RequestContext<'_>) -> Option<Payments> {
    if context.may_overlap {
        return Some(
            context.request.extensions_mut().get_or_insert_with(Payments::default).clone(),
        );
    }
    context.request.extensions().get().cloned()
}

#[inline(never)]
fn record(request: &ServiceRequest, http: &HttpLimiter, operation: Option<&Operation>) {
    let outcome = operation.map_or(LimitOutcome::Bypassed, |it| LimitOutcome::of(&it.decision));
    let usage = operation.filter(|it| it.decision.is_read).map(|it| Usage::of(&it.decision));
    RateLimitInfo::of(request).record(Arc::clone(&http.policy.namespace), outcome, usage);
}

/// Ranks the reasons to stop a request. A backend's failure is the least, and then shedding.
fn severity(operation: &Operation) -> Option<u64> {
    let decision = &operation.decision;
    decision.refusal().map(|refusal| match (refusal.wait, decision.factor) {
        (Some(wait), _) => whole_seconds(wait),
        (None, Some(_)) => 0,
        (None, None) => u64::MAX,
    })
}
