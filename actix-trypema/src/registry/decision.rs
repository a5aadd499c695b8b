//! What [`Client::spend`](crate::Client::spend) answers.

use std::{fmt, sync::Arc, time::Duration};

use actix_web::{HttpResponse, ResponseError, error::ErrorInternalServerError, http::StatusCode};

use crate::{
    error::BackendFailure,
    key::StoredKey,
    policy::http_limiter::{HttpLimiter, NOT_SET_UP, failure_status},
    record::{Outcome, Standing},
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
    pub(super) fn with(standing: Option<Standing>) -> Self {
        Self { remaining: standing.map(Standing::remaining) }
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
pub struct Refused(Box<(Arc<HttpLimiter>, Cause)>);

enum Cause {
    Decided(StoredKey, Outcome),
    /// For this much longer.
    Banned(Duration),
    /// A mistake in the set-up, with its fix.
    Mistake(Arc<str>),
}

impl Refused {
    pub(super) fn new(limiter: &Arc<HttpLimiter>, key: StoredKey, outcome: Outcome) -> Self {
        Self(Box::new((Arc::clone(limiter), Cause::Decided(key, outcome))))
    }

    #[cold]
    pub(super) fn banned(limiter: &Arc<HttpLimiter>, left: Duration) -> Self {
        limiter.banned();
        Self(Box::new((Arc::clone(limiter), Cause::Banned(left))))
    }

    #[cold]
    pub(super) fn misconfigured(limiter: &Arc<HttpLimiter>, fix: &Arc<str>) -> Self {
        limiter.misconfigured(fix);
        Self(Box::new((Arc::clone(limiter), Cause::Mistake(Arc::clone(fix)))))
    }

    /// When to try again. `None` if no wait is known or none would help.
    #[must_use]
    pub fn retry_after(&self) -> Option<Duration> {
        match &*self.0 {
            (limiter, Cause::Decided(_, outcome)) => limiter.retry_after(outcome),
            (_, Cause::Banned(left)) => Some(*left),
            (_, Cause::Mistake(_)) => None,
        }
    }

    /// Whether a limit or a ban refused it, and not a backend's failure or a mistake in the set-up.
    #[must_use]
    pub fn is_limited(&self) -> bool {
        !matches!(self.0.1, Cause::Mistake(_)) && self.backend_failure().is_none()
    }

    /// The failure, if that is why it was refused.
    #[must_use]
    pub fn backend_failure(&self) -> Option<&BackendFailure> {
        let Cause::Decided(_, outcome) = &self.0.1 else { return None };
        outcome.failure().map(|failure| &failure.cause)
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = &self.0.0.policy.budget.namespace;
        match (&self.0.1, self.backend_failure()) {
            (Cause::Mistake(fix), _) => write!(f, "cannot spend from {namespace:?}: {fix}"),
            (Cause::Banned(_), _) => write!(f, "the client of {namespace:?} is banned"),
            (_, Some(_)) => write!(f, "the rate limiter of {namespace:?} is unavailable"),
            (_, None) => write!(f, "over the rate limit of {namespace:?}"),
        }
    }
}

impl fmt::Debug for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if matches!(self.0.1, Cause::Mistake(_)) {
            return fmt::Display::fmt(self, f);
        }
        f.debug_struct("Refused")
            .field("namespace", &self.0.0.policy.budget.namespace)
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
        match &self.0.1 {
            Cause::Decided(_, outcome) => outcome
                .failure()
                .map_or(StatusCode::TOO_MANY_REQUESTS, |failure| failure_status(failure.action)),
            Cause::Banned(_) => StatusCode::FORBIDDEN,
            Cause::Mistake(_) => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    fn error_response(&self) -> HttpResponse {
        match &*self.0 {
            (limiter, Cause::Decided(key, outcome)) => limiter.refusal(key, outcome),
            (limiter, Cause::Banned(_)) => limiter.forbidden().error_response(),
            (_, Cause::Mistake(_)) => ErrorInternalServerError(NOT_SET_UP).error_response(),
        }
    }
}
