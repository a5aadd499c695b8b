//! A limiter for requests: it turns a request into a charge, and a decision into an answer.

use std::{
    sync::{Arc, Once},
    time::Duration,
};

use actix_web::{
    HttpResponse, HttpResponseBuilder,
    dev::ServiceRequest,
    http::{
        StatusCode,
        header::{ContentType, RETRY_AFTER},
    },
};

use super::{
    actual_cost::ActualCost,
    admission::Admission,
    charge::build_charge,
    headers::HeaderWriter,
    options::HeaderMode,
    outcome::{LimitOutcome, RateLimitInfo},
    overlap::Budget,
    policy::{Args, OnError, Policy},
    responder::{RejectionInfo, window_to_name},
};
use crate::{
    error::ConfigError,
    key::{KeyText, StoredKey},
    limit::{Decision, FailureAction, Quota, Rate, Refusal, Strategy, Verdict},
    limiter::{Counters, FailurePolicy, Limiter},
    store::{Answer, Charge, Pending, Store},
};

pub(crate) struct HttpLimiter {
    pub policy: Policy,
    pub limiter: Arc<Limiter>,
    pub headers: HeaderWriter,
    pub budget: Budget,
    /// Whether the policy shows or records more of a decision than its `Standing`.
    needs_decision: bool,
    no_peer_logged: Once,
}

#[derive(Clone, Copy)]
pub(crate) struct RequestContext<'a> {
    pub request: &'a ServiceRequest,
    /// Whether the handler asks for the outcome, whatever the policy says.
    pub wants_outcome: bool,
    /// Whether an inner limiter may spend from the same budget.
    pub may_overlap: bool,
}

/// What an entry point does next with a request.
pub(crate) enum Next {
    /// Call the handler, and then finish the admission if there is one.
    Serve(Option<Admission>),
    Respond(Box<HttpResponse>),
    /// Await the decision, and give it to [`HttpLimiter::conclude`].
    Wait(Box<(Charge, Pending)>),
}

impl HttpLimiter {
    pub fn new(policy: Policy, store: Arc<dyn Store>) -> Result<Self, ConfigError> {
        if policy.holds_cost() && policy.plan.strategy == Strategy::Suppressed {
            return Err(ConfigError::SuppressedCannotGiveBack);
        }
        let on_failure = match &policy.on_error {
            OnError::Policy(on_error) => on_error.for_limiter(),
            OnError::BackendsFallback => FailurePolicy::Fallback(store.fallback()?),
        };
        let budget = Budget::new(&policy.plan, &*store);
        let limiter = Arc::new(Limiter::new(&policy.plan, store, on_failure, policy.permissive)?);
        policy.check_cost(&policy.plan)?;
        Ok(Self {
            limiter,
            headers: HeaderWriter::new(&policy),
            budget,
            needs_decision: policy.records()
                || matches!(policy.headers, HeaderMode::Ietf | HeaderMode::GitHub),
            no_peer_logged: Once::new(),
            policy,
        })
    }

    /// The counters for other constant windows, for [`Limiter::install`].
    pub fn prepare(&self, configured: &[Rate]) -> Result<Counters, ConfigError> {
        let plan = self.policy.plan.with_constants(configured)?;
        self.policy.check_cost(&plan)?;
        self.limiter.prepare(plan)
    }

    #[cfg(feature = "utoipa")]
    pub fn policy_in_force(&self) -> Policy {
        Policy { plan: self.limiter.plan(), ..self.policy.clone() }
    }

    /// Decides as far as it can without waiting.
    #[inline]
    pub fn check(&self, context: RequestContext<'_>, args: Option<&Args>) -> Next {
        match build_charge(&self.policy, context.request, args, &self.no_peer_logged) {
            Ok(Some(ref mut charge)) => {
                if !self.budget.deduct(context.request, charge) {
                    return Next::Serve(None);
                }
                let needs_decision =
                    context.wants_outcome || context.may_overlap || self.needs_decision;
                if !needs_decision && let Some(standing) = self.limiter.spend_leased(charge) {
                    return Next::Serve(
                        self.headers.prepare_brief(standing).map(Admission::Settled),
                    );
                }
                match self.limiter.spend(charge) {
                    Answer::Ready(ref mut decision) => self.conclude(context, charge, decision),
                    Answer::Pending(pending) => Next::Wait(Box::new((charge.clone(), pending))),
                }
            }
            Ok(None) => {
                self.limiter.note_bypass();
                self.record(context, || LimitOutcome::Bypassed);
                Next::Serve(None)
            }
            Err(error) => {
                self.limiter.note_rejection();
                self.record(context, || LimitOutcome::Bypassed);
                if self.policy.permissive {
                    return Next::Serve(None);
                }
                Next::Respond(Box::new(HttpResponse::from_error(error)))
            }
        }
    }

    #[inline]
    pub fn conclude(
        &self,
        context: RequestContext<'_>,
        charge: &Charge,
        decision: &mut Decision,
    ) -> Next {
        if context.may_overlap {
            let is_paid = matches!(decision.verdict, Verdict::Admitted) && !charge.is_held;
            self.budget.note(context.request, charge.key, if is_paid { charge.cost } else { 0 });
        }
        self.record(context, || LimitOutcome::of(decision));
        if self.limiter.serves(decision) {
            Next::Serve(Admission::new(&self.headers, decision, || {
                self.policy.reserves.then(|| ActualCost::of(context.request))
            }))
        } else {
            Next::Respond(Box::new(self.refusal(&charge.key, decision)))
        }
    }

    #[inline]
    fn record(&self, context: RequestContext<'_>, outcome: impl FnOnce() -> LimitOutcome) {
        if context.wants_outcome || self.policy.records() {
            let namespace = Arc::clone(&self.policy.plan.namespace);
            RateLimitInfo::of(context.request).record(namespace, outcome());
        }
    }

    /// The response to a request that is not served.
    #[cold]
    pub fn refusal(&self, key: &StoredKey, decision: &Decision) -> HttpResponse {
        match &decision.verdict {
            Verdict::Failed(failure) => {
                unavailable(failure_status(failure.action), self.retry_after(decision))
            }
            _ => self.too_many(key, decision, &decision.refusal().copied().unwrap_or_default()),
        }
    }

    /// The wait that a client is told.
    pub fn retry_after(&self, decision: &Decision) -> Option<Duration> {
        match &decision.verdict {
            Verdict::Admitted => None,
            Verdict::Refused(refusal) => {
                refusal.wait.or(decision.factor.and(self.policy.retry_hint))
            }
            // Limiting resumes within a second of the backend's return.
            Verdict::Failed(failure) => {
                matches!(failure_status(failure.action).as_u16(), 429 | 503)
                    .then_some(Duration::from_secs(1))
            }
        }
    }

    fn too_many(&self, key: &StoredKey, decision: &Decision, refusal: &Refusal) -> HttpResponse {
        let (plan, quota) = (&self.policy.plan, &decision.quotas[refusal.quota]);
        let is_violated =
            |it: &&Quota| it.window == quota.window || (it.limit.is_some() && it.remaining() == 0);
        let violated = decision.quotas.iter().filter(is_violated);
        let info = RejectionInfo {
            violated: violated.map(|it| window_to_name(&decision.quotas, it)).collect(),
            namespace: Arc::clone(&plan.namespace),
            key: KeyText::stem(&plan.namespace).with(key).as_str().into(),
            strategy: plan.strategy,
            limit: quota.limit.unwrap_or(quota.capacity()),
            retry_after: self.retry_after(decision),
            remaining_after_waiting: refusal.remaining_after_waiting,
            suppression_factor: (plan.strategy == Strategy::Suppressed)
                .then(|| decision.factor.unwrap_or(1.0)),
        };
        let mut builder = HttpResponse::TooManyRequests();
        self.headers.refused(decision, &info, &mut builder);
        let mut response = self.policy.responder.respond(&info, builder);
        response.extensions_mut().insert(info);
        response
    }
}

pub(super) fn failure_status(action: FailureAction) -> StatusCode {
    let custom = match action {
        FailureAction::Refuse(Some(code)) => StatusCode::from_u16(code).ok(),
        _ => None,
    };
    custom.unwrap_or(StatusCode::SERVICE_UNAVAILABLE)
}

fn unavailable(status: StatusCode, wait: Option<Duration>) -> HttpResponse {
    let mut builder = HttpResponseBuilder::new(status);
    if let Some(wait) = wait {
        builder.insert_header((RETRY_AFTER, wait.as_secs()));
    }
    builder.insert_header(ContentType::plaintext()).body("The rate limiter is unavailable")
}
