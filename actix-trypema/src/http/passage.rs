//! One request's way through the limiters of one entry point, from its first decision to its response.
//! The attribute and the middleware both use it.

use actix_web::{Error, HttpMessage, HttpResponse, dev::ServiceRequest};
use arrayvec::ArrayVec;

use super::{
    actual_cost::ActualCost,
    demand::{self, HttpHandle, RequestContext},
    outcome::RateLimitInfo,
    refusal,
    slot_body::hold_until_sent,
};
use crate::{
    limiter::{Claim, Deciding, Ends, Holds, Payments, Settling, decide, settle},
    policy::{headers::Nesting, request::Args},
    store::CatchingUp,
};

/// The entry point has at most `N` limiters, and holds each as an `L`.
pub(crate) struct Passage<L: HttpHandle, const N: usize> {
    /// Outermost first.
    claims: ArrayVec<Claim<L>, N>,
    /// Under `reserve`, the costs are left to this.
    pub actual_cost: Option<ActualCost>,
    /// Whether one of its own limiters has refused the request.
    is_refused: bool,
    /// Whether an earlier limiter has left its payments in the request.
    has_payments: bool,
}

/// Why a request cannot go on to its handler yet.
pub(crate) enum Stop {
    Respond(Box<HttpResponse>),
    /// For the claims from this index on.
    Wait(usize, Box<Deciding>),
    /// For the present bans and published limits, before anything is decided.
    CatchUp(CatchingUp),
}

impl<L: HttpHandle, const N: usize> Passage<L, N> {
    pub fn new() -> Self {
        Self { claims: ArrayVec::new(), actual_cost: None, is_refused: false, has_payments: false }
    }

    /// Decides the limiters as one, as far as it can without waiting. `args` is empty, or has the
    /// values for each of them.
    #[inline(always)]
    pub fn check<const COUNT: usize>(
        &mut self,
        context: RequestContext<'_>,
        limiters: [L; COUNT],
        args: &[Args],
    ) -> Option<Stop> {
        // Where these are all of its limiters, the compiler can know where their claims go.
        let (first, request) = (if COUNT == N { 0 } else { self.claims.len() }, context.request);
        self.has_payments = request.extensions().contains::<Payments>();
        // For each claim, its limiter's values.
        let mut own_args = ArrayVec::<_, COUNT>::new();
        for (index, limiter) in limiters.into_iter().enumerate() {
            if self.has_payments && has_met(request, &limiter) {
                continue;
            }
            if context.wants_outcome || limiter.policy.records() {
                RateLimitInfo::of(request).expect(&limiter.policy.budget.namespace);
            }
            match demand::add_claim(&mut self.claims, limiter, context, args.get(index)) {
                Ok(true) => own_args.push(args.get(index)),
                Ok(false) => {}
                Err(error) => {
                    self.claims.truncate(first);
                    return Some(self.reject(request, error));
                }
            }
        }
        let claims = at_most(COUNT, &mut self.claims[first..]);
        if self.has_payments || (context.may_overlap && claims.len() > 1) {
            request.extensions_mut().get_or_insert_with(Payments::default).deduct(claims);
        }
        let deciding = decide(claims);
        if deciding.is_some() || claims.iter().any(|claim| claim.outcome.is_refused()) {
            for (claim, args) in claims.iter_mut().zip(own_args) {
                demand::find_plain_key(claim, request, args);
            }
        }
        match deciding {
            None => {
                let response = conclude(claims, context, self.has_payments)?;
                self.stop(request, first);
                Some(Stop::Respond(response))
            }
            Some(deciding) => Some(Stop::Wait(first, deciding)),
        }
    }

    /// Returns the response that takes the place of the handler's, if the request is not served.
    pub async fn wait(
        &mut self,
        context: RequestContext<'_>,
        stop: Stop,
    ) -> Option<Box<HttpResponse>> {
        match stop {
            Stop::Respond(response) => Some(response),
            Stop::CatchUp(catching_up) => {
                catching_up.await;
                None
            }
            Stop::Wait(first, deciding) => {
                let claims = &mut self.claims[first..];
                let ban =
                    |claim: &Claim<L>| claim.subject.limiter.refuse_if_banned(context.request);
                let response = match Box::pin(deciding.finish(claims, ban)).await {
                    Some(banned) => Box::new(HttpResponse::from_error(banned)),
                    None => conclude(claims, context, self.has_payments)?,
                };
                self.stop(context.request, first);
                Some(response)
            }
        }
    }

    #[cold]
    pub fn reject(&mut self, request: &ServiceRequest, error: Error) -> Stop {
        self.stop(request, self.claims.len());
        Stop::Respond(Box::new(HttpResponse::from_error(error)))
    }

    /// Notes that one of the entry point's limiters has turned the request away, and drops the claims from
    /// that index on.
    #[cold]
    fn stop(&mut self, request: &ServiceRequest, first: usize) {
        self.claims.truncate(first);
        self.is_refused = true;
        ActualCost::note_not_started(request);
    }

    /// Makes the costs final that only a later decision could have given back. That has now passed.
    pub fn commit(&mut self) {
        let is_final = |claim: &Claim<L>| {
            !claim.subject.limiter.policy.holds_cost() && !claim.is_covered_by_a_hold()
        };
        settle(&mut self.claims, |claim| if is_final(claim) { Ends::Cost } else { Ends::Nothing });
    }

    /// Whether [`settle`](Self::settle) must come before [`advertise`](Self::advertise).
    pub fn must_settle(&self) -> bool {
        self.claims.iter().take(N).any(|claim| claim.has_open_cost() || claim.has_slot())
    }

    pub fn has_headers(&self) -> bool {
        self.claims.iter().take(N).any(|claim| claim.subject.limiter.headers.are_on())
    }

    /// Readies it for another request. Nothing must be left to settle.
    #[inline(always)]
    pub fn clear(&mut self) {
        self.claims.clear();
        self.actual_cost = None;
        self.is_refused = false;
    }

    /// Keeps or gives back the open costs by how the request ended, and has the response's body hold
    /// the slots. An error is an inner middleware's. The response must wait for what is returned.
    pub fn settle(
        &mut self,
        ending: Result<&mut HttpResponse, &Error>,
        is_head: bool,
    ) -> Option<Settling> {
        let (actual_cost, claims) = (self.actual_cost.take(), at_most(N, &mut self.claims));
        for claim in claims.iter_mut().filter(|claim| claim.has_open_cost()) {
            let (ending, policy) =
                (ending.as_deref().map_err(|error| *error), &claim.subject.limiter.policy);
            let actual_cost = actual_cost.as_ref().filter(|_| policy.budget.reserves);
            if (self.is_refused && !claim.outlasts_refusal) || !policy.response.count.keeps(ending)
            {
                claim.set_cost(0);
            } else if let Some(actual_cost) = actual_cost {
                actual_cost.conclude(claim, ending);
            }
        }
        let mut settling = None;
        match ending {
            Ok(response) if !self.is_refused && claims.iter().any(Claim::has_slot) => {
                hold_until_sent(response, is_head, |is_as_good_as_sent| {
                    let ends =
                        if is_as_good_as_sent { Ends::CostAndSharedSlot } else { Ends::Cost };
                    settling = settle(claims, |_| ends);
                    let mut slots = Holds::default();
                    for claim in &mut *claims {
                        slots.take_slot(claim);
                    }
                    slots
                });
            }
            _ => settling = settle(claims, |_| Ends::All),
        }
        settling
    }

    /// Adds the limiters' headers, from the innermost outwards.
    pub fn advertise<B>(&self, response: &mut HttpResponse<B>, nesting: Nesting) {
        for (index, claim) in self.claims[..self.claims.len().min(N)].iter().enumerate().rev() {
            let headers = &claim.subject.limiter.headers;
            if headers.are_on() && claim.outcome.is_admitted() {
                headers.admitted(
                    &claim.outcome,
                    response,
                    if index > 0 { Nesting::Inner } else { nesting },
                );
            }
        }
    }
}

/// After a panic, or for a request that was dropped, a reserved cost comes to what was last set.
impl<L: HttpHandle, const N: usize> Drop for Passage<L, N> {
    fn drop(&mut self) {
        if let Some(actual_cost) = &self.actual_cost {
            let reserved =
                self.claims.iter_mut().filter(|it| it.subject.limiter.policy.budget.reserves);
            reserved.for_each(|claim| actual_cost.adopt(claim));
        }
    }
}

/// The same claims. Knowing how many there can be, the compiler needs no loops for one.
#[inline(always)]
fn at_most<T>(count: usize, claims: &mut [T]) -> &mut [T] {
    let len = claims.len().min(count);
    &mut claims[..len]
}

/// Records a decision. Returns the response that takes the place of the handler's, if it stops the request.
#[inline(always)]
fn conclude<L: HttpHandle>(
    claims: &mut [Claim<L>],
    context: RequestContext<'_>,
    has_payments: bool,
) -> Option<Box<HttpResponse>> {
    for claim in claims.iter_mut().filter(|claim| claim.manner.wants_details) {
        let http = &*claim.subject.limiter;
        if context.wants_outcome || http.policy.records() {
            RateLimitInfo::of(context.request)
                .record(&http.policy.budget.namespace, &claim.outcome);
        }
        if claim.outcome.is_refused() && http.policy.budget.permissive {
            http.list_refused(claim.subject.key, claim.subject.plain_key());
        }
        http.headers.stamp(&mut claim.outcome);
    }
    if claims.iter().any(Claim::stops_request) {
        return refusal::respond(claims);
    }
    if context.may_overlap || has_payments {
        note_payments(context.request, claims);
    }
    None
}

#[inline(never)]
fn has_met(request: &ServiceRequest, limiter: &impl HttpHandle) -> bool {
    request
        .extensions()
        .get::<Payments>()
        .is_some_and(|payments| payments.has_met(&limiter.limiter))
}

/// Keeping them allocates, so it is done only where another limiter might look.
#[inline(never)]
fn note_payments<L: HttpHandle>(request: &ServiceRequest, claims: &mut [Claim<L>]) {
    let mut extensions = request.extensions_mut();
    let payments = extensions.get_or_insert_with(Payments::default);
    for claim in &mut *claims {
        payments.note(claim);
    }
}
