//! What [`Client::spend`](crate::Client::spend) answers.

use std::{fmt, sync::Arc, time::Duration};

use actix_web::{HttpResponse, ResponseError, error::ErrorInternalServerError, http::StatusCode};

use super::limiter::{HttpLimiter, NOT_SET_UP, failure_status};
use crate::{
    error::BackendFailure,
    store::{Decision, Operation, Standing},
};

/// A cost that was let through.
///
/// ```
/// async fn send(client: &actix_trypema::Client) {
///     if let Ok(admitted) = client.spend(1).await {
///         println!("{:?} left", admitted.remaining());
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Admitted {
    remaining: Option<u64>,
}

impl Admitted {
    #[inline]
    pub(super) fn with(standing: Option<Standing>) -> Self {
        Self { remaining: standing.map(|standing| standing.remaining) }
    }

    /// What is left in the window with the least left. `None` if no limit applied, or a failure
    /// policy admitted it.
    #[must_use]
    pub fn remaining(&self) -> Option<u64> {
        self.remaining
    }
}

/// A cost that a limit or a failure policy turned down. In a handler, `?` makes it the response
/// that a request would have got.
///
/// ```
/// async fn send(client: &actix_trypema::Client) -> actix_web::Result<&'static str> {
///     client.spend(1).await?;
///     Ok("Sent")
/// }
/// ```
pub struct Refused(Box<Cause>);

struct Cause {
    limiter: Arc<HttpLimiter>,
    /// The error is a mistake in the set-up, with its fix.
    operation: Result<Operation, Arc<str>>,
}

impl Refused {
    pub(super) fn new(limiter: &Arc<HttpLimiter>, operation: Operation) -> Self {
        Self(Box::new(Cause { limiter: Arc::clone(limiter), operation: Ok(operation) }))
    }

    #[cold]
    pub(super) fn misconfigured(limiter: &Arc<HttpLimiter>, fix: &Arc<str>) -> Self {
        limiter.misconfigured(fix);
        Self(Box::new(Cause { limiter: Arc::clone(limiter), operation: Err(Arc::clone(fix)) }))
    }

    /// When to try again. `None` if no wait is known or none would help.
    #[must_use]
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.limiter.retry_after(self.decision()?)
    }

    /// Whether a limit refused it, and not a backend's failure or a mistake in the set-up.
    #[must_use]
    pub fn is_limited(&self) -> bool {
        self.decision().is_some_and(|decision| decision.failure().is_none())
    }

    /// The failure, if that is why it was refused.
    #[must_use]
    pub fn backend_failure(&self) -> Option<&BackendFailure> {
        self.decision()?.failure().map(|failure| &failure.cause)
    }

    fn decision(&self) -> Option<&Decision> {
        self.0.operation.as_ref().ok().map(|operation| &operation.decision)
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = &self.0.limiter.policy.namespace;
        match (&self.0.operation, self.backend_failure()) {
            (Err(fix), _) => write!(f, "cannot spend from {namespace:?}: {fix}"),
            (_, Some(_)) => write!(f, "the rate limiter of {namespace:?} is unavailable"),
            (_, None) => write!(f, "over the rate limit of {namespace:?}"),
        }
    }
}

impl fmt::Debug for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.operation.is_err() {
            return fmt::Display::fmt(self, f);
        }
        f.debug_struct("Refused")
            .field("namespace", &self.0.limiter.policy.namespace)
            .field("is_limited", &self.is_limited())
            .field("retry_after", &self.retry_after())
            .finish()
    }
}

impl std::error::Error for Refused {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.backend_failure().map(|failure| failure as _)
    }
}

impl ResponseError for Refused {
    fn status_code(&self) -> StatusCode {
        match self.decision().map(Decision::failure) {
            None => StatusCode::INTERNAL_SERVER_ERROR,
            Some(None) => StatusCode::TOO_MANY_REQUESTS,
            Some(Some(failure)) => failure_status(failure.action),
        }
    }

    fn error_response(&self) -> HttpResponse {
        match &self.0.operation {
            Ok(operation) => self.0.limiter.refusal(operation),
            Err(_) => ErrorInternalServerError(NOT_SET_UP).error_response(),
        }
    }
}
