//! What is left to do once an admitted request has its response.

use actix_web::{HttpMessage, HttpResponse, dev::ServiceRequest};

use super::{
    headers::{HeaderWriter, PendingHeaders, Written},
    responder::RejectionInfo,
};
use crate::{
    limit::{Decision, Quotas, Verdict},
    limiter::Limiter,
};

pub(crate) enum Admission {
    /// Its cost is final.
    Settled(PendingHeaders),
    /// Its cost is held, and its headers wait for the final one. If this is dropped, as after a
    /// panic, the cost stays counted.
    Held(Box<Decision>),
}

impl Admission {
    /// `None` if there is nothing left to do.
    #[inline]
    pub fn new(headers: &HeaderWriter, decision: &mut Decision) -> Option<Self> {
        if decision.reservation.is_some() {
            let decision = std::mem::replace(decision, Decision::admitted(Quotas::new()));
            return Some(Self::Held(Box::new(decision)));
        }
        // Nothing is known of a request that a failure policy let through.
        matches!(decision.verdict, Verdict::Admitted)
            .then(|| headers.prepare(decision))?
            .map(Self::Settled)
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        matches!(self, Self::Held(_))
    }

    /// Keeps a held cost, or gives it back.
    pub async fn settle(
        self,
        limiter: &Limiter,
        headers: &HeaderWriter,
        counts: bool,
    ) -> Option<Self> {
        let Self::Held(mut decision) = self else { return Some(self) };
        let reservation = decision.reservation.take()?;
        let returned = if counts { 0 } else { reservation.cost };
        decision.quotas.iter_mut().for_each(|it| it.used = it.used.saturating_sub(returned));
        let cost = reservation.cost - returned;
        limiter.amend(*reservation, cost).await;
        Self::new(headers, &mut decision)
    }

    #[inline]
    pub fn advertise<B>(
        &self,
        headers: &HeaderWriter,
        response: &mut HttpResponse<B>,
        nesting: Nesting,
    ) {
        let Self::Settled(pending) = self else { return };
        let extensions = response.extensions();
        if extensions.contains::<RejectionInfo>() {
            return;
        }
        let mut written = extensions.get::<Written>().copied().unwrap_or_default();
        drop(extensions);
        headers.admitted(pending, response.headers_mut(), &mut written);
        if nesting == Nesting::Inner {
            response.extensions_mut().insert(written);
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
    #[inline]
    pub fn of(request: &ServiceRequest) -> Self {
        if request.extensions().contains::<Wrapped>() { Self::Inner } else { Self::Outermost }
    }

    /// As [`of`](Self::of), and makes every later limiter an inner one.
    pub fn wrap(request: &ServiceRequest) -> Self {
        request.extensions_mut().insert(Wrapped).map_or(Self::Outermost, |_| Self::Inner)
    }
}
