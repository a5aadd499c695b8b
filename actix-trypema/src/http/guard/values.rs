//! Checks on an attribute's expressions, which only the compiler can evaluate. The expansion gives
//! each call the span of the user's tokens.

use std::sync::Arc;

use actix_web::dev::ServiceRequest;

use crate::{
    error::BackendFailure,
    policy::{
        extract::KeyExtractor,
        failure::{BackendErrorPolicy, ErrorAction},
        policy::OnError,
        request::RequestFn,
        responder::RejectionResponder,
    },
};

/// # Panics
///
/// At compile time, if the limit is 0.
#[must_use]
#[track_caller]
pub const fn check_limit(limit: u64) -> u64 {
    assert!(limit > 0, "this limit is 0, which would refuse every request; make it at least 1");
    limit
}

/// # Panics
///
/// At compile time, if the cost is above a limit other than a prepaid balance's 0.
#[must_use]
#[track_caller]
pub const fn check_cost(cost: u64, mut limits: &[u64]) -> u64 {
    while let [limit, rest @ ..] = limits {
        assert!(
            cost <= *limit || *limit == 0,
            "this cost is above the limit, so every request would be refused; lower the cost or \
             raise the limit"
        );
        limits = rest;
    }
    cost
}

/// The value of `key = extractor(..)`.
pub fn extractor(value: impl KeyExtractor) -> Arc<dyn KeyExtractor> {
    Arc::new(value)
}

/// The value of `responder`.
pub fn responder(value: impl RejectionResponder) -> Arc<dyn RejectionResponder> {
    Arc::new(value)
}

/// The value of `exclude`.
pub fn exclude(value: fn(&ServiceRequest) -> bool) -> RequestFn<bool> {
    Arc::new(value)
}

/// The value of `on_error = custom(..)`.
pub fn custom_on_error(value: fn(&BackendFailure) -> ErrorAction) -> OnError {
    OnError::Policy(BackendErrorPolicy::Custom(Arc::new(value)))
}
