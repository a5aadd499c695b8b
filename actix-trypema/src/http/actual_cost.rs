//! The cost of a request, where it is known only after the work.

use std::{
    fmt,
    future::{Ready, ready},
    sync::{Arc, Mutex, Weak},
};

use actix_web::{FromRequest, HttpMessage, HttpRequest, dev::Payload, error};

use crate::{limit::Reservation, store::lock, throttle::Throttle};

/// The extractor with which a handler under `cost = reserve(..)` says what its request really cost.
///
/// When its last clone is dropped, the cost becomes what was last [set](Self::set): less is given
/// back, and more is charged even past the limit. If it is never set, the reservation stands. Where
/// no limiter reserves, the request gets 500.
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
    reservations: Vec<Reservation>,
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
        lock(&self.0).reservations.push(reservation);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        for reservation in &mut self.reservations {
            reservation.cost = self.cost.unwrap_or(reservation.cost);
        }
    }
}

impl FromRequest for ActualCost {
    type Error = actix_web::Error;
    type Future = Ready<Result<Self, Self::Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        static LOG: Throttle = Throttle::new();
        if request.extensions().contains::<Expected>() {
            return ready(Ok(Self::of(request)));
        }
        if LOG.allows() {
            tracing::error!(
                route = request.match_pattern(),
                "a handler takes `ActualCost`, but no limiter would charge it; write \
                 `cost = reserve(..)` in its `#[rate_limit]`, or call `reserve_fn` on its limiter"
            );
        }
        ready(Err(error::ErrorInternalServerError("No cost was reserved")))
    }
}

impl fmt::Debug for ActualCost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ActualCost").field(&self.get()).finish()
    }
}
