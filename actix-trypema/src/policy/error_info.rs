use std::sync::Arc;

use actix_web::http::StatusCode;

/// Why a request was turned away by something other than a limit, for
/// [`respond_to_error`](crate::RejectionResponder::respond_to_error).
///
/// ```
/// fn describe(info: &actix_trypema::ErrorInfo) -> String {
///     format!("{}: {}", info.status, info.message)
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ErrorInfo {
    /// The limiter's namespace.
    pub namespace: Arc<str>,
    /// What went wrong.
    pub kind: ErrorKind,
    /// The status that the builder has.
    pub status: StatusCode,
    /// The text that is sent by default. It holds nothing of the request.
    pub message: String,
}

/// What an [`ErrorInfo`] is about.
///
/// ```
/// assert_eq!(actix_trypema::ErrorKind::Banned.as_str(), "banned");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request has no key: 400.
    InvalidKey,
    /// Its address is banned: 403.
    Banned,
    /// The backend failed: 503, or what a custom policy chose.
    Unavailable,
}

impl ErrorKind {
    /// `invalid_key`, `banned` or `unavailable`.
    #[must_use]
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InvalidKey => "invalid_key",
            Self::Banned => "banned",
            Self::Unavailable => "unavailable",
        }
    }
}
