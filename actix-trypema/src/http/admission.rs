//! What is left to do once an admitted request has its response.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use actix_web::{
    HttpMessage, HttpResponse,
    body::{BodySize, BoxBody, MessageBody},
    dev::ServiceRequest,
    web::Bytes,
};

use super::{
    actual_cost::ActualCost,
    headers::{HeaderWriter, PendingHeaders, Written},
    responder::RejectionInfo,
};
use crate::{
    limit::{Decision, Quotas, Reservation, Verdict},
    limiter::Limiter,
};

pub(crate) enum Admission {
    /// Its cost is final.
    Settled(PendingHeaders),
    /// It holds a slot, or a cost whose final amount its headers wait for.
    Held(Box<Held>),
}

/// If this is dropped, as after a panic, the cost stays counted.
pub(crate) struct Held {
    decision: Decision,
    actual_cost: Option<ActualCost>,
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some((actual_cost, reservation)) =
            self.actual_cost.take().zip(self.decision.reservation.take())
        {
            actual_cost.adopt(*reservation);
        }
    }
}

impl Admission {
    /// `None` if there is nothing left to do.
    #[inline]
    pub fn new(
        headers: &HeaderWriter,
        decision: &mut Decision,
        actual_cost: impl FnOnce() -> Option<ActualCost>,
    ) -> Option<Self> {
        if decision.reservation.is_some() || decision.slot.is_some() {
            let decision = std::mem::replace(decision, Decision::admitted(Quotas::new()));
            return Some(Self::Held(Box::new(Held { decision, actual_cost: actual_cost() })));
        }
        Self::settled(headers, decision)
    }

    /// Nothing is known of a request that a failure policy let through.
    #[inline]
    fn settled(headers: &HeaderWriter, decision: &Decision) -> Option<Self> {
        matches!(decision.verdict, Verdict::Admitted)
            .then(|| headers.prepare(decision))?
            .map(Self::Settled)
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        matches!(self, Self::Held(_))
    }

    /// Has the response's body hold the request's slot, if it has one.
    pub fn pass_slot_to(&mut self, response: HttpResponse) -> HttpResponse {
        let Self::Held(held) = self else { return response };
        let Some(slot) = held.decision.slot.take() else { return response };
        response.map_body(|_, body| BoxBody::new(BodyWithSlot { body, slot: Some(slot) }))
    }

    /// Gives a held cost back if the response does not count. Else it stands, or is left to the
    /// request's `ActualCost`.
    pub async fn settle(
        self,
        limiter: &Limiter,
        headers: &HeaderWriter,
        counts: bool,
    ) -> Option<Self> {
        let Self::Held(mut held) = self else { return Some(self) };
        let Held { decision, actual_cost } = &mut *held;
        if let Some(reserved) = decision.reservation.as_ref().map(|reservation| reservation.cost) {
            let cost = if counts {
                actual_cost.as_ref().and_then(ActualCost::get).unwrap_or(reserved)
            } else {
                0
            };
            for quota in decision.quotas.iter_mut().filter(|quota| quota.is_rate()) {
                quota.used = quota.used.saturating_sub(reserved).saturating_add(cost);
            }
            if let Some(reservation) =
                decision.reservation.take_if(|_| !counts || actual_cost.is_none())
            {
                limiter.amend(*reservation, cost).await;
            }
        }
        Self::settled(headers, decision)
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

struct BodyWithSlot {
    body: BoxBody,
    slot: Option<Box<Reservation>>,
}

impl MessageBody for BodyWithSlot {
    type Error = <BoxBody as MessageBody>::Error;

    fn size(&self) -> BodySize {
        self.body.size()
    }

    fn poll_next(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Self::Error>>> {
        let next = ready!(Pin::new(&mut self.body).poll_next(cx));
        if !matches!(next, Some(Ok(_))) {
            self.slot = None;
        }
        Poll::Ready(next)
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
