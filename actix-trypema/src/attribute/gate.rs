//! The attribute's door. A guarded handler takes a [`Call`] in place of its own parameters, because
//! actix starts all of a handler's extractors together and none of them can hold the others back.

use std::{
    any::TypeId,
    convert::Infallible,
    future::{Ready, ready},
    marker::PhantomData,
};

use actix_web::{
    Error, FromRequest, HttpRequest, HttpResponse, Responder,
    body::BoxBody,
    dev::{Payload, ServiceRequest},
    error::ErrorInternalServerError,
};
use smallvec::SmallVec;

use super::site::Site;
use crate::{
    LimitOutcome, RateLimitInfo, Registry,
    pipeline::{Args, Limiter, Nesting, Pass, Ruling, Step, Visit, Waiting},
};

/// The request, with its body unread.
pub struct Call {
    request: ServiceRequest,
    payload: Payload,
}

impl FromRequest for Call {
    type Error = Infallible;
    type Future = Ready<Result<Self, Infallible>>;

    #[inline]
    fn from_request(request: &HttpRequest, payload: &mut Payload) -> Self::Future {
        let request = ServiceRequest::from_request(request.clone());
        ready(Ok(Self { request, payload: payload.take() }))
    }
}

impl Call {
    /// Starts guarding.
    #[inline]
    pub fn gate(&mut self) -> Gate<'_> {
        let visit = Visit { request: &self.request, record: false };
        Gate { visit, payload: &mut self.payload, passes: SmallVec::new() }
    }
}

/// One request's way through a handler's attributes.
pub struct Gate<'a> {
    visit: Visit<'a>,
    payload: &'a mut Payload,
    passes: SmallVec<[(&'a Limiter, Pass); 1]>,
}

impl<'a> Gate<'a> {
    /// Hears the type of one of the handler's parameters.
    #[inline]
    pub fn expect<T: 'static>(&mut self) {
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
        self.visit.record = true;
        RateLimitInfo::of(self.visit.request);
    }

    /// Decides one attribute, or returns what is left to decide in [`wait`](Self::wait).
    pub fn check(&mut self, site: &'static Site, args: Option<&Args>) -> Option<Held<'a>> {
        let visit = self.visit;
        let registry = match Registry::of(visit.request) {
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
        registry.watch_for_proxy(site, visit.request);
        match limiter.check(visit, args) {
            Step::Ruled(ruling) => self.obey(limiter, ruling).map(|stop| Held(Hold::Stop(stop))),
            Step::Waiting(waiting) => Some(Held(Hold::Wait(limiter, waiting))),
        }
    }

    /// The response that takes the place of the handler's, if the request is stopped.
    pub async fn wait(&mut self, held: Held<'a>) -> Option<Box<HttpResponse>> {
        match held.0 {
            Hold::Stop(response) => Some(response),
            Hold::Wait(limiter, waiting) => {
                let ruling = limiter.resume(self.visit, waiting).await;
                self.obey(limiter, ruling)
            }
        }
    }

    #[inline]
    fn obey(&mut self, limiter: &'a Limiter, ruling: Ruling) -> Option<Box<HttpResponse>> {
        match ruling {
            Ruling::Free => {}
            Ruling::Passed(pass) => self.passes.push((limiter, pass)),
            Ruling::Stop(response) => return Some(response),
        }
        None
    }

    /// A handler that reads its outcome keeps working while limiting is switched off.
    #[cold]
    fn skip(&self, site: &Site) {
        let spec = &site.spec;
        if self.visit.record || spec.record_outcome || spec.permissive {
            let info = RateLimitInfo::of(self.visit.request);
            info.record(spec.namespace.into(), LimitOutcome::Bypassed);
        }
    }

    /// Starts the handler's own extractors.
    #[inline]
    pub fn extract<T: FromRequest>(&mut self) -> T::Future {
        T::from_request(self.visit.request.request(), self.payload)
    }

    /// Turns what the handler's body returned into a response.
    #[inline]
    pub fn respond<R: Responder>(&self, output: R) -> Guarded<R> {
        Guarded::new(output.respond_to(self.visit.request.request()).map_into_boxed_body())
    }

    /// Adds the headers of each attribute that admitted the request, innermost first. Returns
    /// whether there is a reservation to [`settle`](Self::settle).
    #[inline]
    pub fn leave<R>(&self, guarded: &mut Guarded<R>) -> bool {
        for (index, (limiter, pass)) in self.passes.iter().enumerate().rev() {
            let nesting = if index > 0 { Nesting::Inner } else { Nesting::of(self.visit.request) };
            pass.advertise(limiter, &mut guarded.response, nesting);
        }
        self.passes.iter().any(|(_, pass)| pass.is_reserved())
    }

    /// Gives back the costs that the response does not count for.
    pub async fn settle<R>(&self, guarded: &Guarded<R>) {
        for (limiter, pass) in &self.passes {
            pass.settle(limiter, &guarded.response).await;
        }
    }
}

/// A request that an attribute did not let through at once.
pub struct Held<'a>(Hold<'a>);

enum Hold<'a> {
    Stop(Box<HttpResponse>),
    Wait(&'a Limiter, Box<Waiting>),
}

#[cold]
fn misconfigured(site: &Site, fix: &str) -> Held<'static> {
    if site.state.log.allows() {
        tracing::error!("{}: {fix}", site.spec.location);
    }
    let error = ErrorInternalServerError("The rate limiter is not set up correctly");
    Held(Hold::Stop(Box::new(error.into())))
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
