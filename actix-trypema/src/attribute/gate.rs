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
    pipeline::{Args, Limiter, Nesting, Pass, Ruling, Step, Visit},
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

impl Gate<'_> {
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

    /// Decides one attribute.
    ///
    /// # Errors
    ///
    /// The response that takes the place of the handler's.
    pub async fn check(
        &mut self,
        site: &'static Site,
        args: Option<&Args>,
    ) -> Result<(), Box<HttpResponse>> {
        let visit = self.visit;
        let registry = Registry::of(visit.request).map_err(|fix| misconfigured(site, &fix))?;
        if !registry.is_enabled() {
            self.skip(site);
            return Ok(());
        }
        let limiter = registry.limiter(site).map_err(|fix| misconfigured(site, fix))?;
        registry.watch_for_proxy(site, visit.request);
        let mut pass = Pass::new(limiter);
        let ruling = match limiter.check(visit, args, &mut pass) {
            Step::Ruled(ruling) => ruling,
            Step::Waiting(waiting) => limiter.resume(visit, waiting, &mut pass).await,
        };
        match ruling {
            Ruling::Free => {}
            Ruling::Passed => self.passes.push((limiter, pass)),
            Ruling::Stop(response) => return Err(response),
        }
        Ok(())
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

    /// Finishes the response for each attribute that admitted the request, innermost first.
    pub async fn leave<R>(&mut self, guarded: &mut Guarded<R>) {
        for (index, (limiter, pass)) in self.passes.iter().enumerate().rev() {
            let nesting = if index > 0 { Nesting::Inner } else { Nesting::of(self.visit.request) };
            pass.advertise(limiter, &mut guarded.response, nesting);
            if pass.is_reserved() {
                pass.settle(limiter, &guarded.response).await;
            }
        }
    }
}

#[cold]
fn misconfigured(site: &Site, fix: &dyn std::fmt::Display) -> HttpResponse {
    if site.state.log.allows() {
        tracing::error!("{}: {fix}", site.spec.location);
    }
    ErrorInternalServerError("The rate limiter is not set up correctly").into()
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
