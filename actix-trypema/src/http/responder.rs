use std::{sync::Arc, time::Duration};

use actix_web::{
    HttpResponse, HttpResponseBuilder,
    http::header::{CONTENT_TYPE, HeaderValue},
};

use crate::limit::Strategy;

/// Why a request was refused. It is also in the refusal's response extensions.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RejectionInfo {
    /// The limiter's namespace.
    pub namespace: Arc<str>,
    /// The client, as [`derived_key`](crate::derived_key) gives it. It holds no token.
    pub key: Arc<str>,
    /// The limiter's strategy.
    pub strategy: Strategy,
    /// The limit that refused.
    pub limit: u64,
    /// After this long, the limiter admits the same request. `None` if no wait is known or none
    /// would help.
    pub retry_after: Option<Duration>,
    /// What the client may spend once it has waited, where that is known.
    pub remaining_after_waiting: Option<u64>,
    /// Under the suppressed strategy, the share of requests being shed.
    pub suppression_factor: Option<f64>,
}

impl RejectionInfo {
    /// The wait as `retry-after` has it: in whole seconds, rounded up, and never 0.
    #[must_use]
    pub fn retry_after_seconds(&self) -> Option<u64> {
        let round_up = |wait: Duration| u64::from(wait.subsec_nanos() > 0);
        self.retry_after.map(|wait| wait.as_secs().saturating_add(round_up(wait)).max(1))
    }
}

/// Writes the body of a refusal.
///
/// Any `fn(&RejectionInfo, HttpResponseBuilder) -> HttpResponse` is one.
pub trait RejectionResponder: Send + Sync + 'static {
    /// Finishes `builder`, which has the status 429 and the headers set. The status may be changed.
    fn respond(&self, info: &RejectionInfo, builder: HttpResponseBuilder) -> HttpResponse;
}

impl<F> RejectionResponder for F
where
    F: Fn(&RejectionInfo, HttpResponseBuilder) -> HttpResponse + Send + Sync + 'static,
{
    fn respond(&self, info: &RejectionInfo, builder: HttpResponseBuilder) -> HttpResponse {
        self(info, builder)
    }
}

/// The default: `Too many requests, retry in 17s`.
#[derive(Clone, Copy, Debug, Default)]
pub struct TextResponder;

impl RejectionResponder for TextResponder {
    fn respond(&self, info: &RejectionInfo, mut builder: HttpResponseBuilder) -> HttpResponse {
        builder
            .insert_header((CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8")));
        match info.retry_after_seconds() {
            Some(seconds) => builder.body(format!("Too many requests, retry in {seconds}s")),
            None => builder.body("Too many requests"),
        }
    }
}

/// `{"error":"rate_limited","namespace":"ip","retry_after_seconds":17}`, with `null` when no wait
/// is known.
#[cfg(feature = "json")]
#[derive(Clone, Copy, Debug, Default)]
pub struct JsonResponder;

#[cfg(feature = "json")]
impl RejectionResponder for JsonResponder {
    fn respond(&self, info: &RejectionInfo, mut builder: HttpResponseBuilder) -> HttpResponse {
        builder.json(serde_json::json!({
            "error": "rate_limited",
            "namespace": &*info.namespace,
            "retry_after_seconds": info.retry_after_seconds(),
        }))
    }
}
