//! A limiter for requests: its policy, and the response to a request that it does not serve.

use std::{
    sync::{Arc, Once},
    time::Duration,
};

use actix_web::{
    HttpResponse, HttpResponseBuilder,
    error::InternalError,
    http::{
        StatusCode,
        header::{ContentType, RETRY_AFTER},
    },
};
use smallvec::SmallVec;

use super::{
    error_info::{ErrorInfo, ErrorKind},
    extract::KeyError,
    headers::HeaderWriter,
    options::HeaderMode,
    policy::{OnError, Policy},
    responder::{RejectionInfo, RejectionKind, rule_to_name},
};
use crate::{
    error::ConfigError,
    key::StoredKey,
    limit::Strategy,
    limiter::{FailurePolicy, Finality, Handle, Limiter, Manner, Patience},
    record::{FailureAction, Outcome, Quota},
    store::{SharedStores, Store},
    throttle::Throttle,
};

pub(crate) const NOT_SET_UP: &str = "The rate limiter is not set up correctly";

pub(crate) struct HttpLimiter {
    /// Its rules are those that the limiter started with.
    pub policy: Policy,
    pub limiter: Arc<Limiter>,
    pub headers: HeaderWriter,
    pub manner: Manner,
    /// Whether any request or key could be let through uncounted.
    pub has_exemptions: bool,
    no_peer_logged: Once,
}

impl Handle for &HttpLimiter {
    fn limiter(&self) -> &Arc<Limiter> {
        &self.limiter
    }
}

impl HttpLimiter {
    pub fn new(policy: Policy, store: Arc<dyn Store>) -> Result<Self, ConfigError> {
        policy.check(&policy.budget.rules)?;
        let on_failure = match &policy.on_error {
            OnError::Policy(on_error) => on_error.for_limiter(),
            OnError::BackendsFallback => {
                store.fallback().map_or(FailurePolicy::Open, FailurePolicy::Fallback)
            }
        };
        let shared = policy.registry.as_ref().map(|registry| registry.shared.clone());
        let shared = shared.unwrap_or_else(|| SharedStores::among([&store]));
        let limiter = Arc::new(Limiter::new(&policy.budget, store, shared, on_failure)?);
        let headers = HeaderWriter::new(&policy, limiter.clock().clone());
        let manner = Manner {
            finality: if policy.holds_cost() { Finality::Held } else { Finality::Final },
            patience: limiter.max_delay.map_or(Patience::None, |_| Patience::Brief),
            is_request: true,
            wants_details: policy.records() || headers.shows_reset(),
            wants_quotas: policy.response.headers == HeaderMode::OpenAi,
        };
        let has_exemptions = policy.is_disabled
            || !policy.request.excludes.is_empty()
            || !policy.request.allowed.is_empty();
        Ok(Self { policy, limiter, headers, manner, has_exemptions, no_peer_logged: Once::new() })
    }

    #[cfg(feature = "utoipa")]
    pub fn policy_in_force(&self) -> Policy {
        let mut policy = self.policy.clone();
        policy.budget.rules = self.limiter.rules();
        policy.is_disabled |= policy.budget.rules.is_empty() && !policy.budget.has_plan;
        policy
    }

    /// Whether managing a client through one does all that the other would.
    pub fn counts_like(&self, other: &Self) -> bool {
        let traits =
            |it: &Self| (it.limiter.terms, it.policy.budget.has_plan, it.policy.request.per_route);
        traits(self) == traits(other) && self.limiter.rules() == other.limiter.rules()
    }

    /// Logs a key error that is the developer's to mend, not the client's.
    #[cold]
    pub fn explain(&self, error: &KeyError) {
        if *error == KeyError::NoPeerAddress {
            self.no_peer_logged.call_once(|| {
                tracing::warn!(
                    namespace = &*self.policy.budget.namespace,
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
            tracing::error!(namespace = &*self.policy.budget.namespace, "{fix}");
        }
        actix_web::error::ErrorInternalServerError(NOT_SET_UP)
    }

    /// Counts a refusal for `Registry::refusals`, or one that shadow mode has waived.
    pub fn list_refused(&self, key: StoredKey, plain: Option<&str>) {
        if let Some(registry) = &self.policy.registry {
            let plain = plain.filter(|_| self.policy.request.shows_keys);
            registry.controls.refused.add(&self.limiter.terms, key, plain);
        }
    }

    /// The response to a request that the outcome stops.
    #[cold]
    pub fn refusal(&self, key: &StoredKey, outcome: &Outcome) -> HttpResponse {
        match outcome.failure() {
            Some(failure) => {
                self.unavailable(failure_status(failure.action), self.retry_after(outcome))
            }
            None => self.too_many(key, outcome),
        }
    }

    /// The error, with the response that the responder gives it, if it gives one.
    #[cold]
    pub fn error(&self, kind: ErrorKind, error: actix_web::Error) -> actix_web::Error {
        let status = error.as_response_error().status_code();
        match self.custom_error(kind, status, error.to_string(), HttpResponseBuilder::new(status)) {
            Some(response) => InternalError::from_response(error, response).into(),
            None => error,
        }
    }

    fn custom_error(
        &self,
        kind: ErrorKind,
        status: StatusCode,
        message: String,
        builder: HttpResponseBuilder,
    ) -> Option<HttpResponse> {
        let info = ErrorInfo {
            namespace: Arc::clone(&self.policy.budget.namespace),
            kind,
            status,
            message,
        };
        self.policy.response.responder.respond_to_error(&info, builder)
    }

    fn unavailable(&self, status: StatusCode, wait: Option<Duration>) -> HttpResponse {
        const MESSAGE: &str = "The rate limiter is unavailable";
        let builder = || {
            let mut builder = HttpResponseBuilder::new(status);
            if let Some(wait) = wait {
                builder.insert_header((RETRY_AFTER, wait.as_secs()));
            }
            builder
        };
        self.custom_error(ErrorKind::Unavailable, status, MESSAGE.into(), builder())
            .unwrap_or_else(|| builder().insert_header(ContentType::plaintext()).body(MESSAGE))
    }

    /// The wait that a client is told.
    pub fn retry_after(&self, outcome: &Outcome) -> Option<Duration> {
        if let Some(refusal) = outcome.refusal() {
            return refusal.wait.or(outcome.factor().and(self.policy.response.retry_hint));
        }
        // Limiting resumes within a second of the backend's return.
        let status = failure_status(outcome.failure()?.action);
        matches!(status.as_u16(), 429 | 503).then_some(Duration::from_secs(1))
    }

    fn too_many(&self, key: &StoredKey, outcome: &Outcome) -> HttpResponse {
        let (terms, quotas) = (&self.limiter.terms, outcome.quotas());
        let refusal = outcome.refusal().copied().unwrap_or_default();
        let quota = &quotas[refusal.quota];
        let is_violated = |it: &&Quota| {
            it.rule.kind == quota.rule.kind || (it.limit().is_some() && it.remaining() == 0)
        };
        let mut violated = SmallVec::new();
        for quota in quotas.iter().filter(is_violated) {
            violated.push(rule_to_name(quotas, quota));
        }
        let info = RejectionInfo {
            violated,
            kind: RejectionKind::of(&refusal, quota.rule.kind),
            namespace: Arc::clone(&self.policy.budget.namespace),
            key: terms.namespace.key_text(key).as_str().into(),
            strategy: terms.strategy,
            limit: quota.limit().unwrap_or(quota.capacity()),
            retry_after: self.retry_after(outcome),
            remaining_after_waiting: refusal.remaining_after_waiting,
            suppression_factor: (terms.strategy == Strategy::Suppressed)
                .then(|| outcome.factor().unwrap_or(1.0)),
        };
        let mut builder = HttpResponse::TooManyRequests();
        self.headers.refused(outcome, &info, &mut builder);
        let mut response = self.policy.response.responder.respond(&info, builder);
        self.headers.beside_refusal(outcome, 0, response.headers_mut());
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
