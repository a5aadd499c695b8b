//! The headers that advertise a limit. Limiters write from the innermost outwards.

use std::{borrow::Cow, fmt::Write as _, num::NonZero, sync::Arc, time::Duration};

use actix_web::{
    HttpResponseBuilder,
    http::header::{HeaderMap, HeaderName, HeaderValue, RETRY_AFTER},
};

use super::{
    intern::intern,
    options::HeaderMode,
    policy::Policy,
    responder::{RejectionInfo, policy_name, window_to_name},
};
use crate::limit::{
    Decision, Quota, Quotas, Standing, Strategy, tightest, unix_time, whole_seconds,
};

static LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
static REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
static RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
static SUPPRESSION: HeaderName = HeaderName::from_static("x-ratelimit-suppression");
static POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
static STATE: HeaderName = HeaderName::from_static("ratelimit");

/// Which of a response's headers limiters wrote. The others are the handler's, and stay.
#[derive(Clone, Copy, Default)]
#[expect(clippy::struct_excessive_bools, reason = "one for each header")]
pub(crate) struct Written {
    /// What remains of the limit that the legacy headers show, and that limit.
    shown: Option<(u64, u64)>,
    remaining: bool,
    reset: bool,
    suppression: bool,
    policy: bool,
    state: bool,
    /// How many limiters are in the IETF lists.
    listed: u8,
}

/// What an admitted request's headers will say. It is moved with the request's future, so it is
/// small.
pub(crate) enum PendingHeaders {
    /// The window with the least left.
    OneLimit { limit: u64, remaining: u64, reset: Option<NonZero<u64>>, factor: Option<f64> },
    /// Every window, unless the limiter's usual header says all.
    Ietf(Option<Box<Quotas>>),
}

/// One limiter's headers.
pub(crate) struct HeaderWriter {
    mode: HeaderMode,
    shows_remaining: bool,
    shows_factor: bool,
    namespace: Arc<str>,
    /// The limits as written, and the values that they always give.
    usual: Quotas,
    usual_limits: Vec<(u64, HeaderValue)>,
    usual_policy: HeaderValue,
}

impl HeaderWriter {
    pub fn new(policy: &Policy) -> Self {
        let (namespace, usual) = (Arc::clone(&policy.plan.namespace), policy.plan.quotas(&[]));
        let limits = usual.iter().filter_map(|quota| quota.limit);
        Self {
            // A limit that is not enforced is not advertised.
            mode: if policy.permissive { HeaderMode::Off } else { policy.headers },
            shows_remaining: policy.remaining_header || policy.headers == HeaderMode::GitHub,
            shows_factor: policy.plan.strategy == Strategy::Suppressed,
            usual_limits: limits.map(|limit| (limit, lasting(&limit.to_string()))).collect(),
            usual_policy: lasting(&policies(&namespace, &usual)),
            namespace,
            usual,
        }
    }

    /// As [`prepare`](Self::prepare), for the modes that show no more than this.
    #[inline]
    pub fn prepare_brief(&self, Standing { limit, remaining }: Standing) -> Option<PendingHeaders> {
        let factor = self.shows_factor.then_some(0.0);
        (self.mode == HeaderMode::Legacy).then(|| PendingHeaders::OneLimit {
            limit,
            remaining,
            reset: None,
            factor,
        })
    }

    /// `None` if there is nothing to advertise.
    #[inline]
    pub fn prepare(&self, decision: &Decision) -> Option<PendingHeaders> {
        if self.mode == HeaderMode::Off {
            return None;
        }
        let quota = tightest(&decision.quotas)?;
        if self.mode == HeaderMode::Ietf {
            let differs = self.shows_remaining || !self.is_usual(&decision.quotas);
            return Some(PendingHeaders::Ietf(differs.then(|| Box::new(decision.quotas.clone()))));
        }
        let factor = self.shows_factor.then(|| decision.factor.unwrap_or(0.0));
        let reset = (self.mode == HeaderMode::GitHub).then(|| reset_time(quota, quota.frees_in));
        let (limit, remaining, reset) =
            (quota.limit?, quota.remaining(), reset.and_then(NonZero::new));
        Some(PendingHeaders::OneLimit { limit, remaining, reset, factor })
    }

    pub fn admitted(
        &self,
        pending: &PendingHeaders,
        headers: &mut HeaderMap,
        written: &mut Written,
    ) {
        match *pending {
            PendingHeaders::OneLimit { limit, remaining, reset, factor } => {
                if written.shown.is_some_and(|shown| shown <= (remaining, limit)) {
                    return;
                }
                let mut is_ours = written.shown.is_some();
                replace(headers, &LIMIT, Some(self.limit(limit)), &mut is_ours);
                written.shown = is_ours.then_some((remaining, limit));
                let remaining = self.shows_remaining.then(|| remaining.into());
                replace(headers, &REMAINING, remaining, &mut written.remaining);
                replace(headers, &RESET, reset.map(|it| it.get().into()), &mut written.reset);
                replace(headers, &SUPPRESSION, factor.map(suppression), &mut written.suppression);
            }
            PendingHeaders::Ietf(ref quotas) => {
                let quotas = quotas.as_deref().unwrap_or(&self.usual);
                let name = self.name_among(headers, written);
                prepend(headers, &POLICY, self.policy(&name, quotas), &mut written.policy);
                if self.shows_remaining {
                    let items = list(&name, quotas, |quota| {
                        let turns_in = quota.frees_in.filter(|_| quota.window.is_calendar());
                        let reset = turns_in.map_or(quota.window.seconds, whole_seconds);
                        Some(format!("r={};t={reset}", quota.remaining()))
                    });
                    prepend(headers, &STATE, value(items), &mut written.state);
                }
            }
        }
    }

    pub fn refused(
        &self,
        decision: &Decision,
        info: &RejectionInfo,
        builder: &mut HttpResponseBuilder,
    ) {
        let mut set = |name: &HeaderName, value| _ = builder.insert_header((name.clone(), value));
        let (quotas, refusal) = (&decision.quotas, decision.refusal().copied().unwrap_or_default());
        let seconds = info.retry_after_seconds();
        if let Some(seconds) = seconds {
            set(&RETRY_AFTER, HeaderValue::from(seconds));
        }
        match self.mode {
            // These headers are about rates, and none of those refused.
            _ if quotas[refusal.quota].window.is_concurrent() => {}
            HeaderMode::Legacy | HeaderMode::GitHub => {
                set(&LIMIT, self.limit(info.limit));
                if let Some(factor) = info.suppression_factor {
                    set(&SUPPRESSION, suppression(factor));
                }
                if self.mode == HeaderMode::GitHub {
                    // GitHub's clients know a rate limit by this 0.
                    set(&REMAINING, 0.into());
                    set(&RESET, reset_time(&quotas[refusal.quota], info.retry_after).into());
                } else if self.shows_remaining {
                    let open = tightest(quotas).filter(|_| refusal.blocked_for.is_none());
                    set(&REMAINING, open.map_or(0, Quota::remaining).into());
                }
            }
            HeaderMode::Ietf => {
                set(&POLICY, self.policy(&self.namespace, quotas));
                let state = seconds.map_or("r=0".into(), |seconds| format!("r=0;t={seconds}"));
                let refusing = quotas[refusal.quota].window;
                let item = |quota: &Quota| (quota.window == refusing).then(|| state.clone());
                set(&STATE, value(list(&self.namespace, quotas, item)));
            }
            HeaderMode::Off => {}
        }
    }

    #[inline]
    fn limit(&self, limit: u64) -> HeaderValue {
        let usual = self.usual_limits.iter().find(|(usual, _)| *usual == limit);
        usual.map_or_else(|| limit.into(), |(_, value)| value.clone())
    }

    fn policy(&self, name: &str, quotas: &[Quota]) -> HeaderValue {
        if *name == *self.namespace && self.is_usual(quotas) {
            return self.usual_policy.clone();
        }
        value(policies(name, quotas))
    }

    fn is_usual(&self, quotas: &[Quota]) -> bool {
        let rate = |quota: &Quota| (quota.window, quota.limit);
        quotas.iter().map(rate).eq(self.usual.iter().map(rate))
    }

    /// The namespace or, if an inner limiter is listed under it, a numbered form of it.
    fn name_among(&self, headers: &HeaderMap, written: &mut Written) -> Cow<'_, str> {
        let listed = headers.get(&POLICY).filter(|_| written.policy).map(HeaderValue::as_bytes);
        let mut names = listed.unwrap_or_default().split(|&byte| byte == b'"').skip(1).step_by(2);
        let namespace = &*self.namespace;
        written.listed = written.listed.saturating_add(1);
        if names.any(|name| name.split(|&byte| byte == b'.').next() == Some(namespace.as_bytes())) {
            return format!("{namespace}.{}", written.listed).into();
        }
        namespace.into()
    }
}

/// In Unix seconds, rounded up. Where no time is known, it is a whole window from now.
fn reset_time(quota: &Quota, after: Option<Duration>) -> u64 {
    let time = unix_time().saturating_add(after.unwrap_or(quota.window.length()));
    // A calendar window ends on a whole second, and the store said how far off that is a moment ago.
    let is_turn = quota.window.is_calendar() && after == quota.frees_in;
    whole_seconds(time.saturating_sub(Duration::from_millis(if is_turn { 500 } else { 0 })))
}

fn suppression(factor: f64) -> HeaderValue {
    value(format!("{factor:.3}"))
}

fn policies(name: &str, quotas: &[Quota]) -> String {
    list(name, quotas, |quota| Some(format!("q={};w={}", quota.capacity(), quota.window.seconds)))
}

/// A Structured Field list.
fn list(name: &str, quotas: &[Quota], parameters: impl Fn(&Quota) -> Option<String>) -> String {
    let mut items = String::new();
    for quota in quotas.iter().filter(|quota| quota.is_rate()) {
        let Some(parameters) = parameters(quota) else { continue };
        let comma = if items.is_empty() { "" } else { ", " };
        let name = policy_name(name, window_to_name(quotas, quota));
        let _ = write!(items, "{comma}\"{name}\";{parameters}");
    }
    items
}

fn value(text: String) -> HeaderValue {
    HeaderValue::try_from(text).expect("namespaces and numbers are visible ASCII")
}

/// Workers clone it without contending for a reference count.
fn lasting(text: &str) -> HeaderValue {
    HeaderValue::from_static(intern(text))
}

/// Sets or removes a header, unless it is the handler's.
#[inline(always)]
#[expect(clippy::inline_always, reason = "most calls have nothing to do")]
fn replace(headers: &mut HeaderMap, name: &HeaderName, new: Option<HeaderValue>, ours: &mut bool) {
    if std::mem::take(ours) {
        headers.remove(name);
    }
    if let Some(new) = new.filter(|_| !headers.contains_key(name)) {
        headers.append(name.clone(), new);
        *ours = true;
    }
}

/// Puts items in front of the inner limiters', unless the header is the handler's.
fn prepend(headers: &mut HeaderMap, name: &HeaderName, items: HeaderValue, ours: &mut bool) {
    let inner = headers.get(name).filter(|_| *ours).map(HeaderValue::as_bytes);
    let joined = inner.map(|inner| [items.as_bytes(), b", ", inner].concat());
    let joined = joined.and_then(|joined| HeaderValue::try_from(joined).ok());
    replace(headers, name, Some(joined.unwrap_or(items)), ours);
}
