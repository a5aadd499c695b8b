//! Decisions, as a handler reads them.

use std::{
    cell::OnceCell,
    future::{Ready, ready},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use actix_web::{FromRequest, HttpMessage, HttpRequest, dev::Payload, error};

use crate::{
    limit::MAX_COUNT,
    limiter::Usage,
    record::{Outcome, Standing, Verdict},
    throttle::Throttle,
};

/// What one limiter decided about a request.
///
/// ```
/// use actix_trypema::LimitOutcome;
///
/// fn is_nearly_spent(outcome: &LimitOutcome) -> bool {
///     matches!(outcome, LimitOutcome::Admitted { remaining: 0..10, .. })
/// }
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum LimitOutcome {
    /// It was within the limit. With several windows, the figures are of the one with least left.
    Admitted {
        /// The limit.
        limit: u64,
        /// What is left of it after this request.
        remaining: u64,
    },
    /// It was over the limit, and only shadow mode let it through.
    Limited {
        /// The wait that a refusal would have named.
        retry_after: Option<Duration>,
    },
    /// It was past the limit of the suppressed strategy.
    Suppressed {
        /// The share of requests being shed, from 0 to 1.
        factor: f64,
        /// Whether this one was spared.
        admitted: bool,
    },
    /// It was not counted: excluded, allowed, free, without a key, or the registry is disabled.
    Bypassed,
    /// The backend failed, and there was no fallback to decide.
    BackendError,
}

impl LimitOutcome {
    fn of(outcome: &Outcome) -> Self {
        let wait = outcome.refusal().and_then(|refusal| refusal.wait);
        match (outcome.verdict, outcome.factor()) {
            (Verdict::Undecided, _) => Self::Bypassed,
            (Verdict::Failed, _) => Self::BackendError,
            (Verdict::Admitted, Some(factor)) => Self::Suppressed { factor, admitted: true },
            (Verdict::Admitted, None) => Self::Admitted {
                limit: outcome.standing.map_or(u64::MAX, |standing| standing.limit),
                remaining: outcome.standing.map_or(MAX_COUNT, Standing::remaining),
            },
            (Verdict::Refused, Some(factor)) if wait.is_none() => {
                Self::Suppressed { factor, admitted: false }
            }
            (Verdict::Refused, _) => Self::Limited { retry_after: wait },
        }
    }
}

/// The extractor that gives a handler the decisions made about its request.
///
/// A handler under `#[rate_limit]` just takes it. The middleware needs `record_outcome(true)` or
/// `permissive(true)`. Where nothing was recorded, the request gets 500.
///
/// ```
/// use actix_trypema::{RateLimitInfo, rate_limit};
///
/// #[rate_limit(namespace = "status", per_minute = 30)]
/// async fn status(info: RateLimitInfo) -> String {
///     format!("{:?}", info.outcome())
/// }
/// ```
#[derive(Clone, Debug, Default)]
pub struct RateLimitInfo(Rc<Link>);

// An append-only list: a limit with `arg(..)` is decided after the handler's `RateLimitInfo` was
// extracted, and must still show up in it.
type Link = OnceCell<Box<Entry>>;

#[derive(Debug)]
struct Entry {
    namespace: Arc<str>,
    /// It stays empty for a limiter that does not count the request.
    decided: OnceCell<(LimitOutcome, Option<Usage>)>,
    next: Link,
}

impl Entry {
    fn outcome(&self) -> &LimitOutcome {
        self.decided.get().map_or(&LimitOutcome::Bypassed, |(outcome, _)| outcome)
    }
}

impl RateLimitInfo {
    /// The outcome of the innermost limiter, the last to decide.
    #[must_use]
    pub fn outcome(&self) -> &LimitOutcome {
        self.entries().last().map_or(&LimitOutcome::Bypassed, Entry::outcome)
    }

    /// The outcome of the limiter with this namespace, if it recorded one.
    #[must_use]
    pub fn for_namespace(&self, name: &str) -> Option<&LimitOutcome> {
        let matches = self.entries().filter(|entry| *entry.namespace == *name);
        matches.last().map(Entry::outcome)
    }

    /// The client's standing in every window of that namespace, with this request counted. It comes
    /// with the decision, at no further call. `None` if the request was not counted there.
    #[must_use]
    pub fn usage(&self, namespace: &str) -> Option<&Usage> {
        self.entries()
            .filter(|entry| *entry.namespace == *namespace)
            .last()?
            .decided
            .get()?
            .1
            .as_ref()
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        std::iter::successors(self.0.get(), |entry| entry.next.get()).map(Box::as_ref)
    }

    /// The request's record, started if it has none.
    pub(crate) fn of(request: &impl HttpMessage) -> Self {
        request.extensions_mut().get_or_insert_with(Self::default).clone()
    }

    /// Lists a limiter that the request has reached.
    pub(crate) fn expect(&self, namespace: &Arc<str>) {
        let end = self.entries().last().map_or(&*self.0, |entry| &entry.next);
        let namespace = Arc::clone(namespace);
        end.get_or_init(|| {
            Box::new(Entry { namespace, decided: OnceCell::new(), next: Link::new() })
        });
    }

    /// `namespace` is the very text that the limiter was listed with.
    pub(crate) fn record(&self, namespace: &Arc<str>, outcome: &Outcome) {
        let is_read = outcome.details.as_ref().is_some_and(|details| details.is_read);
        if let Some(entry) =
            self.entries().filter(|it| Arc::ptr_eq(&it.namespace, namespace)).last()
        {
            entry
                .decided
                .get_or_init(|| (LimitOutcome::of(outcome), is_read.then(|| Usage::of(outcome))));
        }
    }
}

impl FromRequest for RateLimitInfo {
    type Error = actix_web::Error;
    type Future = Ready<Result<Self, Self::Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        static LOG: Throttle = Throttle::new();
        ready(request.extensions().get().cloned().ok_or_else(|| {
            if LOG.allows() {
                tracing::error!(
                    route = request.match_pattern(),
                    "a handler takes `RateLimitInfo`, but no limiter recorded an outcome; put \
                     `#[rate_limit]` on it, or set `record_outcome` to true on its limiter"
                );
            }
            error::ErrorInternalServerError("No rate limit outcome was recorded")
        }))
    }
}
