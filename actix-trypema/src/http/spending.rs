//! What [`Client::spend`](crate::Client::spend) answers.

use std::{fmt, sync::Arc, time::Duration};

use actix_web::{HttpResponse, ResponseError, http::StatusCode};

use super::limiter::{HttpLimiter, failure_status};
use crate::{
    error::BackendFailure,
    store::{Operation, Standing},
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
    operation: Operation,
}

impl Refused {
    pub(super) fn new(limiter: &Arc<HttpLimiter>, operation: Operation) -> Self {
        Self(Box::new(Cause { limiter: Arc::clone(limiter), operation }))
    }

    /// When to try again. `None` if no wait is known or none would help.
    #[must_use]
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.limiter.retry_after(&self.0.operation.decision)
    }

    /// Whether a limit refused it, and not a backend's failure.
    #[must_use]
    pub fn is_limited(&self) -> bool {
        self.backend_failure().is_none()
    }

    /// The failure, if that is why it was refused.
    #[must_use]
    pub fn backend_failure(&self) -> Option<&BackendFailure> {
        self.0.operation.decision.failure().map(|failure| &failure.cause)
    }

    /// How long to sleep before trying again, or `None` if a limit will never admit it.
    pub(super) fn pause(&self) -> Option<Duration> {
        // A reset, a raised limit or a finished request may end the wait early.
        const LONGEST: Duration = Duration::from_secs(1);
        const AFTER_SHEDDING: Duration = Duration::from_millis(100);
        let decision = &self.0.operation.decision;
        let wait = decision.refusal()?.wait.or(decision.factor.map(|_| AFTER_SHEDDING))?;
        Some(wait.clamp(Duration::from_millis(1), LONGEST))
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = &self.0.limiter.policy.namespace;
        match self.backend_failure() {
            Some(_) => write!(f, "the rate limiter of {namespace:?} is unavailable"),
            None => write!(f, "over the rate limit of {namespace:?}"),
        }
    }
}

impl fmt::Debug for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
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
        let failure = self.0.operation.decision.failure();
        failure.map_or(StatusCode::TOO_MANY_REQUESTS, |failure| failure_status(failure.action))
    }

    fn error_response(&self) -> HttpResponse {
        self.0.limiter.refusal(&self.0.operation)
    }
}
