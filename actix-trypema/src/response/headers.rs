//! The headers that advertise a limit. Limiters write from the innermost outwards.

use std::{borrow::Cow, fmt::Write as _, sync::Arc};

use actix_web::{
    HttpResponseBuilder,
    http::header::{HeaderMap, HeaderName, HeaderValue, RETRY_AFTER},
};

use super::RejectionInfo;
use crate::{
    HeaderMode,
    backend::{Charge, Quota},
};

static LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
static REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
static SUPPRESSION: HeaderName = HeaderName::from_static("x-ratelimit-suppression");
static POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
static STATE: HeaderName = HeaderName::from_static("ratelimit");

/// Which of a response's headers limiters wrote. The others are the handler's, and stay.
#[derive(Clone, Copy, Default)]
#[expect(clippy::struct_excessive_bools, reason = "one for each header")]
pub(crate) struct Written {
    /// The limit that the legacy headers show, and what remains of it.
    shown: Option<(u64, u64)>,
    remaining: bool,
    suppression: bool,
    policy: bool,
    state: bool,
    /// How many limiters are in the IETF lists.
    listed: u8,
}

/// What an admitted request's headers will say.
pub(crate) enum Notice {
    Legacy {
        limit: u64,
        remaining: Option<u64>,
        factor: Option<f64>,
    },
    /// The charge, unless it would say what the limiter's usual one does.
    Ietf(Option<Box<Charge>>),
}

/// One limiter's headers.
pub(crate) struct Advertiser {
    mode: HeaderMode,
    remaining: bool,
    namespace: Arc<str>,
    /// The limits as written, and the values that they always give.
    usual: Charge,
    usual_limit: (u64, HeaderValue),
    usual_policy: HeaderValue,
}

impl Advertiser {
    pub fn new(mode: HeaderMode, remaining: bool, namespace: Arc<str>, usual: Charge) -> Self {
        let usual_policy = value(policies(&namespace, &usual));
        let usual_limit = (usual.lowest().limit, usual.lowest().limit.into());
        Self { mode, remaining, namespace, usual, usual_limit, usual_policy }
    }

    pub fn notice(&self, charge: &Charge, factor: Option<f64>) -> Notice {
        if self.mode == HeaderMode::Ietf {
            let differs = self.remaining || !self.is_usual(charge);
            return Notice::Ietf(differs.then(|| Box::new(*charge)));
        }
        let quota = charge.lowest();
        Notice::Legacy {
            limit: quota.limit,
            remaining: self.remaining.then(|| quota.remaining()),
            factor,
        }
    }

    pub fn admitted(&self, notice: &Notice, headers: &mut HeaderMap, written: &mut Written) {
        match *notice {
            Notice::Legacy { limit, remaining, factor } => {
                let standing = (limit, remaining.unwrap_or(u64::MAX));
                if written.shown.is_some_and(|shown| shown <= standing) {
                    return;
                }
                let mut is_ours = written.shown.is_some();
                replace(headers, &LIMIT, Some(self.limit(limit)), &mut is_ours);
                written.shown = is_ours.then_some(standing);
                replace(headers, &REMAINING, remaining.map(Into::into), &mut written.remaining);
                replace(headers, &SUPPRESSION, factor.map(suppression), &mut written.suppression);
            }
            Notice::Ietf(ref charge) => {
                let charge = charge.as_deref().unwrap_or(&self.usual);
                let name = self.name_among(headers, written);
                prepend(headers, &POLICY, self.policy(&name, charge), &mut written.policy);
                if self.remaining {
                    let items = list(&name, charge, |quota| {
                        let remaining = quota.capacity().saturating_sub(quota.used);
                        Some(format!("r={remaining};t={}", quota.window))
                    });
                    prepend(headers, &STATE, value(items), &mut written.state);
                }
            }
        }
    }

    pub fn refused(
        &self,
        charge: &Charge,
        refusing: &Quota,
        info: &RejectionInfo,
        builder: &mut HttpResponseBuilder,
    ) {
        let mut set = |name: &HeaderName, value| _ = builder.insert_header((name.clone(), value));
        let seconds = info.retry_after_seconds();
        if let Some(seconds) = seconds {
            set(&RETRY_AFTER, HeaderValue::from(seconds));
        }
        match self.mode {
            HeaderMode::Legacy => {
                set(&LIMIT, self.limit(refusing.limit));
                if let Some(factor) = info.suppression_factor {
                    set(&SUPPRESSION, suppression(factor));
                }
            }
            HeaderMode::Ietf => {
                set(&POLICY, self.policy(&self.namespace, charge));
                let state = seconds.map_or("r=0".into(), |seconds| format!("r=0;t={seconds}"));
                let item = |quota: &Quota| (quota.window == refusing.window).then(|| state.clone());
                set(&STATE, value(list(&self.namespace, charge, item)));
            }
            HeaderMode::Off => {}
        }
    }

    fn limit(&self, limit: u64) -> HeaderValue {
        if limit == self.usual_limit.0 { self.usual_limit.1.clone() } else { limit.into() }
    }

    fn policy(&self, name: &str, charge: &Charge) -> HeaderValue {
        if *name == *self.namespace && self.is_usual(charge) {
            return self.usual_policy.clone();
        }
        value(policies(name, charge))
    }

    fn is_usual(&self, charge: &Charge) -> bool {
        charge
            .quotas()
            .iter()
            .zip(self.usual.quotas())
            .all(|(quota, usual)| quota.limit == usual.limit)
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

fn suppression(factor: f64) -> HeaderValue {
    value(format!("{factor:.3}"))
}

fn policies(name: &str, charge: &Charge) -> String {
    list(name, charge, |quota| Some(format!("q={};w={}", quota.capacity(), quota.window)))
}

/// A Structured Field list. No namespace holds a `.`, so the names made with one are new.
fn list(name: &str, charge: &Charge, parameters: impl Fn(&Quota) -> Option<String>) -> String {
    let mut items = String::new();
    for quota in charge.quotas() {
        let Some(parameters) = parameters(quota) else { continue };
        let comma = if items.is_empty() { "" } else { ", " };
        let _ = match charge.quotas() {
            [_] => write!(items, "\"{name}\";{parameters}"),
            _ => write!(items, "{comma}\"{name}.{}s\";{parameters}", quota.window),
        };
    }
    items
}

fn value(text: String) -> HeaderValue {
    HeaderValue::try_from(text).expect("namespaces and numbers are visible ASCII")
}

/// Sets or removes a header, unless it is the handler's.
#[inline]
fn replace(headers: &mut HeaderMap, name: &HeaderName, new: Option<HeaderValue>, ours: &mut bool) {
    let Some(new) = new else {
        if std::mem::take(ours) {
            headers.remove(name);
        }
        return;
    };
    // The handler rarely has one, so putting it back is cheaper than looking first.
    let displaced = headers.insert(name.clone(), new);
    *ours |= displaced.is_empty();
    if !*ours {
        headers.remove(name);
        displaced.for_each(|value| headers.append(name.clone(), value));
    }
}

/// Puts items in front of the inner limiters', unless the header is the handler's.
fn prepend(headers: &mut HeaderMap, name: &HeaderName, items: HeaderValue, ours: &mut bool) {
    let inner = headers.get(name).filter(|_| *ours).map(HeaderValue::as_bytes);
    let joined = inner.map(|inner| [items.as_bytes(), b", ", inner].concat());
    let joined = joined.and_then(|joined| HeaderValue::try_from(joined).ok());
    replace(headers, name, Some(joined.unwrap_or(items)), ours);
}
