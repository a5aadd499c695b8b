use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    ops::Deref,
    pin::Pin,
    rc::{Rc, Weak},
    sync::Arc,
    task::{Context, Poll, ready},
};

use actix_web::{
    Error, HttpRequest, HttpResponse,
    body::{EitherBody, MessageBody},
    dev::{Service, ServiceRequest, ServiceResponse, forward_ready},
    http::{Method, StatusCode},
};
use pin_project_lite::pin_project;

use crate::{
    http::{
        actual_cost::ActualCost,
        demand::RequestContext,
        passage::{Passage, Stop},
    },
    key::Namespace,
    limiter::{Handle, Limiter, Reason},
    policy::{
        headers::Awaited,
        http_limiter::HttpLimiter,
        request::{Args, Lookup},
        site::Site,
    },
    store::CatchingUp,
};

type Served<B> = Result<ServiceResponse<EitherBody<B>>, Error>;

/// One worker's handle on a limiter. Workers would contend for the `Arc`'s count.
#[derive(Clone)]
struct WorkerLimiter(Rc<Worker>);

struct Worker {
    http: Arc<HttpLimiter>,
    /// Each middleware on this worker with the same namespace holds a clone.
    _namesakes: Rc<()>,
    /// Whether a limiter with the same namespace may be inside it.
    may_overlap: bool,
    awaited: Awaited,
    /// What the last request has left. Each layer around a middleware moves its future, so a passage is
    /// kept outside that.
    spare: Cell<Option<OnePassage>>,
}

type OnePassage = Box<Passage<WorkerLimiter, 1>>;

/// What a middleware does with a request.
enum Step {
    Call(Option<Finish>),
    Stop(OnePassage, Stop),
}

impl WorkerLimiter {
    /// Services are built from the inside out, so only a middleware that is finished by now can be inside
    /// this one. Yielding once lets those that stand side by side all start before any is finished.
    async fn new(http: Arc<HttpLimiter>) -> Self {
        thread_local! {
            static FINISHED: RefCell<HashMap<Namespace, Weak<()>>> = RefCell::default();
        }
        let namespace = http.limiter.terms.namespace;
        let finished = || FINISHED.with_borrow(|all| all.get(&namespace).and_then(Weak::upgrade));
        let may_overlap = finished().is_some() || !Site::of_namespace(namespace.name()).is_empty();
        tokio::task::yield_now().await;
        let namesakes = finished().unwrap_or_default();
        FINISHED.with_borrow_mut(|all| all.insert(namespace, Rc::downgrade(&namesakes)));
        Self(Rc::new(Worker {
            http,
            _namesakes: namesakes,
            may_overlap,
            awaited: Awaited::default(),
            spare: Cell::default(),
        }))
    }

    fn context<'a>(&self, request: &'a ServiceRequest) -> RequestContext<'a> {
        let may_overlap = self.0.may_overlap;
        RequestContext { request, wants_outcome: false, may_overlap, has_later_point: false }
    }

    #[inline(always)]
    fn check(&self, request: &ServiceRequest, args: &[Args]) -> Step {
        let mut passage = self.0.spare.take().unwrap_or_else(|| Box::new(Passage::new()));
        if self.policy.budget.reserves {
            passage.actual_cost = Some(ActualCost::of(request));
        }
        match passage.check(self.context(request), [self.clone()], args) {
            None => Step::Call(self.finish(passage)),
            Some(stop) => Step::Stop(passage, stop),
        }
    }

    #[inline(never)]
    fn check_without_args(&self, request: &ServiceRequest) -> Step {
        self.check(request, &[])
    }

    #[inline(never)]
    fn check_with(&self, request: &ServiceRequest, args: Args) -> Step {
        self.check(request, &[args])
    }

    /// What is left to do once the response is there, if anything is.
    #[inline(always)]
    fn finish(&self, passage: OnePassage) -> Option<Finish> {
        if !passage.must_settle() && !passage.has_headers() {
            self.recycle(passage);
            return None;
        }
        self.0.awaited.add();
        Some(Finish { passage, limiter: Awaiting(self.clone()) })
    }

    #[inline(always)]
    fn recycle(&self, mut passage: OnePassage) {
        passage.clear();
        self.0.spare.set(Some(passage));
    }
}

impl Deref for WorkerLimiter {
    type Target = HttpLimiter;

    fn deref(&self) -> &HttpLimiter {
        &self.0.http
    }
}

impl Handle for WorkerLimiter {
    fn limiter(&self) -> &Arc<Limiter> {
        &self.limiter
    }
}

pub struct LimiterService<S> {
    limiter: WorkerLimiter,
    service: Rc<S>,
}

impl<S> LimiterService<S> {
    pub(super) async fn new(limiter: Arc<HttpLimiter>, service: S) -> Result<Self, ()> {
        Ok(Self { limiter: WorkerLimiter::new(limiter).await, service: Rc::new(service) })
    }
}

impl<S, B> Service<ServiceRequest> for LimiterService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = Error;
    type Future = Limited<S::Future, B>;

    forward_ready!(service);

    fn call(&self, request: ServiceRequest) -> Self::Future {
        match self.limiter.limiter.catch_up() {
            None => self.start(request),
            Some(catching_up) => self.start_after(catching_up, request),
        }
    }
}

impl<S, B> LimiterService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    #[inline(always)]
    fn start(&self, request: ServiceRequest) -> Limited<S::Future, B> {
        let policy = &self.limiter.policy;
        match &policy.request.lookup {
            Some(lookup) if !policy.exempts(&request) => {
                match self.limiter.refuse_if_banned(&request) {
                    Some(error) => Self::turn_away(request, error),
                    None => self.look_up(lookup(request.request().clone()), request),
                }
            }
            _ => self.follow(self.limiter.check_without_args(&request), request),
        }
    }

    #[cold]
    fn start_after(
        &self,
        catching_up: CatchingUp,
        request: ServiceRequest,
    ) -> Limited<S::Future, B> {
        let this = self.share();
        let rest = Box::pin(async move {
            catching_up.await;
            this.start(request).await
        });
        Limited::Waiting { rest }
    }

    fn share(&self) -> Self {
        Self { limiter: self.limiter.clone(), service: Rc::clone(&self.service) }
    }

    #[inline(never)]
    fn look_up(&self, lookup: Lookup, request: ServiceRequest) -> Limited<S::Future, B> {
        let this = self.share();
        let rest = Box::pin(async move {
            // The lookup's clone of the request must be gone before the request is routed.
            let found = lookup.await;
            match found {
                Ok(args) => this.follow(this.limiter.check_with(&request, args), request).await,
                Err(error) => {
                    this.limiter.limiter.note_rejection(Reason::Key, None);
                    Self::turn_away(request, error).await
                }
            }
        });
        Limited::Waiting { rest }
    }

    #[cold]
    fn turn_away(request: ServiceRequest, error: Error) -> Limited<S::Future, B> {
        ActualCost::note_not_started(&request);
        Limited::stopped(request, Box::new(HttpResponse::from_error(error)))
    }

    #[inline(always)]
    fn follow(&self, next: Step, request: ServiceRequest) -> Limited<S::Future, B> {
        match next {
            Step::Call(finish) => Limited::Calling { call: self.service.call(request), finish },
            Step::Stop(passage, Stop::Respond(response)) => {
                self.limiter.recycle(passage);
                Limited::stopped(request, response)
            }
            Step::Stop(passage, stop) => self.wait(passage, stop, request),
        }
    }

    #[inline(never)]
    fn wait(
        &self,
        mut passage: OnePassage,
        stop: Stop,
        request: ServiceRequest,
    ) -> Limited<S::Future, B> {
        let this = self.share();
        let rest = Box::pin(async move {
            let next = match passage.wait(this.limiter.context(&request), stop).await {
                None => Step::Call(this.limiter.finish(passage)),
                Some(response) => Step::Stop(passage, Stop::Respond(response)),
            };
            this.follow(next, request).await
        });
        Limited::Waiting { rest }
    }
}

pub struct Finish {
    passage: OnePassage,
    limiter: Awaiting,
}

/// Counts a request among those that the middleware is waiting for.
struct Awaiting(WorkerLimiter);

impl Drop for Awaiting {
    #[inline]
    fn drop(&mut self) {
        self.0.0.awaited.remove();
    }
}

impl Finish {
    #[inline]
    fn advertise<B>(self, result: &mut Result<ServiceResponse<B>, Error>) {
        let nesting = self.limiter.0.0.awaited.nesting();
        match result {
            Ok(response) => {
                self.passage.advertise(response.response_mut(), nesting);
                self.limiter.0.recycle(self.passage);
            }
            // An inner middleware's error becomes a response further out.
            Err(error) => error.add_response_mapper(move |mut response| {
                let Self { passage, limiter: _awaiting } = &self;
                passage.advertise(&mut response, nesting);
                response
            }),
        }
    }

    #[inline(never)]
    fn settle<F, B: MessageBody + 'static>(
        mut self,
        result: Result<ServiceResponse<B>, Error>,
    ) -> Result<Served<B>, Limited<F, B>> {
        let mut result = result.map(ServiceResponse::map_into_boxed_body);
        if let Ok(response) = &result
            && response.status() == StatusCode::NOT_FOUND
            && response.request().match_pattern().is_none()
        {
            ActualCost::note_not_started(response.request());
        }
        let is_head = result.as_ref().is_ok_and(|it| it.request().method() == Method::HEAD);
        let ending = result.as_mut().map(ServiceResponse::response_mut).map_err(|it| &*it);
        let settling = self.passage.settle(ending, is_head);
        self.advertise(&mut result);
        let served = result.map(ServiceResponse::map_into_right_body);
        let Some(settling) = settling else { return Ok(served) };
        let rest = Box::pin(async {
            settling.await;
            served
        });
        Err(Limited::Waiting { rest })
    }
}

pin_project! {
    #[project = Projected]
    pub enum Limited<F, B> {
        Calling { #[pin] call: F, finish: Option<Finish> },
        Stopped { parts: Option<(HttpRequest, Box<HttpResponse>)> },
        // Only a request that waits for its backend is boxed.
        Waiting { rest: Pin<Box<dyn Future<Output = Served<B>>>> },
    }
}

impl<F, B> Limited<F, B> {
    fn stopped(request: ServiceRequest, response: Box<HttpResponse>) -> Self {
        Self::Stopped { parts: Some((request.into_parts().0, response)) }
    }
}

impl<F, B> Future for Limited<F, B>
where
    F: Future<Output = Result<ServiceResponse<B>, Error>>,
    B: MessageBody + 'static,
{
    type Output = Served<B>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Served<B>> {
        let (mut result, finish) = match self.as_mut().project() {
            Projected::Calling { call, finish: None } => {
                return call.poll(cx).map_ok(ServiceResponse::map_into_left_body);
            }
            Projected::Calling { call, finish } => (ready!(call.poll(cx)), finish.take()),
            Projected::Waiting { rest } => return rest.as_mut().poll(cx),
            Projected::Stopped { parts } => {
                let (request, response) = parts.take().expect("polled after it was ready");
                return Poll::Ready(Ok(
                    ServiceResponse::new(request, *response).map_into_right_body()
                ));
            }
        };
        match finish {
            Some(finish) if finish.passage.must_settle() => {
                match finish.settle(result) {
                    Ok(served) => return Poll::Ready(served),
                    Err(waiting) => self.set(waiting),
                }
                return self.poll(cx);
            }
            Some(finish) => finish.advertise(&mut result),
            None => {}
        }
        Poll::Ready(result.map(ServiceResponse::map_into_left_body))
    }
}
