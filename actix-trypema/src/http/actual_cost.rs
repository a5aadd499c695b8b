//! The cost of a request, where it is known only after the work.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll},
};

use actix_web::{Error, FromRequest, HttpMessage, HttpRequest, HttpResponse, dev::Payload, error};

use crate::{
    key::Namespace,
    limiter::{Claim, Handle, Holds},
    policy::site::Site,
    sync::lock,
    throttle::Throttle,
};

/// The extractor with which a handler under `cost = reserve(..)` says what its request really cost.
///
/// When its last clone is dropped, the cost becomes what was last [set](Self::set): less is given
/// back, and more is charged even past the limit. If it is never set, the reservation stands,
/// unless the handler never ran or its status is 500 or above. Where no limiter reserves, the request
/// gets 500. Outside a request, [`Client::reserve`](crate::Client::reserve) gives one.
///
/// ```
/// use actix_trypema::{ActualCost, rate_limit};
///
/// #[rate_limit(namespace = "tokens", per_minute = 50_000, cost = reserve(2000))]
/// async fn complete(prompt: String, cost: ActualCost) -> String {
///     let answer = prompt.to_uppercase();
///     cost.set(answer.len() as u64);
///     answer
/// }
/// ```
#[derive(Clone)]
pub struct ActualCost(Arc<Mutex<Shared>>);

#[derive(Default)]
struct Shared {
    costs: Costs,
    handler: Handler,
    holds: Holds,
}

/// What has been set.
#[derive(Debug, Default)]
struct Costs {
    by_namespace: Vec<(Box<str>, u64)>,
    others: Option<u64>,
}

/// What is known of the request's handler. `#[rate_limit]` says whether its handler has started. Of any
/// other, a middleware can only see the extraction.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Handler {
    #[default]
    Unknown,
    NotStarted,
    /// Its `ActualCost` is being extracted.
    Extracting,
    /// Its `ActualCost` has been extracted, but an extractor that reads the body may yet fail.
    Extracted,
    Started,
}

/// In the extensions of a request that a limiter reserves for. The request may outlive its work.
#[derive(Default)]
struct Expected(Weak<Mutex<Shared>>);

impl ActualCost {
    /// Says what the request has cost in all, so far. It holds in each namespace that
    /// [`set_in`](Self::set_in) has not named.
    pub fn set(&self, cost: u64) {
        lock(&self.0).costs.others = Some(cost);
    }

    /// As [`set`](Self::set), for one of several namespaces that reserve, such as one for tokens and one
    /// for cents. A namespace that no limiter has is logged as an error.
    pub fn set_in(&self, namespace: &str, cost: u64) {
        static LOG: Throttle = Throttle::new();
        let costs = &mut lock(&self.0).costs.by_namespace;
        if let Some((_, known)) = costs.iter_mut().find(|(name, _)| **name == *namespace) {
            *known = cost;
            return;
        }
        costs.push((namespace.into(), cost));
        if Site::of_namespace(namespace).is_empty() && !Namespace::exists(namespace) && LOG.allows()
        {
            tracing::error!(
                "`set_in` names the namespace {namespace:?}, which no limiter has, so nothing is charged \
                 that cost; name the namespace of a `cost = reserve(..)`"
            );
        }
    }

    pub(super) fn holding(holds: Holds) -> Self {
        let shared = Shared { costs: Costs::default(), handler: Handler::Started, holds };
        Self(Arc::new(Mutex::new(shared)))
    }

    /// The request's own, which its handler can extract from now on.
    pub(super) fn of(request: &impl HttpMessage) -> Self {
        let mut extensions = request.extensions_mut();
        let Expected(known) = extensions.get_or_insert_with(Expected::default);
        let shared = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&shared);
        Self(shared)
    }

    /// As [`of`](Self::of), for a guard, which says when its handler starts.
    pub(super) fn of_guarded(request: &impl HttpMessage) -> Self {
        let actual_cost = Self::of(request);
        lock(&actual_cost.0).handler = Handler::NotStarted;
        actual_cost
    }

    /// Has the claim's cost settled when the last clone is dropped.
    pub(super) fn adopt(&self, claim: &mut Claim<impl Handle>) {
        lock(&self.0).holds.take_cost(claim);
    }

    /// Gives the claim what the request has cost so far, and adopts it if the work may go on. `ending` is
    /// the request's response, or an inner middleware's error.
    pub(super) fn conclude(
        &self,
        claim: &mut Claim<impl Handle>,
        ending: Result<&HttpResponse, &Error>,
    ) {
        let mut shared = lock(&self.0);
        if shared.handler_never_ran(ending) {
            claim.set_cost(0);
            return;
        }
        let status =
            ending.map_or_else(|it| it.as_response_error().status_code(), HttpResponse::status);
        let cost = shared.costs.of(claim.limiter().terms.namespace.name());
        if let Some(cost) = cost.or((status.as_u16() >= 500).then_some(0)) {
            claim.set_cost(cost);
        }
        // No response waits for a shared store to learn of a reserved cost.
        if Arc::strong_count(&self.0) > 1 || claim.limiter().is_shared {
            shared.holds.take_cost(claim);
        }
    }

    /// Returns whether the handler is now at `to`.
    fn advance(&self, from: Handler, to: Handler) -> bool {
        let handler = &mut lock(&self.0).handler;
        if *handler == from {
            *handler = to;
        }
        *handler == to
    }

    pub(super) fn note_started(&self) {
        lock(&self.0).handler = Handler::Started;
    }

    /// Does nothing unless a limiter holds a cost for the request.
    pub(super) fn note_not_started(request: &impl HttpMessage) {
        if let Some(shared) = request.extensions().get().and_then(|Expected(it)| it.upgrade()) {
            lock(&shared).handler = Handler::NotStarted;
        }
    }
}

impl Costs {
    fn of(&self, namespace: &str) -> Option<u64> {
        let own = self.by_namespace.iter().find(|(name, _)| **name == *namespace);
        own.map(|(_, cost)| *cost).or(self.others)
    }
}

impl Shared {
    fn handler_never_ran(&self, ending: Result<&HttpResponse, &Error>) -> bool {
        match self.handler {
            Handler::NotStarted | Handler::Extracting => true,
            _ if self.costs.others.is_some() || !self.costs.by_namespace.is_empty() => false,
            Handler::Unknown => ending.map_or(true, |it| it.error().is_some_and(is_an_extractors)),
            Handler::Extracted => ending.is_ok_and(|it| it.error().is_some_and(is_an_extractors)),
            Handler::Started => false,
        }
    }
}

/// Whether it is the error of one of actix's own extractors.
fn is_an_extractors(failure: &Error) -> bool {
    failure.as_error::<error::JsonPayloadError>().is_some()
        || failure.as_error::<error::UrlencodedError>().is_some()
        || failure.as_error::<error::PayloadError>().is_some()
        || failure.as_error::<error::QueryPayloadError>().is_some()
}

impl Drop for Shared {
    fn drop(&mut self) {
        let never_ran = matches!(self.handler, Handler::NotStarted | Handler::Extracting);
        self.holds
            .set_costs(|namespace| if never_ran { Some(0) } else { self.costs.of(namespace) });
    }
}

impl FromRequest for ActualCost {
    type Error = Error;
    type Future = Extraction;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Extraction {
        static LOG: Throttle = Throttle::new();
        let expected = request.extensions().get().map(|Expected(shared)| shared.upgrade());
        if let Some(shared) = expected {
            let actual_cost = Self(shared.unwrap_or_default());
            let is_watched = actual_cost.advance(Handler::Unknown, Handler::Extracting);
            return Extraction { actual_cost: Some(actual_cost), is_watched, has_yielded: false };
        }
        if LOG.allows() {
            tracing::error!(
                route = request.match_pattern(),
                "a handler takes `ActualCost`, but no limiter would charge it; write \
                 `cost = reserve(..)` in its `#[rate_limit]`, or call `reserve_fn` on its limiter"
            );
        }
        Extraction { actual_cost: None, is_watched: false, has_yielded: false }
    }
}

/// The future of the extractor [`ActualCost`].
pub struct Extraction {
    actual_cost: Option<ActualCost>,
    /// Whether only the extraction shows that the handler runs. It then yields once, which lets the
    /// handler's other extractors fail first.
    is_watched: bool,
    has_yielded: bool,
}

impl Future for Extraction {
    type Output = Result<ActualCost, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if self.is_watched && !self.has_yielded {
            self.has_yielded = true;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let extracted = self.actual_cost.take();
        if let Some(actual_cost) = extracted.as_ref().filter(|_| self.is_watched) {
            actual_cost.advance(Handler::Extracting, Handler::Extracted);
        }
        Poll::Ready(
            extracted.ok_or_else(|| error::ErrorInternalServerError("No cost was reserved")),
        )
    }
}

impl fmt::Debug for ActualCost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ActualCost").field(&lock(&self.0).costs).finish()
    }
}
