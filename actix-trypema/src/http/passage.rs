//! One request's way through the limiters of one entry point, from its first decision to its response.
//! The attribute and the middleware both use it.

use actix_web::{Error, HttpMessage, HttpResponse, dev::ServiceRequest};
use arrayvec::ArrayVec;

use super::{
    actual_cost::ActualCost,
    demand::{self, Demand, HttpHandle},
    outcome::RateLimitInfo,
    refusal,
    slot_body::hold_until_sent,
};
use crate::{
    limiter::{Claim, Deciding, Ends, Holds, Payments, Reason, Settling, decide, settle},
    policy::{headers::Nesting, request::Args},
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

#[derive(Clone, Copy)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub(crate) struct RequestContext<'a> {
    pub request: &'a ServiceRequest,
    /// Whether the handler asks for the outcome, whatever the policy says.
    pub wants_outcome: bool,
    /// Whether a limiter that is yet to decide, or decides with another, may spend from the same budget.
    pub may_overlap: bool,
    /// Whether more of the entry point's limiters decide later, after extraction.
    pub has_later_point: bool,
}

/// Why a request cannot go on to its handler yet.
pub(crate) enum Stop {
    Respond(Box<HttpResponse>),
    /// For the claims from this index on.
    Wait(usize, Box<Deciding>),
}

impl<L: HttpHandle, const N: usize> Passage<L, N> {
    pub fn new() -> Self {
        Self { claims: ArrayVec::new(), actual_cost: None, is_refused: false, has_payments: false }
    }

    /// Decides the limiters as one, as far as it can without waiting. `args` is empty, or has the
    /// values for each of them.
    pub fn check<const COUNT: usize>(
        &mut self,
        context: RequestContext<'_>,
        limiters: [L; COUNT],
        args: &[Args],
    ) -> Option<Stop> {
        let (first, request) = (self.claims.len(), context.request);
        self.has_payments = request.extensions().contains::<Payments>();
        // For each claim, its limiter's values.
        let mut own_args = ArrayVec::<_, COUNT>::new();
        for (index, limiter) in limiters.into_iter().enumerate() {
            if self.has_payments && has_met(request, &limiter) {
                continue;
            }
            match self.claim(context, limiter, args.get(index)) {
                Ok(true) => own_args.push(args.get(index)),
                Ok(false) => {}
                Err(error) => {
                    self.claims.truncate(first);
                    return Some(self.reject(request, error));
                }
            }
        }
        let claims = &mut self.claims[first..];
        if self.has_payments || (context.may_overlap && claims.len() > 1) {
            request.extensions_mut().get_or_insert_with(Payments::default).deduct(claims);
        }
        let deciding = decide(claims);
        if deciding.is_some() || claims.iter().any(Claim::vetoes) {
            for (claim, args) in claims.iter_mut().zip(own_args) {
                demand::find_shown_key(claim, request, args);
            }
        }
        match deciding {
            None => self.conclude(context, first).map(Stop::Respond),
            Some(deciding) => Some(Stop::Wait(first, deciding)),
        }
    }

    /// Adds the limiter's claim, if it counts the request. The error turns the request away.
    fn claim(
        &mut self,
        context: RequestContext<'_>,
        limiter: L,
        args: Option<&Args>,
    ) -> Result<bool, Error> {
        if context.wants_outcome || limiter.policy.records() {
            RateLimitInfo::of(context.request).expect(&limiter.policy.budget.namespace);
        }
        match demand::read(&limiter, context.request, args) {
            Demand::Counted { key, cost, is_by_address, computed_limit } => {
                let computed_limit = [computed_limit];
                self.claims.push(Claim::new(
                    limiter,
                    key,
                    cost,
                    demand::given(args, &computed_limit),
                ));
                let index = self.claims.len() - 1;
                let claim = &mut self.claims[index];
                claim.wants_details = context.wants_outcome;
                // A limit by address is what guards the extraction, so a refusal after that does not undo it.
                claim.outlasts_refusal = is_by_address;
                demand::apply_policy(claim, context.has_later_point && !is_by_address);
                return Ok(true);
            }
            Demand::Uncounted => limiter.limiter.note_bypass(),
            Demand::Banned => return Err(limiter.banned()),
            Demand::Faulty(error) => {
                limiter.limiter.note_rejection(Reason::Key, None);
                if !limiter.policy.budget.permissive {
                    return Err(error);
                }
            }
        }
        Ok(false)
    }

    /// Returns the response that takes the place of the handler's, if the request is not served.
    pub async fn wait(
        &mut self,
        context: RequestContext<'_>,
        stop: Stop,
    ) -> Option<Box<HttpResponse>> {
        match stop {
            Stop::Respond(response) => Some(response),
            Stop::Wait(first, deciding) => {
                Box::pin(deciding.finish(&mut self.claims[first..])).await;
                self.conclude(context, first)
            }
        }
    }

    fn conclude(&mut self, context: RequestContext<'_>, first: usize) -> Option<Box<HttpResponse>> {
        let (request, claims) = (context.request, &mut self.claims[first..]);
        let mut is_stopped = false;
        for claim in &mut *claims {
            let http = &*claim.subject.limiter;
            if claim.wants_details && (context.wants_outcome || http.policy.records()) {
                RateLimitInfo::of(request).record(&http.policy.budget.namespace, &claim.outcome);
            }
            http.headers.stamp(&mut claim.outcome);
            is_stopped |= claim.stops_request();
        }
        if is_stopped {
            let response = refusal::respond(claims);
            self.claims.truncate(first);
            self.stop(request);
            return response;
        }
        if context.may_overlap || self.has_payments {
            note_payments(request, claims);
        }
        None
    }

    #[cold]
    pub fn reject(&mut self, request: &ServiceRequest, error: Error) -> Stop {
        self.stop(request);
        Stop::Respond(Box::new(HttpResponse::from_error(error)))
    }

    /// Notes that one of the entry point's limiters has turned the request away.
    fn stop(&mut self, request: &ServiceRequest) {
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
        self.claims.iter().any(|claim| claim.has_open_cost() || claim.has_slot())
    }

    pub fn has_headers(&self) -> bool {
        self.claims.iter().any(|claim| claim.subject.limiter.headers.are_on())
    }

    /// The outermost limiter that has counted the request.
    pub fn first(&self) -> Option<&L> {
        self.claims.first().map(|claim| &claim.subject.limiter)
    }

    /// Keeps or gives back the open costs by how the request ended, and has the response's body hold
    /// the slots. An error is an inner middleware's. The response must wait for what is returned.
    pub fn settle(
        &mut self,
        ending: Result<&mut HttpResponse, &Error>,
        is_head: bool,
    ) -> Option<Settling> {
        let actual_cost = self.actual_cost.take();
        for claim in self.claims.iter_mut().filter(|claim| claim.has_open_cost()) {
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
        let claims = &mut self.claims;
        let mut settling = None;
        match ending {
            Ok(response) if !self.is_refused && claims.iter().any(Claim::has_slot) => {
                hold_until_sent(response, is_head, |is_as_good_as_sent| {
                    let ends =
                        if is_as_good_as_sent { Ends::CostAndSharedSlot } else { Ends::Cost };
                    settling = settle(claims, |_| ends);
                    let mut slots = Holds::default();
                    claims.iter_mut().for_each(|claim| slots.take_slot(claim));
                    slots
                });
            }
            _ => settling = settle(claims, |_| Ends::All),
        }
        settling
    }

    /// Adds the limiters' headers, from the innermost outwards.
    pub fn advertise<B>(&self, response: &mut HttpResponse<B>, nesting: Nesting) {
        for (index, claim) in self.claims.iter().enumerate().rev() {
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
    claims.iter_mut().for_each(|claim| payments.note(claim));
}
