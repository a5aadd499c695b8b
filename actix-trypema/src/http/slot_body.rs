//! A response body that holds its request's slots until it ends.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use actix_web::{
    HttpResponse,
    body::{BodySize, BoxBody, MessageBody},
    http::StatusCode,
    web::Bytes,
};

use crate::limiter::Reservation;

pub(super) fn hold_until_sent(response: &mut HttpResponse, slots: Reservation) {
    if !slots.is_empty() {
        let whole = std::mem::replace(response, HttpResponse::new(StatusCode::OK));
        *response = whole.map_body(|_, body| BoxBody::new(SlotBody { body, slots }));
    }
}

struct SlotBody {
    body: BoxBody,
    slots: Reservation,
}

impl MessageBody for SlotBody {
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
            self.slots = Reservation::default();
        }
        Poll::Ready(next)
    }
}
