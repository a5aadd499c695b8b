//! The headers that advertise a limit. Limiters write from the innermost outwards.

use std::{fmt::Write as _, sync::Arc};

use actix_web::http::header::{HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};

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

/// One limiter's headers.
#[derive(Clone)]
pub(crate) struct Advertiser {
    mode: HeaderMode,
    remaining: bool,
    namespace: Arc<str>,
    /// The limits as written, and the values that they always give.
    usual: Charge,
    usual_limit: HeaderValue,
    usual_policy: HeaderValue,
}

impl Advertiser {
    pub fn new(mode: HeaderMode, remaining: bool, namespace: Arc<str>, usual: Charge) -> Self {
        let usual_policy = value(policies(&namespace, &usual));
        let usual_limit = usual.lowest().limit.into();
        Self { mode, remaining, namespace, usual, usual_limit, usual_policy }
    }

    pub fn admitted(
        &self,
        charge: &Charge,
        factor: Option<f64>,
        headers: &mut HeaderMap,
        written: &mut Written,
    ) {
        match self.mode {
            HeaderMode::Legacy => {
                self.legacy(charge.lowest(), self.remaining, factor, headers, written);
            }
            HeaderMode::Ietf => {
                let name = self.list_policies(charge, headers, written);
                if self.remaining {
                    let items = list(&name, charge, |quota| {
                        let remaining = quota.capacity().saturating_sub(quota.used);
                        Some(format!("r={remaining};t={}", quota.window))
                    });
                    prepend(headers, &STATE, value(items), &mut written.state);
                }
            }
            HeaderMode::Off => {}
        }
    }

    pub fn refused(
        &self,
        charge: &Charge,
        refusing: &Quota,
        info: &RejectionInfo,
        headers: &mut HeaderMap,
    ) {
        let seconds = info.retry_after_seconds();
        if let Some(seconds) = seconds {
            headers.insert(RETRY_AFTER, seconds.into());
        }
        let written = &mut Written::default();
        match self.mode {
            HeaderMode::Legacy => {
                self.legacy(refusing, false, info.suppression_factor, headers, written);
            }
            HeaderMode::Ietf => {
                let name = self.list_policies(charge, headers, written);
                let state = seconds.map_or("r=0".into(), |seconds| format!("r=0;t={seconds}"));
                let item = |quota: &Quota| (quota.window == refusing.window).then(|| state.clone());
                headers.insert(STATE.clone(), value(list(&name, charge, item)));
            }
            HeaderMode::Off => {}
        }
    }

    fn legacy(
        &self,
        quota: &Quota,
        with_remaining: bool,
        factor: Option<f64>,
        headers: &mut HeaderMap,
        written: &mut Written,
    ) {
        let standing = (quota.limit, if with_remaining { quota.remaining() } else { u64::MAX });
        if written.shown.is_some_and(|shown| shown <= standing) {
            return;
        }
        let limit = if quota.limit == self.usual.lowest().limit {
            self.usual_limit.clone()
        } else {
            quota.limit.into()
        };
        let mut is_ours = written.shown.is_some();
        replace(headers, &LIMIT, Some(limit), &mut is_ours);
        written.shown = is_ours.then_some(standing);
        let remaining = with_remaining.then(|| standing.1.into());
        replace(headers, &REMAINING, remaining, &mut written.remaining);
        let factor = factor.map(|factor| value(format!("{factor:.3}")));
        replace(headers, &SUPPRESSION, factor, &mut written.suppression);
    }

    /// Returns the name under which this limiter is listed.
    fn list_policies(
        &self,
        charge: &Charge,
        headers: &mut HeaderMap,
        written: &mut Written,
    ) -> Arc<str> {
        let listed = headers.get(&POLICY).filter(|_| written.policy).map(HeaderValue::as_bytes);
        let mut names = listed.unwrap_or_default().split(|&byte| byte == b'"').skip(1).step_by(2);
        let is_taken = names
            .any(|name| name.split(|&byte| byte == b'.').next() == Some(self.namespace.as_bytes()));
        written.listed = written.listed.saturating_add(1);

        let mut limits = charge.quotas().iter().zip(self.usual.quotas());
        let (name, items) = if is_taken {
            let name = format!("{}.{}", self.namespace, written.listed);
            let items = value(policies(&name, charge));
            (name.into(), items)
        } else if limits.all(|(quota, usual)| quota.limit == usual.limit) {
            (Arc::clone(&self.namespace), self.usual_policy.clone())
        } else {
            (Arc::clone(&self.namespace), value(policies(&self.namespace, charge)))
        };
        prepend(headers, &POLICY, items, &mut written.policy);
        name
    }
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
fn replace(headers: &mut HeaderMap, name: &HeaderName, new: Option<HeaderValue>, ours: &mut bool) {
    match new {
        Some(new) if *ours || headers.is_empty() || !headers.contains_key(name) => {
            headers.insert(name.clone(), new);
            *ours = true;
        }
        None if std::mem::take(ours) => drop(headers.remove(name)),
        _ => {}
    }
}

/// Puts items in front of the inner limiters', unless the header is the handler's.
fn prepend(headers: &mut HeaderMap, name: &HeaderName, items: HeaderValue, ours: &mut bool) {
    let inner = headers.get(name).filter(|_| *ours).map(HeaderValue::as_bytes);
    let joined = inner.map(|inner| [items.as_bytes(), b", ", inner].concat());
    let joined = joined.and_then(|joined| HeaderValue::try_from(joined).ok());
    replace(headers, name, Some(joined.unwrap_or(items)), ours);
}
