//! A limiter for requests: its policy, and the response to a request that it does not serve.

use std::{
    sync::{Arc, Once},
    time::Duration,
};

use actix_web::{
    HttpResponse, HttpResponseBuilder,
    http::{
        StatusCode,
        header::{ContentType, RETRY_AFTER},
    },
};
use smallvec::SmallVec;

use super::{
    extract::KeyError,
    headers::HeaderWriter,
    options::HeaderMode,
    policy::{OnError, Policy},
    responder::{RejectionInfo, rule_to_name},
};
use crate::{
    error::ConfigError,
    key::StoredKey,
    limit::Strategy,
    limiter::{FailurePolicy, Limiter},
    store::{Decision, FailureAction, Operation, Quota, Store, Verdict},
    throttle::Throttle,
};

pub(crate) const NOT_SET_UP: &str = "The rate limiter is not set up correctly";

pub(crate) struct HttpLimiter {
    /// Its rules are those that the limiter started with.
    pub policy: Policy,
    pub limiter: Arc<Limiter>,
    pub headers: HeaderWriter,
    /// Whether its costs are final, and it shows no more of a decision than its `Standing`.
    pub may_use_lease: bool,
    /// Whether any request or key could be let through uncounted.
    pub has_exemptions: bool,
    no_peer_logged: Once,
}

impl HttpLimiter {
    pub fn new(policy: Policy, store: Arc<dyn Store>) -> Result<Self, ConfigError> {
        let terms = policy.check(&policy.rules)?;
        let on_failure = match &policy.on_error {
            OnError::Policy(on_error) => on_error.for_limiter(),
            OnError::BackendsFallback => {
                store.fallback().map_or(FailurePolicy::Open, FailurePolicy::Fallback)
            }
        };
        let limiter = Arc::new(Limiter::new(terms, policy.rules.clone(), store, on_failure)?);
        let headers = HeaderWriter::new(&policy, limiter.clock().clone());
        let shows_more =
            policy.records() || !matches!(policy.headers, HeaderMode::Legacy | HeaderMode::Off);
        let may_use_lease = !policy.holds_cost() && !shows_more;
        let has_exemptions =
            policy.is_disabled || !policy.excludes.is_empty() || !policy.allowed.is_empty();
        Ok(Self {
            policy,
            limiter,
            headers,
            may_use_lease,
            has_exemptions,
            no_peer_logged: Once::new(),
        })
    }

    #[cfg(feature = "utoipa")]
    pub fn policy_in_force(&self) -> Policy {
        let (rules, policy) = (self.limiter.rules(), self.policy.clone());
        Policy {
            is_disabled: policy.is_disabled || (rules.is_empty() && !policy.has_plan),
            rules,
            ..policy
        }
    }

    /// Logs a key error that is the developer's to mend, not the client's.
    #[cold]
    pub fn explain(&self, error: &KeyError) {
        if *error == KeyError::NoPeerAddress {
            self.no_peer_logged.call_once(|| {
                tracing::warn!(
                    namespace = &*self.policy.namespace,
                    "a request has no peer address to count by; behind a proxy on a Unix socket, use \
                     `RealIp::xff(TrustedProxies::new([\"unix\"])?)`; in a test, set `TestRequest::peer_addr`"
                );
            });
        }
    }

    /// Logs a mistake that only a request could show, and returns what the client is told.
    #[cold]
    pub fn misconfigured(&self, fix: &dyn std::fmt::Display) -> actix_web::Error {
        static LOG: Throttle = Throttle::new();
        if LOG.allows() {
            tracing::error!(namespace = &*self.policy.namespace, "{fix}");
        }
        actix_web::error::ErrorInternalServerError(NOT_SET_UP)
    }

    /// Counts a refusal for `Registry::limited`.
    pub fn list_refused(&self, key: StoredKey, plain: Option<&str>) {
        if let Some(registry) = &self.policy.registry {
            registry.controls.refused.add(self.limiter.terms.namespace, key, plain);
        }
    }

    /// The response to a request that the operation stops.
    #[cold]
    pub fn refusal(&self, operation: &Operation) -> HttpResponse {
        match operation.decision.failure() {
            Some(failure) => {
                unavailable(failure_status(failure.action), self.retry_after(&operation.decision))
            }
            None => self.too_many(operation),
        }
    }

    /// The wait that a client is told.
    pub fn retry_after(&self, decision: &Decision) -> Option<Duration> {
        match &decision.verdict {
            Verdict::Undecided | Verdict::Admitted => None,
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

    fn too_many(&self, operation: &Operation) -> HttpResponse {
        let Operation { terms, key, decision, .. } = operation;
        let refusal = decision.refusal().copied().unwrap_or_default();
        let quota = &decision.quotas[refusal.quota];
        let is_violated = |it: &&Quota| {
            it.rule.kind == quota.rule.kind || (it.limit().is_some() && it.remaining() == 0)
        };
        let mut violated = SmallVec::new();
        for quota in decision.quotas.iter().filter(is_violated) {
            violated.push(rule_to_name(&decision.quotas, quota));
        }
        let info = RejectionInfo {
            violated,
            namespace: Arc::clone(&self.policy.namespace),
            key: terms.namespace.key_text(key).as_str().into(),
            strategy: terms.strategy,
            limit: quota.limit().unwrap_or(quota.capacity()),
            retry_after: self.retry_after(decision),
            remaining_after_waiting: refusal.remaining_after_waiting,
            suppression_factor: (terms.strategy == Strategy::Suppressed)
                .then(|| decision.factor.unwrap_or(1.0)),
        };
        let mut builder = HttpResponse::TooManyRequests();
        self.headers.refused(decision, &info, &mut builder);
        let mut response = self.policy.responder.respond(&info, builder);
        self.headers.beside_refusal(operation, response.headers_mut());
        response.extensions_mut().insert(info);
        response
    }
}

pub(crate) fn failure_status(action: FailureAction) -> StatusCode {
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
