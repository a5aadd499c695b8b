use std::{
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
};

use actix_web::{
    Error, HttpRequest, HttpResponse,
    body::{EitherBody, MessageBody},
    dev::{Service, ServiceRequest, ServiceResponse, forward_ready},
};
use pin_project_lite::pin_project;

use crate::http::{
    actual_cost::ActualCost,
    admission::{Admission, Nesting},
    limiter::{HttpLimiter, Next, RequestContext},
    overlap::Wraps,
};

type Outcome<B> = Result<ServiceResponse<EitherBody<B>>, Error>;

/// Workers would contend for the `Arc`'s count; the `Rc` is this worker's own.
type WorkerLimiter = Rc<Worker>;

struct Worker {
    http: Arc<HttpLimiter>,
    wraps: Wraps,
}

impl Worker {
    #[inline]
    fn context<'a>(&self, request: &'a ServiceRequest) -> RequestContext<'a> {
        RequestContext { request, wants_outcome: false, may_overlap: self.wraps.may_overlap() }
    }
}

pub struct LimiterService<S> {
    limiter: WorkerLimiter,
    service: Rc<S>,
}

impl<S, B> LimiterService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    pub(super) fn new(limiter: Arc<HttpLimiter>, service: S) -> Self {
        Self {
            limiter: Rc::new(Worker { wraps: Wraps::add(&limiter.budget), http: limiter }),
            service: Rc::new(service),
        }
    }

    #[inline]
    fn proceed(&self, request: ServiceRequest, next: Next) -> Limited<S::Future, B> {
        match next {
            Next::Serve(admission) => {
                let finish = admission.map(|admission| {
                    let (limiter, nesting) = (Rc::clone(&self.limiter), Nesting::wrap(&request));
                    Finish { limiter, admission, nesting }
                });
                Limited::Calling { call: self.service.call(request), finish }
            }
            Next::Respond(response) => {
                Limited::Stopped { parts: Some((request.into_parts().0, response)) }
            }
            Next::Wait(waiting) => {
                let this =
                    Self { limiter: Rc::clone(&self.limiter), service: Rc::clone(&self.service) };
                let rest = Box::pin(async move {
                    let (charge, pending) = *waiting;
                    let mut decision = pending.await;
                    let next = this.limiter.http.conclude(
                        this.limiter.context(&request),
                        &charge,
                        &mut decision,
                    );
                    drop(decision);
                    this.proceed(request, next).await
                });
                Limited::Waiting { rest }
            }
        }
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
        if self.limiter.http.policy.reserves {
            ActualCost::of(&request);
        }
        let next = self.limiter.http.check(self.limiter.context(&request), None);
        self.proceed(request, next)
    }
}

pub struct Finish {
    limiter: WorkerLimiter,
    admission: Admission,
    nesting: Nesting,
}

impl Finish {
    #[inline]
    fn advertise<B>(self, result: &mut Result<ServiceResponse<B>, Error>) {
        let Self { limiter, admission, nesting } = self;
        match result {
            Ok(response) => {
                admission.advertise(&limiter.http.headers, response.response_mut(), nesting);
            }
            // An inner middleware's error becomes a response further out.
            Err(error) => error.add_response_mapper(move |mut response| {
                admission.advertise(&limiter.http.headers, &mut response, nesting);
                response
            }),
        }
    }

    async fn settle<B>(self, result: Result<ServiceResponse<B>, Error>) -> Outcome<B>
    where
        B: MessageBody + 'static,
    {
        let Self { limiter, mut admission, nesting } = self;
        let mut result = result.map(|response| {
            let (request, response) = response.map_into_boxed_body().into_parts();
            ServiceResponse::new(request, admission.pass_slot_to(response))
        });
        let count = limiter.http.policy.count;
        let counts = match &result {
            Ok(response) => count.keeps(response.response()),
            Err(error) => count.keeps_error(error),
        };
        if let Some(admission) =
            admission.settle(&limiter.http.limiter, &limiter.http.headers, counts).await
        {
            Self { limiter, admission, nesting }.advertise(&mut result);
        }
        result.map(ServiceResponse::map_into_right_body)
    }
}

pin_project! {
    #[project = Projected]
    pub enum Limited<F, B> {
        Calling { #[pin] call: F, finish: Option<Finish> },
        Stopped { parts: Option<(HttpRequest, Box<HttpResponse>)> },
        // Only a request that waits for its backend is boxed.
        Waiting { rest: Pin<Box<dyn Future<Output = Outcome<B>>>> },
    }
}

impl<F, B> Future for Limited<F, B>
where
    F: Future<Output = Result<ServiceResponse<B>, Error>>,
    B: MessageBody + 'static,
{
    type Output = Outcome<B>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome<B>> {
        let (mut result, finish) = match self.as_mut().project() {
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
            Some(finish) if finish.admission.is_held() => {
                self.set(Self::Waiting { rest: Box::pin(finish.settle(result)) });
                return self.poll(cx);
            }
            Some(finish) => finish.advertise(&mut result),
            None => {}
        }
        Poll::Ready(result.map(ServiceResponse::map_into_left_body))
    }
}
