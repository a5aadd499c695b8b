//! The registry and the client's address as a handler's parameters, and its errors as responses.

use std::future::{Ready, ready};

use actix_web::{
    Error, FromRequest, HttpRequest, HttpResponse, ResponseError,
    dev::{Payload, ServiceRequest},
    error::ErrorInternalServerError,
    http::{StatusCode, header::ContentType},
};

use crate::{
    error::{ClientError, FleetError},
    policy::{
        extract::{ClientIp, KeyExtractor},
        http_limiter::NOT_SET_UP,
    },
    registry::Registry,
    throttle::Throttle,
};

fn registry_of(request: &ServiceRequest) -> Result<&Registry, Error> {
    static LOG: Throttle = Throttle::new();
    Registry::of(request).map_err(|fix| {
        if LOG.allows() {
            tracing::error!(route = request.match_pattern(), "{fix}");
        }
        ErrorInternalServerError(NOT_SET_UP)
    })
}

/// The request's registry, in whichever form it was given to `app_data`.
impl FromRequest for Registry {
    type Error = Error;
    type Future = Ready<Result<Self, Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(registry_of(&ServiceRequest::from_request(request.clone())).cloned())
    }
}

impl FromRequest for ClientIp {
    type Error = Error;
    type Future = Ready<Result<Self, Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = ServiceRequest::from_request(request.clone());
        let find =
            |registry: &Registry| Ok(Self(registry.client_ip().extract(&request)?.to_string()));
        ready(registry_of(&request).and_then(find))
    }
}

/// In a handler, `?` makes it a 503 if the backend failed, and else a 500.
impl ResponseError for ClientError {
    fn status_code(&self) -> StatusCode {
        status(matches!(self, Self::Backend(_)))
    }

    fn error_response(&self) -> HttpResponse {
        without_cause(self, self.status_code())
    }
}

/// In a handler, `?` makes it a 503 if the backend failed, and else a 500.
impl ResponseError for FleetError {
    fn status_code(&self) -> StatusCode {
        status(matches!(self, Self::Backend(_)))
    }

    fn error_response(&self) -> HttpResponse {
        without_cause(self, self.status_code())
    }
}

fn status(has_backend_failed: bool) -> StatusCode {
    if has_backend_failed {
        StatusCode::SERVICE_UNAVAILABLE
    } else {
        StatusCode::INTERNAL_SERVER_ERROR
    }
}

/// The cause is for the developer, so it is logged and not sent.
fn without_cause(cause: &dyn std::error::Error, status: StatusCode) -> HttpResponse {
    static LOG: Throttle = Throttle::new();
    if LOG.allows() {
        tracing::error!("a handler's call of the rate limiter failed: {cause}");
    }
    let reason = status.canonical_reason().unwrap_or_default();
    HttpResponse::build(status).insert_header(ContentType::plaintext()).body(reason)
}
