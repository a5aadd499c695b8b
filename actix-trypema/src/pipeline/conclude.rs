//! From what was found to what is done. Every request ends in [`Limiter::rule`], once.

use std::sync::Arc;

use actix_web::{
    HttpResponse, HttpResponseBuilder,
    http::{
        StatusCode,
        header::{ContentType, RETRY_AFTER},
    },
};

use super::{Limiter, Pass, Ruling, Visit, pass::Judge};
use crate::{
    ErrorAction, KeyError, LimitOutcome, RateLimitInfo, RejectionInfo, Strategy,
    backend::{Charge, Refusal, Verdict},
};

/// Which of the three request counters a request adds to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tally {
    Admitted,
    Rejected,
    Bypassed,
}

impl Limiter {
    #[inline]
    pub(super) fn records(&self, visit: Visit<'_>) -> bool {
        visit.record || self.policy.record_outcome || self.policy.permissive
    }

    pub(super) fn bypass(&self, visit: Visit<'_>) -> Ruling {
        self.rule(visit, Tally::Bypassed, || LimitOutcome::Bypassed, || Ruling::Free)
    }

    #[cold]
    pub(super) fn reject_key(&self, visit: Visit<'_>, error: KeyError) -> Ruling {
        let stop = || Ruling::Stop(Box::new(HttpResponse::from_error(error)));
        self.rule(visit, Tally::Rejected, || LimitOutcome::Bypassed, stop)
    }

    pub(super) fn act(&self, visit: Visit<'_>, action: ErrorAction) -> Ruling {
        let outcome = || LimitOutcome::BackendError;
        match action {
            ErrorAction::Admit => self.rule(visit, Tally::Admitted, outcome, || Ruling::Free),
            ErrorAction::Reject { status } => self
                .rule(visit, Tally::Rejected, outcome, || Ruling::Stop(unavailable(status).into())),
        }
    }

    #[inline]
    pub(super) fn conclude(
        &self,
        visit: Visit<'_>,
        charge: &Charge,
        verdict: &Verdict,
        judge: Judge,
    ) -> Ruling {
        let factor = match verdict {
            Verdict::Admitted { factor } => *factor,
            Verdict::Refused(refusal) => return self.refuse(visit, charge, refusal),
        };
        let outcome = || {
            let quota = charge.lowest();
            match factor {
                Some(factor) => LimitOutcome::Suppressed { factor, admitted: true },
                None => LimitOutcome::Admitted { limit: quota.limit, remaining: quota.remaining() },
            }
        };
        let ruling = || Pass::new(self, charge, factor, judge).map_or(Ruling::Free, Ruling::Passed);
        self.rule(visit, Tally::Admitted, outcome, ruling)
    }

    #[cold]
    pub(super) fn refuse(&self, visit: Visit<'_>, charge: &Charge, refusal: &Refusal) -> Ruling {
        let outcome = || match *refusal {
            Refusal { factor: Some(factor), wait: None, .. } => {
                LimitOutcome::Suppressed { factor, admitted: false }
            }
            Refusal { wait, .. } => LimitOutcome::Limited { retry_after: wait },
        };
        self.rule(visit, Tally::Rejected, outcome, || {
            Ruling::Stop(self.refusal(charge, refusal).into())
        })
    }

    fn refusal(&self, charge: &Charge, refusal: &Refusal) -> HttpResponse {
        let policy = &self.policy;
        let quota = &charge.quotas()[refusal.quota];
        let info = RejectionInfo {
            namespace: Arc::clone(&policy.namespace),
            key: charge.key.as_str().into(),
            strategy: policy.strategy,
            limit: quota.limit,
            retry_after: refusal.wait.or(refusal.factor.and(policy.retry_hint)),
            remaining_after_waiting: refusal.remaining_after_waiting,
            suppression_factor: (policy.strategy == Strategy::Suppressed)
                .then(|| refusal.factor.unwrap_or(1.0)),
        };
        let mut builder = HttpResponse::TooManyRequests();
        self.advertiser.refused(charge, quota, &info, &mut builder);
        let mut response = policy.responder.respond(&info, builder);
        response.extensions_mut().insert(info);
        response
    }

    #[inline]
    fn rule(
        &self,
        visit: Visit<'_>,
        tally: Tally,
        outcome: impl FnOnce() -> LimitOutcome,
        ruling: impl FnOnce() -> Ruling,
    ) -> Ruling {
        self.meter.tally(tally);
        if self.records(visit) {
            RateLimitInfo::of(visit.request).record(Arc::clone(&self.policy.namespace), outcome());
        }
        if tally == Tally::Rejected && self.policy.permissive { Ruling::Free } else { ruling() }
    }
}

fn unavailable(status: StatusCode) -> HttpResponse {
    let mut builder = HttpResponseBuilder::new(status);
    // Limiting resumes within a second of the backend's return.
    if matches!(status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS) {
        builder.insert_header((RETRY_AFTER, 1));
    }
    builder.insert_header(ContentType::plaintext()).body("The rate limiter is unavailable")
}
