//! Backend failures, and the policies that answer them.

use std::{fmt, sync::Arc, time::Duration};

use actix_web::http::StatusCode;
use trypema::TrypemaError;

use crate::Local;

/// Why a backend gave no verdict.
#[derive(Clone, Debug, thiserror::Error)]
pub enum BackendFailure {
    /// No answer came within `backend_timeout`.
    #[error("the backend did not answer within {0:?}")]
    Timeout(Duration),
    /// The backend could not be reached, or answered with an error.
    #[error("the backend failed")]
    Error(#[source] Arc<TrypemaError>),
}

impl BackendFailure {
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Timeout(_) => "timeout",
            Self::Error(_) => "error",
        }
    }
}

impl From<TrypemaError> for BackendFailure {
    fn from(error: TrypemaError) -> Self {
        Self::Error(Arc::new(error))
    }
}

/// What happens to a request when its backend fails.
#[derive(Clone, Default)]
pub enum BackendErrorPolicy {
    /// Admit it.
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
}

impl fmt::Debug for BackendErrorPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The answer of a [`BackendErrorPolicy::Custom`] function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorAction {
    /// Let the request through.
    Admit,
    /// Answer without calling the handler.
    Reject {
        /// The status of the answer.
        status: StatusCode,
    },
}
