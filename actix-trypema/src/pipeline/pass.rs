//! What is left to do once an admitted request has its response.

use std::time::Instant;

use actix_web::{HttpMessage, HttpResponse, dev::ServiceRequest};

use super::Limiter;
use crate::{RejectionInfo, backend::Charge, response::Written};

/// One limiter's business with one request.
#[derive(Clone, Copy)]
pub(crate) struct Pass {
    pub(super) charge: Charge,
    pub(super) advertise: bool,
    pub(super) factor: Option<f64>,
    /// When the cost was reserved, if the response may give it back.
    pub(super) reserved: Option<Instant>,
    pub(super) by_fallback: bool,
}

impl Pass {
    pub fn new(limiter: &Limiter) -> Self {
        let charge = limiter.blank;
        Self { charge, advertise: false, factor: None, reserved: None, by_fallback: false }
    }

    pub fn is_reserved(&self) -> bool {
        self.reserved.is_some()
    }

    pub fn advertise<B>(
        &self,
        limiter: &Limiter,
        response: &mut HttpResponse<B>,
        nesting: Nesting,
    ) {
        if !self.advertise {
            return;
        }
        let extensions = response.extensions();
        if extensions.contains::<RejectionInfo>() {
            return;
        }
        let mut written = extensions.get::<Written>().copied().unwrap_or_default();
        drop(extensions);
        limiter.advertiser.admitted(
            &self.charge,
            self.factor,
            response.headers_mut(),
            &mut written,
        );
        if nesting == Nesting::Inner {
            response.extensions_mut().insert(written);
        }
    }

    /// Gives a reserved cost back if `response` does not count. A pass that is dropped instead, as
    /// after a panic, stays counted.
    pub fn settle<'a>(
        &self,
        limiter: &'a Limiter,
        response: &HttpResponse,
    ) -> impl Future<Output = ()> + use<'a> {
        let reserved = self.reserved.filter(|_| !limiter.policy.count.keeps(response));
        let fallback = limiter.fallback.as_ref().filter(|_| self.by_fallback);
        let counter = fallback.unwrap_or(&limiter.counter);
        let reply = reserved.map(|reserved| counter.give_back(&self.charge, reserved.elapsed()));
        async move {
            if let Some(reply) = reply
                && let Err(failure) = reply.await
            {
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
