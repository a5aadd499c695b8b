use std::{borrow::Cow, sync::Arc, time::Duration};

use actix_web::{
    HttpResponse, HttpResponseBuilder,
    http::header::{CONTENT_TYPE, HeaderValue},
};
use smallvec::SmallVec;

use super::error_info::ErrorInfo;
use crate::{
    clock::whole_seconds,
    limit::{RuleKind, Strategy},
    record::{Quota, Refusal},
};

/// Why a request was refused. It is also in the refusal's response extensions.
///
/// ```
/// fn log(response: &actix_web::HttpResponse) {
///     if let Some(info) = response.extensions().get::<actix_trypema::RejectionInfo>() {
///         println!("{} is over {}", info.key, info.limit);
///     }
/// }
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RejectionInfo {
    /// The limiter's namespace.
    pub namespace: Arc<str>,
    /// The client, as [`derived_key`](crate::derived_key) gives it. It holds no token.
    pub key: Arc<str>,
    /// The limiter's strategy.
    pub strategy: Strategy,
    /// Which kind of rule refused.
    pub kind: RejectionKind,
    /// The limit that refused.
    pub limit: u64,
    /// After this long, the limiter admits the same request. `None` if no wait is known or none
    /// would help.
    pub retry_after: Option<Duration>,
    /// What the client may spend once it has waited, where that is known.
    pub remaining_after_waiting: Option<u64>,
    /// Under the suppressed strategy, the share of requests being shed.
    pub suppression_factor: Option<f64>,
    /// For [`policy_name`].
    pub(super) violated: SmallVec<[Option<RuleKind>; 2]>,
}

/// Which kind of rule refused a request.
///
/// ```
/// use actix_trypema::{RejectionInfo, RejectionKind};
///
/// fn code(info: &RejectionInfo) -> &'static str {
///     if info.kind == RejectionKind::Calendar { "insufficient_quota" } else { "rate_limit_exceeded" }
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RejectionKind {
    /// A sliding window is full.
    Window,
    /// A token bucket lacks the tokens.
    Bucket,
    /// A calendar window is spent, and so is any credit.
    Calendar,
    /// Too many of the client's requests are running.
    Concurrency,
    /// Requests that are running or waiting hold the room, which may come free at any moment.
    Held,
    /// The client is blocked.
    Block,
}

impl RejectionKind {
    pub(super) fn of(refusal: &Refusal, rule: RuleKind) -> Self {
        match rule {
            _ if refusal.blocked_for.is_some() => Self::Block,
            RuleKind::AtOnce => Self::Concurrency,
            _ if refusal.is_provisional => Self::Held,
            RuleKind::Sliding(_) => Self::Window,
            RuleKind::Bucket(..) => Self::Bucket,
            RuleKind::Calendar(..) | RuleKind::Month(_) | RuleKind::Year(_) => Self::Calendar,
        }
    }
}

impl RejectionInfo {
    /// The wait as `retry-after` has it: in whole seconds, rounded up, and never 0.
    #[must_use]
    pub fn retry_after_seconds(&self) -> Option<u64> {
        self.retry_after.map(|wait| whole_seconds(wait).max(1))
    }

    /// The names that the IETF headers give the windows that refused.
    #[must_use]
    pub fn violated_policies(&self) -> Vec<String> {
        let name = |kind: &Option<RuleKind>| policy_name(&self.namespace, *kind).to_string();
        self.violated.iter().map(name).collect()
    }
}

/// The rule's kind, where a limiter has windows to tell it from.
pub(super) fn rule_to_name(quotas: &[Quota], quota: &Quota) -> Option<RuleKind> {
    let is_alone =
        quotas.iter().all(|it| it.rule.kind == quota.rule.kind || !it.rule.kind.is_window());
    (!is_alone).then_some(quota.rule.kind)
}

/// No namespace holds a `.`, so the names made with one are new.
pub(super) fn policy_name(limiter: &str, kind: Option<RuleKind>) -> Cow<'_, str> {
    match kind {
        Some(RuleKind::AtOnce) => format!("{limiter}.concurrent").into(),
        Some(window) => format!("{limiter}.{}s", window.seconds()).into(),
        None => limiter.into(),
    }
}

/// Writes the body of a refusal.
///
/// Any `fn(&RejectionInfo, HttpResponseBuilder) -> HttpResponse` is one.
///
/// ```
/// use actix_trypema::{Registry, RejectionInfo};
/// use actix_web::{HttpResponse, HttpResponseBuilder};
///
/// fn polite(info: &RejectionInfo, mut builder: HttpResponseBuilder) -> HttpResponse {
///     builder.body(format!("Your limit is {}", info.limit))
/// }
///
/// let builder = Registry::builder().responder(polite);
/// ```
pub trait RejectionResponder: Send + Sync + 'static {
    /// Finishes `builder`, which has the status 429 and the headers set. The status may be changed.
    fn respond(&self, info: &RejectionInfo, builder: HttpResponseBuilder) -> HttpResponse;

    /// Finishes the library's own 400, 403 or 503. With `None`, which is the default, it is plain text.
    fn respond_to_error(
        &self,
        _info: &ErrorInfo,
        _builder: HttpResponseBuilder,
    ) -> Option<HttpResponse> {
        None
    }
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
///
/// ```
/// use actix_trypema::{Registry, TextResponder};
///
/// let registry = Registry::builder().responder(TextResponder).build()?;
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct TextResponder;

impl RejectionResponder for TextResponder {
    fn respond(&self, info: &RejectionInfo, mut builder: HttpResponseBuilder) -> HttpResponse {
        const PLAIN_TEXT: HeaderValue = HeaderValue::from_static("text/plain; charset=utf-8");
        builder.insert_header((CONTENT_TYPE, PLAIN_TEXT)).body(message(info))
    }
}

fn message(info: &RejectionInfo) -> String {
    match info.retry_after_seconds() {
        // It has no spare capacity, so it becomes a body without another allocation.
        Some(seconds) => {
            ["Too many requests, retry in ", itoa::Buffer::new().format(seconds), "s"].concat()
        }
        None => "Too many requests".into(),
    }
}

/// `{"error":"rate_limited","namespace":"ip","retry_after_seconds":17}`, with `null` when no wait
/// is known.
///
/// Needs the feature `json`.
///
/// ```
/// use actix_trypema::{JsonResponder, Registry};
///
/// let registry = Registry::builder().responder(JsonResponder).build()?;
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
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

    fn respond_to_error(
        &self,
        info: &ErrorInfo,
        mut builder: HttpResponseBuilder,
    ) -> Option<HttpResponse> {
        Some(builder.json(serde_json::json!({
            "error": info.kind.as_str(),
            "namespace": &*info.namespace,
            "message": info.message,
        })))
    }
}

/// An RFC 9457 problem of the type `quota-exceeded`, with its `violated-policies`.
///
/// Needs the feature `json`.
///
/// ```
/// use actix_trypema::{ProblemResponder, Registry};
///
/// let registry = Registry::builder().responder(ProblemResponder).build()?;
/// # Ok::<_, actix_trypema::ConfigError>(())
/// ```
#[cfg(feature = "json")]
#[derive(Clone, Copy, Debug, Default)]
pub struct ProblemResponder;

#[cfg(feature = "json")]
impl RejectionResponder for ProblemResponder {
    fn respond(&self, info: &RejectionInfo, mut builder: HttpResponseBuilder) -> HttpResponse {
        builder.content_type("application/problem+json").json(serde_json::json!({
            "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
            "title": "Quota exceeded",
            "status": 429,
            "detail": message(info),
            "violated-policies": info.violated_policies(),
        }))
    }

    fn respond_to_error(
        &self,
        info: &ErrorInfo,
        mut builder: HttpResponseBuilder,
    ) -> Option<HttpResponse> {
        Some(builder.content_type("application/problem+json").json(serde_json::json!({
            "type": "about:blank",
            "title": info.status.canonical_reason().unwrap_or("Error"),
            "status": info.status.as_u16(),
            "detail": info.message,
        })))
    }
}
