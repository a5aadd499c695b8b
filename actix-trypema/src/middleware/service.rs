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

use crate::pipeline::{Limiter, Nesting, Pass, Ruling, Step, Visit};

type Outcome<B> = Result<ServiceResponse<EitherBody<B>>, Error>;

/// Workers would contend for the `Arc`'s count; the `Rc` is this worker's own.
type WorkerLimiter = Rc<Arc<Limiter>>;

pub struct LimiterService<S> {
    limiter: WorkerLimiter,
    service: Rc<S>,
}

impl<S, B> LimiterService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    pub(super) fn new(limiter: Arc<Limiter>, service: S) -> Self {
        Self { limiter: Rc::new(limiter), service: Rc::new(service) }
    }

    #[inline]
    fn obey(&self, request: ServiceRequest, ruling: Ruling) -> Limited<S::Future, B> {
        match ruling {
            Ruling::Free => Limited::Calling { call: self.service.call(request), finish: None },
            Ruling::Passed(pass) => {
                let nesting = Nesting::wrap(&request);
                let finish = Finish { limiter: Rc::clone(&self.limiter), pass, nesting };
                Limited::Calling { call: self.service.call(request), finish: Some(finish) }
            }
            Ruling::Stop(response) => {
                Limited::Stopped { parts: Some((request.into_parts().0, response)) }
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
        match self.limiter.check(Visit { request: &request, record: false }, None) {
            Step::Ruled(ruling) => self.obey(request, ruling),
            Step::Waiting(waiting) => {
                let this =
                    Self { limiter: Rc::clone(&self.limiter), service: Rc::clone(&self.service) };
                let rest = Box::pin(async move {
                    let visit = Visit { request: &request, record: false };
                    let ruling = this.limiter.resume(visit, waiting).await;
                    this.obey(request, ruling).await
                });
                Limited::Waiting { rest }
            }
        }
    }
}

pub struct Finish {
    limiter: WorkerLimiter,
    pass: Pass,
    nesting: Nesting,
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
            Projected::Calling { call, finish } => (ready!(call.poll(cx)), finish),
            Projected::Waiting { rest } => return rest.as_mut().poll(cx),
            Projected::Stopped { parts } => {
                let (request, response) = parts.take().expect("polled after it was ready");
                return Poll::Ready(Ok(
                    ServiceResponse::new(request, *response).map_into_right_body()
                ));
            }
        };
        if let (Ok(response), Some(Finish { limiter, pass, nesting })) = (&mut result, &*finish) {
            pass.advertise(limiter, response.response_mut(), *nesting);
        }
        // An inner middleware's error becomes a response further out, and stays counted.
        if let Err(error) = &mut result
            && let Some(Finish { limiter, pass, nesting }) = finish.take()
        {
            error.add_response_mapper(move |mut response| {
                pass.advertise(&limiter, &mut response, nesting);
                response
            });
        }
        if let Some(Finish { limiter, pass, .. }) = finish.take_if(|it| it.pass.is_reserved()) {
            let rest = Box::pin(async move {
                let response = result?.map_into_boxed_body();
                pass.settle(&limiter, response.response()).await;
                Ok(response.map_into_right_body())
            });
            self.set(Self::Waiting { rest });
            return self.poll(cx);
        }
        Poll::Ready(result.map(ServiceResponse::map_into_left_body))
    }
}
