//! Writes one limiter's headers. Limiters write from the innermost outwards.

use std::{borrow::Cow, sync::Arc, time::Duration};

use actix_web::{
    HttpResponse, HttpResponseBuilder,
    http::header::{HeaderMap, HeaderName, HeaderValue, RETRY_AFTER},
};

use super::{
    ietf::{list, policies, states},
    nesting::Nesting,
    openai::{self, LONGEST_WAIT, RETRY_AFTER_MS, SHOULD_RETRY},
    values::{lasting, number, suppression, value},
};
use crate::{
    clock::{Clock, Nanos, nanos, whole_seconds},
    limit::Strategy,
    policy::{options::HeaderMode, policy::Policy, responder::RejectionInfo},
    record::{Outcome, Quota, tightest},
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
struct Written {
    /// What remains of the limit that the legacy headers show, and that limit.
    shown: Option<(u64, u64)>,
    remaining: bool,
    reset: bool,
    suppression: bool,
    policy: bool,
    state: bool,
    /// How many limiters are in the IETF lists.
    listed: u8,
    /// What remains in each of OpenAI's sets.
    sets: [Option<u64>; 2],
}

/// One limiter's headers.
pub(crate) struct HeaderWriter {
    mode: HeaderMode,
    shows_remaining: bool,
    shows_factor: bool,
    has_cost: bool,
    namespace: Arc<str>,
    clock: Clock,
    /// The limits as written, and the values that they always give.
    usual: Vec<Quota>,
    usual_limits: Vec<(u64, HeaderValue)>,
    usual_policy: HeaderValue,
}

impl HeaderWriter {
    pub fn new(policy: &Policy, clock: Clock) -> Self {
        let namespace = Arc::clone(&policy.budget.namespace);
        let usual: Vec<_> = Quota::each(&policy.budget.rules, &[]).collect();
        let limits = usual.iter().filter_map(Quota::limit);
        Self {
            // A limit that is not enforced is not advertised.
            mode: if policy.budget.permissive { HeaderMode::Off } else { policy.response.headers },
            shows_remaining: policy.response.remaining_header
                || policy.response.headers == HeaderMode::GitHub,
            has_cost: policy.budget.has_cost,
            shows_factor: policy.budget.strategy == Strategy::Suppressed,
            usual_limits: limits.map(|limit| (limit, lasting(&limit.to_string()))).collect(),
            usual_policy: lasting(&policies(&namespace, &usual)),
            namespace,
            clock,
            usual,
        }
    }

    pub fn are_on(&self) -> bool {
        self.mode != HeaderMode::Off
    }

    /// Whether admitted responses say when there will be more room.
    pub fn shows_reset(&self) -> bool {
        matches!(self.mode, HeaderMode::GitHub | HeaderMode::OpenAi)
            || (self.mode == HeaderMode::Ietf && self.shows_remaining)
    }

    /// Whether it shows each rule, so that a request with rules of its own needs its quotas.
    pub fn shows_rules(&self) -> bool {
        self.mode == HeaderMode::Ietf
    }

    /// Notes when the outcome was decided, if a header will give a time that counts from then.
    pub fn stamp(&self, outcome: &mut Outcome) {
        if self.mode == HeaderMode::GitHub {
            outcome.details_mut().decided_at = self.clock.unix_time();
        }
    }

    /// Adds nothing to an inner limiter's refusal, but for one of OpenAI's sets that it lacks.
    #[inline(always)]
    pub fn admitted<B>(&self, outcome: &Outcome, response: &mut HttpResponse<B>, nesting: Nesting) {
        let extensions = response.extensions();
        if extensions.contains::<RejectionInfo>() && self.mode != HeaderMode::OpenAi {
            return;
        }
        let mut written = extensions.get::<Written>().copied().unwrap_or_default();
        drop(extensions);
        let headers = response.headers_mut();
        match self.mode {
            HeaderMode::Legacy | HeaderMode::GitHub => {
                self.write_one_limit(outcome, headers, &mut written);
            }
            HeaderMode::OpenAi => self.write_set(outcome, headers, &mut written),
            HeaderMode::Ietf => self.write_policies(outcome, headers, &mut written),
            HeaderMode::Off => {}
        }
        if nesting == Nesting::Inner {
            response.extensions_mut().insert(written);
        }
    }

    /// Shows the window with the least left, unless an inner limiter has one with less.
    #[inline(always)]
    fn write_one_limit(&self, outcome: &Outcome, headers: &mut HeaderMap, written: &mut Written) {
        let Some((limit, remaining)) = outcome.standing.map(|it| (it.limit, it.remaining())) else {
            return;
        };
        if written.shown.is_some_and(|shown| shown <= (remaining, limit)) {
            return;
        }
        let mut is_ours = written.shown.is_some();
        replace(headers, &LIMIT, Some(self.limit(limit)), &mut is_ours);
        written.shown = is_ours.then_some((remaining, limit));
        let has_more = written.remaining || written.reset || written.suppression;
        if has_more || self.shows_remaining || self.shows_factor {
            self.write_state(outcome, remaining, headers, written);
        }
    }

    /// Sets or removes the headers that go with the one limit.
    #[inline(never)]
    fn write_state(
        &self,
        outcome: &Outcome,
        remaining: u64,
        headers: &mut HeaderMap,
        written: &mut Written,
    ) {
        let remaining = self.shows_remaining.then(|| number(remaining));
        replace(headers, &REMAINING, remaining, &mut written.remaining);
        let details = outcome.details.as_ref().filter(|_| self.mode == HeaderMode::GitHub);
        let reset = details.and_then(|it| {
            tightest(&it.quotas).map(|quota| reset_time(it.decided_at, quota, quota.frees_in()))
        });
        replace(headers, &RESET, reset.map(Into::into), &mut written.reset);
        let factor = self.shows_factor.then(|| suppression(outcome.factor().unwrap_or(0.0)));
        replace(headers, &SUPPRESSION, factor, &mut written.suppression);
    }

    #[inline(never)]
    fn write_set(&self, outcome: &Outcome, headers: &mut HeaderMap, written: &mut Written) {
        let Some(set) =
            tightest(outcome.quotas()).and_then(|it| openai::Set::of(it, self.has_cost))
        else {
            return;
        };
        let shown = &mut written.sets[usize::from(set.is_tokens)];
        if shown.map_or(!set.is_in(headers), |remaining| set.remaining < remaining) {
            *shown = Some(set.remaining);
            set.write(headers);
        }
    }

    #[inline(never)]
    fn write_policies(&self, outcome: &Outcome, headers: &mut HeaderMap, written: &mut Written) {
        let quotas = outcome.details.as_ref().map_or(&self.usual[..], |details| &details.quotas);
        if quotas.iter().all(|quota| quota.limit().is_none()) {
            return;
        }
        let name = self.name_among(headers, written);
        prepend(headers, &POLICY, self.policy(&name, quotas), &mut written.policy);
        if self.shows_remaining {
            prepend(headers, &STATE, value(states(&name, quotas)), &mut written.state);
        }
    }

    pub fn refused(
        &self,
        outcome: &Outcome,
        info: &RejectionInfo,
        builder: &mut HttpResponseBuilder,
    ) {
        let mut set = |name: &HeaderName, value| _ = builder.insert_header((name.clone(), value));
        let (quotas, refusal) = (outcome.quotas(), outcome.refusal().copied().unwrap_or_default());
        let seconds = info.retry_after_seconds();
        if let Some(seconds) = seconds {
            set(&RETRY_AFTER, number(seconds));
        }
        match self.mode {
            HeaderMode::OpenAi => {
                if let Some(wait) = info.retry_after {
                    set(&RETRY_AFTER_MS, openai::milliseconds(wait).into());
                }
                let is_shed = outcome.factor().is_some();
                if info.retry_after.map_or(!is_shed, |wait| wait > LONGEST_WAIT) {
                    set(&SHOULD_RETRY, HeaderValue::from_static("false"));
                }
            }
            // These headers are about rates, and none of those refused.
            HeaderMode::Legacy | HeaderMode::GitHub if !quotas[refusal.quota].is_rate() => {}
            // A blocked client may have no limit to name.
            HeaderMode::Ietf if quotas[refusal.quota].limit().is_none() => {}
            HeaderMode::Legacy | HeaderMode::GitHub => {
                set(&LIMIT, self.limit(info.limit));
                if let Some(factor) = info.suppression_factor {
                    set(&SUPPRESSION, suppression(factor));
                }
                if self.mode == HeaderMode::GitHub {
                    // GitHub's clients know a rate limit by this 0.
                    set(&REMAINING, 0.into());
                    set(
                        &RESET,
                        reset_time(
                            self.clock.unix_time(),
                            &quotas[refusal.quota],
                            info.retry_after,
                        )
                        .into(),
                    );
                } else if self.shows_remaining {
                    let open = tightest(quotas).filter(|_| refusal.blocked_for.is_none());
                    set(&REMAINING, open.map_or(0, Quota::remaining).into());
                }
            }
            HeaderMode::Ietf => {
                set(&POLICY, self.policy(&self.namespace, quotas));
                let state = seconds.map_or("r=0".into(), |seconds| format!("r=0;t={seconds}"));
                let refusing = quotas[refusal.quota].rule.kind;
                let item = |quota: &Quota| (quota.rule.kind == refusing).then(|| state.clone());
                set(&STATE, value(list(&self.namespace, quotas, item)));
            }
            HeaderMode::Off => {}
        }
    }

    /// Adds this limiter's set of OpenAI's headers to a refusal, be it its own or another's in the same
    /// decision. The set of a limiter that refused takes the place of any other.
    pub fn beside_refusal(&self, outcome: &Outcome, cost: u64, headers: &mut HeaderMap) {
        let (quotas, refusal) = (outcome.quotas(), outcome.refusal());
        let is_read = outcome.details.as_ref().is_some_and(|details| details.is_read);
        if self.mode != HeaderMode::OpenAi || !(is_read || refusal.is_some()) {
            return;
        }
        let refusing = refusal.map(|it| &quotas[it.quota]).filter(|it| it.is_rate());
        let Some(mut quota) = refusing.or(tightest(quotas)).copied() else { return };
        if outcome.is_admitted() {
            quota.used = quota.used.saturating_sub(quota.needs(cost));
        }
        let Some(mut set) = openai::Set::of(&quota, self.has_cost) else { return };
        set.reset = set.reset.max(refusing.and(refusal).and_then(|it| it.wait).map_or(0, nanos));
        if set.remaining_in(headers).is_none_or(|shown| refusing.is_some() || set.remaining < shown)
        {
            set.write(headers);
        }
    }

    #[inline]
    fn limit(&self, limit: u64) -> HeaderValue {
        let usual = self.usual_limits.iter().find(|(usual, _)| *usual == limit);
        usual.map_or_else(|| number(limit), |(_, value)| value.clone())
    }

    fn policy(&self, name: &str, quotas: &[Quota]) -> HeaderValue {
        if *name == *self.namespace && self.is_usual(quotas) {
            return self.usual_policy.clone();
        }
        value(policies(name, quotas))
    }

    fn is_usual(&self, quotas: &[Quota]) -> bool {
        let rate = |quota: &Quota| (quota.rule.kind, quota.limit(), quota.refill());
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
fn reset_time(unix_time: Nanos, quota: &Quota, after: Option<Duration>) -> u64 {
    let now = Duration::from_nanos(unix_time);
    let time = now.saturating_add(after.unwrap_or(quota.rule.kind.length()));
    // A calendar window ends on a whole second, and the store said how far off that is a moment ago.
    let is_turn = quota.rule.kind.is_calendar() && after == quota.frees_in();
    whole_seconds(time.saturating_sub(Duration::from_millis(if is_turn { 500 } else { 0 })))
}

/// Sets or removes a header, unless it is the handler's.
#[inline(always)]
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
