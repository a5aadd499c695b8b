use actix_web::{
    ResponseError,
    http::{StatusCode, header::HeaderName},
};

/// Why a request has no key. The message goes to the client, so it holds nothing of the request.
///
/// ```
/// use actix_trypema::KeyError;
///
/// fn tenant(request: &actix_web::dev::ServiceRequest) -> Result<String, KeyError> {
///     request.match_info().get("tenant").map(String::from).ok_or(KeyError::Custom("no tenant"))
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// The request came over a Unix socket that is not trusted, or is a test request without one.
    #[error("the request has no peer address")]
    NoPeerAddress,
    /// The header is absent or empty.
    #[error("the {0} header is missing or empty")]
    MissingHeader(HeaderName),
    /// The header's value is not UTF-8.
    #[error("the {0} header is not valid text")]
    InvalidHeader(HeaderName),
    /// The header was sent more than once, with different values.
    #[error("the {0} header has several different values")]
    AmbiguousHeader(HeaderName),
    /// The `authorization` header has another scheme than `Bearer`, or no token.
    #[error("the authorization header has no bearer token")]
    NoBearerToken,
    /// The hop that would be the client is not an address.
    #[error("the client in the {0} header is not an IP address")]
    InvalidAddress(HeaderName),
    /// The header lists more than 64 trusted hops.
    #[error("the {0} header lists more than 64 proxies")]
    TooManyHops(HeaderName),
    /// A cause of your own.
    #[error("{0}")]
    Custom(&'static str),
}

impl ResponseError for KeyError {
    fn status_code(&self) -> StatusCode {
        StatusCode::BAD_REQUEST
    }
}
