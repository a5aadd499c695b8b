//! A guarded handler takes a [`RawRequest`] in place of its own parameters, because actix starts all
//! of a handler's extractors together and none of them can hold the others back.

use std::{
    any::{Any, TypeId},
    convert::Infallible,
    future::{Ready, ready},
    marker::PhantomData,
};

use actix_web::{
    Error, FromRequest, HttpRequest, HttpResponse, Responder,
    body::BoxBody,
    dev::{Payload, ServiceRequest},
    error::ErrorInternalServerError,
    http::StatusCode,
};
use smallvec::SmallVec;

use crate::http::{
    actual_cost::ActualCost,
    admission::{Admission, Nesting},
    limiter::{HttpLimiter, Next, RequestContext},
    outcome::{LimitOutcome, RateLimitInfo},
    policy::Args,
    registry::Registry,
    site::Site,
};

/// The request, with its body unread.
pub struct RawRequest {
    request: ServiceRequest,
    payload: Payload,
}

impl FromRequest for RawRequest {
    type Error = Infallible;
    type Future = Ready<Result<Self, Infallible>>;

    #[inline]
    fn from_request(request: &HttpRequest, payload: &mut Payload) -> Self::Future {
        let request = ServiceRequest::from_request(request.clone());
        ready(Ok(Self { request, payload: payload.take() }))
    }
}

impl RawRequest {
    /// Starts guarding.
    #[inline]
    pub fn guard(&mut self) -> HandlerGuard<'_> {
        let context =
            RequestContext { request: &self.request, wants_outcome: false, may_overlap: false };
        HandlerGuard { context, payload: &mut self.payload, admissions: SmallVec::new() }
    }
}

/// One request's way through a handler's attributes.
pub struct HandlerGuard<'a> {
    context: RequestContext<'a>,
    payload: &'a mut Payload,
    admissions: SmallVec<[(&'a HttpLimiter, Admission); 1]>,
}

/// A request that an attribute did not let through at once.
pub struct Stopped<'a>(Option<&'a HttpLimiter>, Next);

impl<'a> HandlerGuard<'a> {
    /// Turns on outcome recording if `T`, a parameter of the handler, is `RateLimitInfo`.
    #[inline]
    pub fn record_for<T: 'static>(&mut self) {
        let readers = [
            TypeId::of::<RateLimitInfo>(),
            TypeId::of::<Option<RateLimitInfo>>(),
            TypeId::of::<Result<RateLimitInfo, Error>>(),
        ];
        if readers.contains(&TypeId::of::<T>()) {
            self.record();
        }
    }

    /// Has every attribute record its outcome, those decided after extraction too.
    pub fn record(&mut self) {
        self.context.wants_outcome = true;
        RateLimitInfo::of(self.context.request);
    }

    /// Lets the handler extract an `ActualCost`, even if its request is not counted.
    pub fn expect_actual_cost(&self) {
        ActualCost::of(self.context.request);
    }

    /// Decides one attribute, or returns what is left to decide in [`wait`](Self::wait).
    pub fn check(&mut self, site: &'static Site, args: Option<&Args>) -> Option<Stopped<'a>> {
        let request = self.context.request;
        let registry = match Registry::of(request) {
            Ok(registry) => registry,
            Err(fix) => return Some(misconfigured(site, fix)),
        };
        if !registry.is_enabled() {
            self.skip(site);
            return None;
        }
        let limiter = match registry.limiter(site) {
            Ok(limiter) => limiter,
            Err(fix) => return Some(misconfigured(site, fix)),
        };
        self.proceed(limiter, limiter.check(self.context, args))
    }

    /// The response that takes the place of the handler's, if the request is not served.
    pub async fn wait(&mut self, mut stopped: Stopped<'a>) -> Option<Box<HttpResponse>> {
        if let Stopped(Some(limiter), Next::Wait(waiting)) = stopped {
            let (charge, pending) = *waiting;
            let mut decision = pending.await;
            stopped =
                self.proceed(limiter, limiter.conclude(self.context, &charge, &mut decision))?;
        }
        match stopped.1 {
            Next::Respond(response) => Some(response),
            _ => None,
        }
    }

    #[inline]
    fn proceed(&mut self, limiter: &'a HttpLimiter, next: Next) -> Option<Stopped<'a>> {
        match next {
            Next::Serve(None) => {}
            Next::Serve(Some(admission)) => self.admissions.push((limiter, admission)),
            next => return Some(Stopped(Some(limiter), next)),
        }
        None
    }

    /// A handler that reads its outcome keeps working while limiting is switched off.
    #[cold]
    fn skip(&self, site: &Site) {
        if self.context.wants_outcome || site.records() {
            let info = RateLimitInfo::of(self.context.request);
            info.record(site.namespace.into(), LimitOutcome::Bypassed);
        }
    }

    /// Starts the handler's own extractors.
    #[inline]
    pub fn extract<T: FromRequest>(&mut self) -> T::Future {
        T::from_request(self.context.request.request(), self.payload)
    }

    /// Turns what the handler's body returned into a response.
    #[inline]
    #[expect(clippy::missing_panics_doc, reason = "it cannot")]
    pub fn respond<R: Responder>(&self, output: R) -> Guarded<R> {
        let mut response = Some(output.respond_to(self.context.request.request()));
        // actix boxes the body again, and even a body that is boxed already is moved for that.
        let boxed = (&mut response as &mut dyn Any).downcast_mut().and_then(Option::take);
        let boxed = boxed.or_else(|| response.map(HttpResponse::map_into_boxed_body));
        Guarded::new(boxed.expect("it is in one of the two"))
    }

    /// Adds the attributes' headers. If a cost or a slot is held, it leaves that to [`settle`](Self::settle),
    /// and returns `true`.
    #[inline]
    pub fn finish<R>(&self, guarded: &mut Guarded<R>) -> bool {
        if self.admissions.iter().any(|(_, admission)| admission.is_held()) {
            return true;
        }
        for (index, (limiter, admission)) in self.admissions.iter().enumerate().rev() {
            let nesting =
                if index > 0 { Nesting::Inner } else { Nesting::of(self.context.request) };
            admission.advertise(&limiter.headers, &mut guarded.response, nesting);
        }
        false
    }

    /// Keeps or gives back the held costs, by the response, and then adds the headers.
    pub async fn settle<R>(&mut self, guarded: &mut Guarded<R>) {
        for (limiter, mut admission) in std::mem::take(&mut self.admissions) {
            let response =
                std::mem::replace(&mut guarded.response, HttpResponse::new(StatusCode::OK));
            guarded.response = admission.pass_slot_to(response);
            let counts = limiter.policy.count.keeps(&guarded.response);
            let settled =
                Box::pin(admission.settle(&limiter.limiter, &limiter.headers, counts)).await;
            self.admissions.extend(settled.map(|admission| (limiter, admission)));
        }
        self.finish(guarded);
    }
}

#[cold]
fn misconfigured(site: &Site, fix: impl std::fmt::Display) -> Stopped<'static> {
    if site.state.log.allows() {
        tracing::error!("{}: {fix}", site.location);
    }
    let error = ErrorInternalServerError("The rate limiter is not set up correctly");
    Stopped(None, Next::Respond(Box::new(error.into())))
}

/// A guarded handler's response. It keeps the handler's own return type `R` in the signature, where
/// `impl Trait` is allowed and from where `?` infers.
pub struct Guarded<R> {
    response: HttpResponse,
    output: PhantomData<fn() -> R>,
}

impl<R> Guarded<R> {
    /// Wraps a response, such as a refusal.
    #[inline]
    #[must_use]
    pub fn new(response: HttpResponse) -> Self {
        Self { response, output: PhantomData }
    }

    /// The answer to a failed extractor, as actix gives it.
    pub fn failed(error: impl Into<Error>) -> Self {
        Self::new(HttpResponse::from_error(error))
    }
}

impl<R> Responder for Guarded<R> {
    type Body = BoxBody;

    #[inline]
    fn respond_to(self, _: &HttpRequest) -> HttpResponse {
        self.response
    }
}
