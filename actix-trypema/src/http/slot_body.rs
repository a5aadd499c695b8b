//! A response body that holds its request's slots until it ends.
//!
//! The slots are free before the client can see that end, or its next request could be refused for them.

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

use crate::limiter::{Holds, Settling};

/// This much is written to a socket at once, so it is as good as sent when it is ready.
const SMALL: usize = 32 * 1024;

/// `slots` is told whether the body is as good as sent. If so, other instances must learn that the slots
/// are free before the response goes out: holding a small body back for a call to Redis would part it
/// from the head, and TCP would then delay it by tens of milliseconds.
pub(super) fn hold_until_sent(
    response: &mut HttpResponse,
    is_head: bool,
    slots: impl FnOnce(bool) -> Holds,
) {
    let (head, body) = std::mem::replace(response, HttpResponse::new(StatusCode::OK)).into_parts();
    let is_unsent = is_head
        || matches!(head.status(), StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
        || body.size().is_eof();
    let (body, is_small) = match body.size() {
        BodySize::Sized(length @ 1..) if length <= SMALL as u64 => match body.try_into_bytes() {
            Ok(bytes) => (BoxBody::new(bytes), true),
            Err(body) => (body, false),
        },
        _ => (body, false),
    };
    let (size, slots) = (body.size(), slots(is_unsent || is_small));
    let body = SlotBody { body, size, sent: 0, slots, tail: None, freeing: None };
    *response = head.set_body(BoxBody::new(body));
}

struct SlotBody {
    body: BoxBody,
    size: BodySize,
    sent: u64,
    slots: Holds,
    /// The last bytes of a body whose length the client knows, and that follow the freeing.
    tail: Option<Bytes>,
    freeing: Option<Settling>,
}

impl MessageBody for SlotBody {
    type Error = <BoxBody as MessageBody>::Error;

    fn size(&self) -> BodySize {
        self.size
    }

    fn poll_next(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Self::Error>>> {
        if self.tail.is_none() && self.freeing.is_none() {
            match ready!(Pin::new(&mut self.body).poll_next(cx)) {
                Some(Ok(mut chunk)) => {
                    self.sent += chunk.len() as u64;
                    if self.size != BodySize::Sized(self.sent) || self.slots.is_empty() {
                        return Poll::Ready(Some(Ok(chunk)));
                    }
                    self.tail = Some(chunk.split_off(chunk.len().saturating_sub(SMALL)));
                    if !chunk.is_empty() {
                        return Poll::Ready(Some(Ok(chunk)));
                    }
                }
                Some(Err(error)) => {
                    self.slots.end();
                    return Poll::Ready(Some(Err(error)));
                }
                None => {}
            }
        }
        if !self.slots.is_empty() {
            self.freeing = self.slots.end();
        }
        if let Some(freeing) = &mut self.freeing {
            ready!(freeing.as_mut().poll(cx));
        }
        self.freeing = None;
        Poll::Ready(self.tail.take().map(Ok))
    }
}
