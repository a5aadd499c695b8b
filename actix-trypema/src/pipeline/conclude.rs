//! From what was found to what is done. Every request ends in [`Limiter::rule`], once.

use std::{sync::Arc, time::Instant};

use actix_web::{
    HttpResponse, HttpResponseBuilder,
    http::{
        StatusCode,
        header::{ContentType, HeaderMap, RETRY_AFTER},
    },
};

use super::{Limiter, Pass, Ruling, Visit};
use crate::{
    ErrorAction, HeaderMode, KeyError, LimitOutcome, RateLimitInfo, RejectionInfo, Strategy,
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
    pub(super) fn records(&self, visit: Visit<'_>) -> bool {
        visit.record || self.policy.record_outcome || self.policy.permissive
    }

    pub(super) fn bypass(&self, visit: Visit<'_>) -> Ruling {
        self.rule(visit, Tally::Bypassed, || LimitOutcome::Bypassed, || Ruling::Free)
    }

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

    pub(super) fn conclude(&self, visit: Visit<'_>, pass: &mut Pass, verdict: &Verdict) -> Ruling {
        match *verdict {
            Verdict::Admitted { factor } => self.admit(visit, pass, factor),
            Verdict::Refused(refusal) => self.refuse(visit, &pass.charge, refusal),
        }
    }

    fn admit(&self, visit: Visit<'_>, pass: &mut Pass, factor: Option<f64>) -> Ruling {
        let policy = &self.policy;
        // A limit that is not enforced is not advertised.
        pass.advertise = policy.headers != HeaderMode::Off && !policy.permissive;
        pass.factor = (policy.strategy == Strategy::Suppressed).then(|| factor.unwrap_or(0.0));
        pass.reserved = policy.count.gives_back().then(Instant::now);
        let outcome = || {
            let quota = pass.charge.lowest();
            match factor {
                Some(factor) => LimitOutcome::Suppressed { factor, admitted: true },
                None => LimitOutcome::Admitted { limit: quota.limit, remaining: quota.remaining() },
            }
        };
        let has_work = pass.advertise || pass.reserved.is_some();
        self.rule(visit, Tally::Admitted, outcome, || {
            if has_work { Ruling::Passed } else { Ruling::Free }
        })
    }

    #[cold]
    fn refuse(&self, visit: Visit<'_>, charge: &Charge, refusal: Refusal) -> Ruling {
        let outcome = || match refusal {
            Refusal { factor: Some(factor), wait: None, .. } => {
                LimitOutcome::Suppressed { factor, admitted: false }
            }
            Refusal { wait, .. } => LimitOutcome::Limited { retry_after: wait },
        };
        self.rule(visit, Tally::Rejected, outcome, || {
            Ruling::Stop(self.refusal(charge, &refusal).into())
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
        let mut headers = HeaderMap::new();
        self.advertiser.refused(charge, quota, &info, &mut headers);
        let mut builder = HttpResponse::TooManyRequests();
        for header in headers {
            builder.insert_header(header);
        }
        let mut response = policy.responder.respond(&info, builder);
        response.extensions_mut().insert(info);
        response
    }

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
