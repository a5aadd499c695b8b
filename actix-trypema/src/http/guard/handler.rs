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
    http::Method,
};
use arrayvec::ArrayVec;

use crate::{
    http::{
        actual_cost::ActualCost,
        demand::RequestContext,
        outcome::RateLimitInfo,
        passage::{Passage, Stop},
    },
    limiter::Settling,
    policy::{
        headers::Nesting,
        http_limiter::{HttpLimiter, NOT_SET_UP},
        request::Args,
        site::Site,
    },
    registry::Registry,
};

/// The request, with its body unread.
pub struct RawRequest {
    request: ServiceRequest,
    payload: Payload,
}

impl FromRequest for RawRequest {
    type Error = Infallible;
    type Future = Ready<Result<Self, Infallible>>;

    fn from_request(request: &HttpRequest, payload: &mut Payload) -> Self::Future {
        let request = ServiceRequest::from_request(request.clone());
        ready(Ok(Self { request, payload: payload.take() }))
    }
}

impl RawRequest {
    /// Starts guarding with `N` attributes. `may_overlap` says that two of the handler's attributes have one namespace,
    /// and `has_later_point` that some are decided after extraction.
    pub fn guard<const N: usize>(
        &mut self,
        may_overlap: bool,
        has_later_point: bool,
    ) -> HandlerGuard<'_, N> {
        let request = &self.request;
        let context =
            RequestContext { request, wants_outcome: false, may_overlap, has_later_point };
        HandlerGuard {
            context,
            payload: &mut self.payload,
            passage: Passage::new(),
            registry: None,
        }
    }
}

/// One request's way through a handler's attributes.
pub struct HandlerGuard<'a, const N: usize> {
    context: RequestContext<'a>,
    payload: &'a mut Payload,
    passage: Passage<&'a HttpLimiter, N>,
    registry: Option<&'a Registry>,
}

/// A request that the attributes did not let through at once.
pub struct Stopped(Stop);

impl<'a, const N: usize> HandlerGuard<'a, N> {
    /// Turns on outcome recording if `T`, a parameter of the handler, is `RateLimitInfo`.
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
    pub fn expect_actual_cost(&mut self) {
        self.passage.actual_cost = Some(ActualCost::of_guarded(self.context.request));
    }

    /// Holds the first request after an idle time back until bans and published limits are up to date.
    pub fn catch_up(&mut self, site: &'static Site) -> Option<Stopped> {
        let catching_up = self.registry().ok()?.catch_up(|| site.timeout())?;
        Some(Stopped(Stop::CatchUp(catching_up)))
    }

    /// Stops a banned client's request, for attributes that would decide only after extraction.
    pub fn check_bans(&mut self, sites: &[&'static Site]) -> Option<Stopped> {
        let registry = self.registry().ok().filter(|registry| registry.has_bans())?;
        let mut limiters = sites.iter().filter_map(|site| registry.limiter(site).ok());
        let error = limiters.find_map(|limiter| limiter.refuse_if_banned(self.context.request))?;
        Some(Stopped(self.passage.reject(self.context.request, error)))
    }

    fn registry(&mut self) -> Result<&'a Registry, &'static str> {
        let registry = self.registry.map_or_else(|| Registry::of(self.context.request), Ok)?;
        Ok(self.registry.insert(registry))
    }

    /// Decides the attributes as one, or returns what is left to decide in [`wait`](Self::wait). `args`
    /// is empty, or has the values for each of them.
    pub fn check<const COUNT: usize>(
        &mut self,
        sites: [&'static Site; COUNT],
        args: &[Args],
    ) -> Option<Stopped> {
        let registry = match self.registry() {
            Ok(registry) => registry,
            Err(fix) => return Some(self.misconfigured(sites[0], fix)),
        };
        if !registry.is_enabled() {
            for site in sites {
                self.skip(site);
            }
            return None;
        }
        let mut limiters = ArrayVec::<_, COUNT>::new();
        for site in sites {
            match registry.limiter(site) {
                Ok(limiter) => limiters.push(&**limiter),
                Err(fix) => return Some(self.misconfigured(site, fix)),
            }
        }
        self.passage.check(self.context, limiters.into_inner().ok()?, args).map(Stopped)
    }

    /// The response that takes the place of the handler's, if the request is not served.
    pub async fn wait(&mut self, stopped: Stopped) -> Option<Box<HttpResponse>> {
        self.passage.wait(self.context, stopped.0).await
    }

    #[cold]
    fn misconfigured(&mut self, site: &Site, fix: impl std::fmt::Display) -> Stopped {
        if site.state.log.allows() {
            tracing::error!("{}: {fix}", site.location);
        }
        Stopped(self.passage.reject(self.context.request, ErrorInternalServerError(NOT_SET_UP)))
    }

    /// A handler that reads its outcome keeps working while limiting is switched off.
    #[cold]
    fn skip(&self, site: &Site) {
        if self.context.wants_outcome || site.records() {
            RateLimitInfo::of(self.context.request).expect(&site.namespace.into());
        }
    }

    /// Starts the handler's own extractors.
    pub fn extract<T: FromRequest>(&mut self) -> T::Future {
        self.context.has_later_point = false;
        T::from_request(self.context.request.request(), self.payload)
    }

    /// The answer to a failed extractor or `arg(..)`, as actix gives it.
    pub fn fail<R>(&self, error: impl Into<Error>) -> Guarded<R> {
        ActualCost::note_not_started(self.context.request);
        Guarded::new(HttpResponse::from_error(error))
    }

    /// Notes that the handler's body is about to run, and whether attributes were decided both before and
    /// after extraction.
    pub fn start(&mut self, had_two_points: bool) {
        if had_two_points {
            self.passage.commit();
        }
        self.passage.actual_cost.iter().for_each(ActualCost::note_started);
    }

    /// Turns what the handler's body returned into a response.
    #[expect(clippy::missing_panics_doc, reason = "it cannot")]
    pub fn respond<R: Responder>(&self, output: R) -> Guarded<R> {
        let mut response = Some(output.respond_to(self.context.request.request()));
        // actix boxes the body again, and even a body that is boxed already is moved for that.
        let boxed = (&mut response as &mut dyn Any).downcast_mut().and_then(Option::take);
        let boxed = boxed.or_else(|| response.map(HttpResponse::map_into_boxed_body));
        Guarded::new(boxed.expect("it is in one of the two"))
    }

    /// Keeps or gives back the held costs by the response, and adds the attributes' headers. The
    /// response must wait for what is returned.
    #[inline]
    pub fn finish<R>(&mut self, guarded: &mut Guarded<R>) -> Option<Settling> {
        let mut settling = None;
        if self.passage.must_settle() {
            let is_head = self.context.request.method() == Method::HEAD;
            settling = self.passage.settle(Ok(&mut guarded.response), is_head);
        }
        if self.passage.has_headers() {
            self.passage.advertise(&mut guarded.response, Nesting::of_attribute());
        }
        settling
    }
}

/// A guarded handler's response. It keeps the handler's own return type `R` in the signature, where
/// `impl Trait` is allowed and from where `?` infers.
pub struct Guarded<R> {
    response: HttpResponse,
    output: PhantomData<fn() -> R>,
}

impl<R> Guarded<R> {
    /// Wraps a response, such as a refusal.
    #[must_use]
    pub fn new(response: HttpResponse) -> Self {
        Self { response, output: PhantomData }
    }
}

impl<R> Responder for Guarded<R> {
    type Body = BoxBody;

    fn respond_to(self, _: &HttpRequest) -> HttpResponse {
        self.response
    }
}
