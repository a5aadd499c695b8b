use std::{sync::Arc, time::Duration};

/// Why a backend gave no verdict.
///
/// ```
/// use actix_trypema::BackendFailure;
///
/// fn is_slow(failure: &BackendFailure) -> bool {
///     matches!(failure, BackendFailure::Timeout(_))
/// }
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BackendFailure {
    /// No answer came within `backend_timeout`.
    #[error("the backend did not answer within {0:?}")]
    Timeout(Duration),
    /// The backend could not be reached, or answered with an error. The cause is a
    /// `redis::RedisError` where Redis or its connection gave one, and a
    /// [`StorageError`](crate::storage::StorageError) on a storage. The message has no key or password.
    #[error("the backend failed: {}", self.code().map(String::from).or(self.cause()).unwrap_or_default())]
    Error(#[source] Arc<dyn std::error::Error + Send + Sync>),
    /// Too many of the namespace's requests already wait for the backend. No failure policy is
    /// asked: the request gets 503.
    #[error("too many requests are waiting for the backend")]
    Overloaded,
}

impl BackendFailure {
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Timeout(_) => "timeout",
            Self::Error(_) => "error",
            Self::Overloaded => "overloaded",
        }
    }

    #[cfg(feature = "redis")]
    pub(crate) fn redis_error(&self) -> Option<&redis::RedisError> {
        match self {
            Self::Error(error) => error.downcast_ref(),
            _ => None,
        }
    }

    /// Redis's code for the error. Unlike its text, that holds no key, address or password.
    #[cfg_attr(
        not(feature = "redis"),
        expect(clippy::unused_self, reason = "only Redis has codes")
    )]
    pub(crate) fn code(&self) -> Option<&str> {
        #[cfg(feature = "redis")]
        return self.redis_error().and_then(redis_code);
        #[cfg(not(feature = "redis"))]
        None
    }

    /// What went wrong where Redis gave no code. It holds no key or password either.
    pub(crate) fn cause(&self) -> Option<String> {
        let (Self::Error(error), None) = (self, self.code()) else { return None };
        #[cfg(feature = "redis")]
        if let Some(error) = self.redis_error().filter(|error| !error.is_io_error()) {
            // Its details may repeat what was sent, or come from the app's own callback.
            let text = error.to_string();
            return text.split([':', '-']).next().map(|it| it.trim().to_owned());
        }
        Some(error.to_string())
    }

    /// The task that had the call ended without an answer.
    pub(crate) fn lost() -> Self {
        Self::other("the call was lost")
    }

    #[cfg(feature = "redis")]
    pub(crate) fn malformed() -> Self {
        Self::other("the script's reply is malformed")
    }

    fn other(message: &str) -> Self {
        Self::Error(Box::<dyn std::error::Error + Send + Sync>::from(message).into())
    }
}

#[cfg(feature = "redis")]
pub(crate) fn redis_code(error: &redis::RedisError) -> Option<&str> {
    // A right that is missing inside a script comes as a plain `ERR`, in one of these wordings.
    let is_denied =
        |text: &str| text.contains("ACL failure") || text.contains("user executing the script");
    match error.code() {
        _ if error.kind() == redis::ErrorKind::AuthenticationFailed => Some("WRONGPASS"),
        Some("ERR") if error.detail().is_some_and(is_denied) => Some("NOPERM"),
        code => {
            code.filter(|code| code.len() <= 20 && code.bytes().all(|it| it.is_ascii_uppercase()))
        }
    }
}

#[cfg(feature = "redis")]
impl From<redis::RedisError> for BackendFailure {
    fn from(error: redis::RedisError) -> Self {
        Self::Error(Arc::new(error))
    }
}
