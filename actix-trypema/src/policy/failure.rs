//! The policies that answer a backend's failure.

use std::{fmt, sync::Arc};

use actix_web::http::StatusCode;

use crate::{
    error::BackendFailure,
    limiter::FailurePolicy,
    record::FailureAction,
    store::{AnyBackend, Local},
};

/// What happens to a request when its backend fails.
///
/// ```
/// use actix_trypema::{BackendErrorPolicy, Registry};
///
/// let registry = Registry::builder().on_backend_error(BackendErrorPolicy::FailClosed).build()?;
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
#[non_exhaustive]
pub enum BackendErrorPolicy {
    /// Admit it. While Redis is too full to write, the limit is enforced in this process.
    #[default]
    FailOpen,
    /// Answer 503.
    FailClosed,
    /// Enforce the limit in this process alone. These counts are not carried back to Redis.
    Fallback(Local),
    /// Ask the function.
    Custom(Arc<dyn Fn(&BackendFailure) -> ErrorAction + Send + Sync>),
}

impl BackendErrorPolicy {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::FailOpen => "fail_open",
            Self::FailClosed => "fail_closed",
            Self::Fallback(_) => "fallback",
            Self::Custom(_) => "custom",
        }
    }

    pub(crate) fn for_limiter(&self) -> FailurePolicy {
        match self.clone() {
            Self::FailOpen => FailurePolicy::Open,
            Self::FailClosed => FailurePolicy::Choose(Arc::new(|_| FailureAction::Refuse(None))),
            Self::Fallback(local) => FailurePolicy::Fallback(AnyBackend::from(local).0),
            Self::Custom(choose) => FailurePolicy::Choose(Arc::new(move |it| match choose(it) {
                ErrorAction::Admit => FailureAction::Admit,
                ErrorAction::Reject { status } => FailureAction::Refuse(Some(status.as_u16())),
            })),
        }
    }
}

impl fmt::Debug for BackendErrorPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The answer of a [`BackendErrorPolicy::Custom`] function.
///
/// ```
/// use actix_trypema::{BackendFailure, ErrorAction};
/// use actix_web::http::StatusCode;
///
/// fn admit_if_slow(failure: &BackendFailure) -> ErrorAction {
///     match failure {
///         BackendFailure::Timeout(_) => ErrorAction::Admit,
///         _ => ErrorAction::Reject { status: StatusCode::SERVICE_UNAVAILABLE },
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorAction {
    /// Let the request through.
    Admit,
    /// Answer without calling the handler.
    Reject {
        /// The status of the answer.
        status: StatusCode,
    },
}
