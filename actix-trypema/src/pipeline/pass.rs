//! What is left to do once an admitted request has its response.

use std::time::Instant;

use actix_web::{HttpMessage, HttpResponse, dev::ServiceRequest};

use super::Limiter;
use crate::{
    HeaderMode, RejectionInfo, Strategy,
    backend::Charge,
    response::{Notice, Written},
};

/// One limiter's business with one response. It is moved with the request's future, so it is small.
pub(crate) struct Pass {
    notice: Option<Notice>,
    reservation: Option<Box<Reservation>>,
}

/// A cost that the response may give back.
struct Reservation {
    charge: Charge,
    since: Instant,
    judge: Judge,
}

/// Which of a limiter's counters gave a verdict.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Judge {
    Backend,
    Fallback,
}

impl Pass {
    /// `None` if there is nothing left to do.
    #[inline]
    pub(super) fn new(
        limiter: &Limiter,
        charge: &Charge,
        factor: Option<f64>,
        judge: Judge,
    ) -> Option<Self> {
        let policy = &limiter.policy;
        // A limit that is not enforced is not advertised.
        let is_advertised = policy.headers != HeaderMode::Off && !policy.permissive;
        (is_advertised || policy.count.gives_back()).then(|| {
            let factor = (policy.strategy == Strategy::Suppressed).then(|| factor.unwrap_or(0.0));
            let reserve =
                || Box::new(Reservation { charge: *charge, since: Instant::now(), judge });
            Self {
                notice: is_advertised.then(|| limiter.advertiser.notice(charge, factor)),
                reservation: policy.count.gives_back().then(reserve),
            }
        })
    }

    pub fn is_reserved(&self) -> bool {
        self.reservation.is_some()
    }

    pub fn advertise<B>(
        &self,
        limiter: &Limiter,
        response: &mut HttpResponse<B>,
        nesting: Nesting,
    ) {
        let Some(notice) = &self.notice else { return };
        let extensions = response.extensions();
        if extensions.contains::<RejectionInfo>() {
            return;
        }
        let mut written = extensions.get::<Written>().copied().unwrap_or_default();
        drop(extensions);
        limiter.advertiser.admitted(notice, response.headers_mut(), &mut written);
        if nesting == Nesting::Inner {
            response.extensions_mut().insert(written);
        }
    }

    /// Gives a reserved cost back if `response` does not count. A pass that is dropped instead, as
    /// after a panic, stays counted.
    pub async fn settle(&self, limiter: &Limiter, response: &HttpResponse) {
        if let Some(Reservation { charge, since, judge }) = self.reservation.as_deref()
            && !limiter.policy.count.keeps(response)
        {
            let fallback = limiter.fallback.as_ref().filter(|_| *judge == Judge::Fallback);
            let counter = fallback.unwrap_or(&limiter.counter);
            if let Err(failure) = counter.give_back(charge, since.elapsed()).await {
                limiter.report(&failure);
            }
        }
    }
}

/// Whether another limiter will see the response, and must be told which headers are not the
/// handler's. Telling costs an allocation, so a limiter on its own does not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Nesting {
    Outermost,
    Inner,
}

/// In the extensions of a request that a middleware is waiting to finish.
struct Wrapped;

impl Nesting {
    pub fn of(request: &ServiceRequest) -> Self {
        if request.extensions().contains::<Wrapped>() { Self::Inner } else { Self::Outermost }
    }

    /// As [`of`](Self::of), and makes every later limiter an inner one.
    pub fn wrap(request: &ServiceRequest) -> Self {
        request.extensions_mut().insert(Wrapped).map_or(Self::Outermost, |_| Self::Inner)
    }
}
