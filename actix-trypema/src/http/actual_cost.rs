//! The cost of a request, where it is known only after the work.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll},
};

use actix_web::{Error, FromRequest, HttpMessage, HttpRequest, HttpResponse, dev::Payload, error};

use crate::{limiter::Reservation, sync::lock, throttle::Throttle};

/// The extractor with which a handler under `cost = reserve(..)` says what its request really cost.
///
/// When its last clone is dropped, the cost becomes what was last [set](Self::set): less is given
/// back, and more is charged even past the limit. If it is never set, the reservation stands,
/// unless the handler never ran. Where no limiter reserves, the request gets 500.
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
    cost: Option<u64>,
    handler: Handler,
    reservation: Reservation,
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
    /// Says what the request has cost in all, so far.
    pub fn set(&self, cost: u64) {
        lock(&self.0).cost = Some(cost);
    }

    pub(super) fn get(&self) -> Option<u64> {
        lock(&self.0).cost
    }

    /// The request's own, which its handler can extract from now on.
    pub(super) fn of(request: &impl HttpMessage) -> Self {
        let mut extensions = request.extensions_mut();
        let Expected(known) = extensions.get_or_insert_with(Expected::default);
        let shared = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&shared);
        Self(shared)
    }

    /// Has the reservation settled when the last clone is dropped.
    pub(super) fn adopt(&self, reservation: Reservation) {
        lock(&self.0).reservation.append(reservation);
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

    /// `ending` is the request's response, or an inner middleware's error.
    pub(super) fn handler_never_ran(&self, ending: Result<&HttpResponse, &Error>) -> bool {
        let shared = lock(&self.0);
        match shared.handler {
            Handler::NotStarted | Handler::Extracting => true,
            _ if shared.cost.is_some() => false,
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
        if let Some(cost) = if never_ran { Some(0) } else { self.cost } {
            self.reservation.set_cost(cost);
        }
    }
}

impl FromRequest for ActualCost {
    type Error = Error;
    type Future = Extraction;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Extraction {
        static LOG: Throttle = Throttle::new();
        if request.extensions().contains::<Expected>() {
            let actual_cost = Self::of(request);
            let is_first = {
                let handler = &mut lock(&actual_cost.0).handler;
                *handler =
                    if *handler == Handler::Unknown { Handler::Extracting } else { *handler };
                *handler == Handler::Extracting
            };
            return Extraction { actual_cost: Some(actual_cost), must_yield: is_first };
        }
        if LOG.allows() {
            tracing::error!(
                route = request.match_pattern(),
                "a handler takes `ActualCost`, but no limiter would charge it; write \
                 `cost = reserve(..)` in its `#[rate_limit]`, or call `reserve_fn` on its limiter"
            );
        }
        Extraction { actual_cost: None, must_yield: false }
    }
}

/// The future of the extractor [`ActualCost`].
pub struct Extraction {
    actual_cost: Option<ActualCost>,
    /// Yielding once lets the handler's other extractors fail first, which shows that it never ran.
    must_yield: bool,
}

impl Future for Extraction {
    type Output = Result<ActualCost, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if std::mem::take(&mut self.must_yield) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let extracted = self.actual_cost.take().inspect(|actual_cost| {
            let handler = &mut lock(&actual_cost.0).handler;
            *handler = if *handler == Handler::Extracting { Handler::Extracted } else { *handler };
        });
        Poll::Ready(
            extracted.ok_or_else(|| error::ErrorInternalServerError("No cost was reserved")),
        )
    }
}

impl fmt::Debug for ActualCost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ActualCost").field(&self.get()).finish()
    }
}
