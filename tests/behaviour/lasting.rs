//! Requests that last: a cost is held for as long as its request needs it, and no longer.

use std::{cell::RefCell, time::Duration};

use actix_trypema::{ActualCost, Limit, rate_limit, trypema::WindowSize};
use actix_trypema_suite::{
    Fixture, OnTestClock, Reply, TestApp, get, on_every_backend, on_every_clock, used,
};
use actix_web::{HttpResponse, get, http::StatusCode, test::TestRequest, web};
use futures_channel::oneshot;
use futures_util::future::{Either, LocalBoxFuture, select};

on_every_clock!(
    a_plain_bucket_refills_while_its_handlers_run,
    a_hold_on_a_bucket_outlasts_the_window,
    slow_guesses_get_no_more_than_a_bucket_refills,
    an_override_slows_a_buckets_refill_at_once,
);
on_every_backend!(a_new_kind_of_plan_starts_without_the_old_ones_holds);

thread_local! {
    /// How the next handler says that it has started, and hears its status.
    static NEXT: RefCell<Option<(oneshot::Sender<()>, oneshot::Receiver<StatusCode>)>> =
        RefCell::default();
}

async fn until_told() -> HttpResponse {
    let (started, ending) = NEXT.take().unwrap();
    started.send(()).unwrap();
    HttpResponse::new(ending.await.unwrap())
}

/// A request whose handler has started.
struct Running<'a>(LocalBoxFuture<'a, Reply>, oneshot::Sender<StatusCode>);

impl<'a> Running<'a> {
    /// `None` if the request is refused.
    async fn start(app: &'a TestApp, request: TestRequest) -> Option<Self> {
        let ((started, has_started), (end, ending)) = (oneshot::channel(), oneshot::channel());
        NEXT.set(Some((started, ending)));
        let reply: LocalBoxFuture<'a, Reply> = Box::pin(app.send(request));
        match select(reply, has_started).await {
            Either::Right((_, reply)) => Some(Self(reply, end)),
            Either::Left((reply, _)) => {
                assert_eq!(reply.status, 429);
                None
            }
        }
    }

    async fn end(self, status: StatusCode) {
        self.1.send(status).unwrap();
        assert_eq!(self.0.await.status, status.as_u16());
    }
}

#[rate_limit(namespace = "last-requests", key = bearer, per_minute = 500, burst = 50, headers = openai, backend_timeout = "5s")]
#[rate_limit(
    namespace = "last-tokens",
    key = bearer,
    per_minute = 90_000,
    burst = 90_000,
    per_month = 10_000_000,
    cost = reserve(arg(*max_tokens)),
    headers = openai,
    backend_timeout = "5s"
)]
#[get("/{max_tokens}")]
async fn gateway(max_tokens: web::Path<u32>, cost: ActualCost) -> HttpResponse {
    cost.set(4);
    until_told().await
}

fn completion() -> TestRequest {
    get("/100").insert_header(("authorization", "Bearer key"))
}

#[actix_web::test]
async fn the_gateway_serves_400_even_requests_in_a_minute_though_each_takes_20_seconds() {
    let fixture = OnTestClock::default();
    let app = TestApp::with(&fixture.registry().await, gateway).await;
    let mut running = std::collections::VecDeque::new();
    for number in 0..400 {
        running.push_back(Running::start(&app, completion()).await.expect("it is served"));
        fixture.pass_ms(150).await;
        if number * 150 >= 20_000 {
            running.pop_front().unwrap().end(StatusCode::OK).await;
        }
    }
}

async fn a_plain_bucket_refills_while_its_handlers_run(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, gateway).await;
    let mut running = Vec::new();
    for requests in [50, 12] {
        for _ in 0..requests {
            running.push(Running::start(&app, completion()).await.expect("it is served"));
        }
        fixture.pass_ms(1600).await;
    }
}

#[rate_limit(namespace = "last-held", per_second = 1, burst = 10, cost = reserve(10), backend_timeout = "5s")]
#[get("/")]
async fn reserving() -> HttpResponse {
    until_told().await
}

async fn a_hold_on_a_bucket_outlasts_the_window(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, reserving).await;
    let first = Running::start(&app, get("/")).await.unwrap();
    for _ in 0..8 {
        fixture.pass_ms(1100).await;
        assert!(Running::start(&app, get("/")).await.is_none());
    }
    first.end(StatusCode::OK).await;
    assert!(used(&registry.client("last-held", "203.0.113.7").unwrap()).await >= 9);
}

#[rate_limit(namespace = "last-guesses", per_second = 1, burst = 5, count = failures, backend_timeout = "5s")]
#[get("/")]
async fn guess() -> HttpResponse {
    until_told().await
}

async fn slow_guesses_get_no_more_than_a_bucket_refills(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, guess).await;
    let mut guesses = Vec::new();
    for _ in 0..8 {
        while let Some(running) = Running::start(&app, get("/")).await {
            guesses.push(running);
        }
        fixture.pass_ms(1010).await;
    }
    assert_eq!(guesses.len(), 5);
    for running in guesses {
        running.end(StatusCode::UNAUTHORIZED).await;
    }
    let mut later = Vec::new();
    while let Some(running) = Running::start(&app, get("/")).await {
        later.push(running);
    }
    assert!(later.len() <= 1, "{}", later.len());
}

async fn an_override_slows_a_buckets_refill_at_once(fixture: impl Fixture) {
    let limiter = fixture.limiter(60).await.limit("600/minute burst 20".parse().unwrap());
    let limiter = limiter.build().unwrap();
    let client = limiter.client("203.0.113.7").unwrap();
    client.spend(20).await.unwrap();
    client.set_limit(WindowSize::minutes_or_panic(1), 10).await.unwrap();
    fixture.pass(Duration::from_millis(2500)).await;
    assert_eq!(TestApp::behind(&limiter).await.admitted("/", 12).await, 0);
}

fn plan(name: &str) -> Limit {
    if name == "bucket" { Limit::per_hour(1).burst(10) } else { Limit::per_hour(10) }
}

#[rate_limit(namespace = "last-plans", limit = arg(plan(&name)), cost = reserve(4), backend_timeout = "5s")]
#[get("/{name}")]
async fn planned(name: web::Path<String>) -> HttpResponse {
    until_told().await
}

async fn a_new_kind_of_plan_starts_without_the_old_ones_holds(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, planned).await;
    let client = registry.client("last-plans", "203.0.113.7").unwrap();
    let mut running = Vec::new();
    for name in ["window", "bucket"] {
        for fits in [true, true, false] {
            let request = Running::start(&app, get(&format!("/{name}"))).await;
            assert_eq!(request.is_some(), fits, "{name}");
            running.extend(request);
        }
    }
    for request in running {
        request.end(StatusCode::OK).await;
    }
    for name in ["window", "bucket"] {
        assert_eq!(used(&client.with_limit(plan(name))).await, 8, "{name}");
    }
}
