//! Costs that are known after the answer.

use std::{convert::Infallible, future::poll_fn, pin::Pin, time::Duration};

use actix_trypema::{
    ActualCost, Client, Limit, Registry, TrypemaLimiter, extract::PeerIp, rate_limit,
};
use actix_trypema_suite::{Fixture, TestApp, get, on_every_backend, on_every_clock, used};
use actix_web::{HttpResponse, body::MessageBody, get, web};
use futures_util::{StreamExt, future::join_all, stream};

on_every_backend!(
    parallel_requests_cannot_reserve_more_than_the_limit,
    a_dropped_stream_or_request_settles_what_was_last_set,
    an_estimate_from_an_argument_may_be_zero_and_a_failure_is_free,
);
on_every_clock!(
    a_stream_settles_up_or_down_and_debt_has_a_true_wait,
    a_window_that_the_reservation_has_left_gets_only_the_excess
);

/// Streams that many chunks of ten tokens.
async fn answer(chunks: web::Path<u64>, cost: ActualCost) -> HttpResponse {
    HttpResponse::Ok().streaming(stream::iter(1..=*chunks).map(move |chunk| {
        cost.set(10 * chunk);
        Ok::<_, Infallible>(web::Bytes::from_static(b"tokens"))
    }))
}

#[rate_limit(namespace = "tokens", limit = 100, window = "2s", per_hour = 1000, cost = reserve(30), backend_timeout = "5s")]
#[get("/attribute/{chunks}")]
async fn complete(chunks: web::Path<u64>, cost: ActualCost) -> HttpResponse {
    answer(chunks, cost).await
}

/// For each entry point: its path, and its client.
async fn app(fixture: &impl Fixture) -> (TestApp, [(&'static str, Client); 2]) {
    let limiter = TrypemaLimiter::builder(fixture.backend(60).await)
        .namespace("wrapped")
        .extractor(PeerIp::default());
    let limiter = limiter
        .limit("100/2s".parse::<Limit>().unwrap().and(Limit::per_hour(1000)))
        .reserve_fn(|_| 30);
    let (limiter, registry) = (
        limiter.backend_timeout(Duration::from_secs(5)).build().unwrap(),
        fixture.registry().await,
    );
    let clients = [
        ("/attribute", registry.client("tokens", "203.0.113.7").unwrap()),
        ("/middleware", limiter.client("203.0.113.7").unwrap()),
    ];
    let wrapped = web::resource("/middleware/{chunks}").wrap(limiter).to(answer);
    (TestApp::with(&registry, (complete, wrapped)).await, clients)
}

async fn a_stream_settles_up_or_down_and_debt_has_a_true_wait(fixture: impl Fixture) {
    let (app, clients) = app(&fixture).await;
    for (entry, client) in clients {
        // The second never sets its cost.
        for (chunks, total) in [(1, 10), (0, 40), (25, 290)] {
            assert_eq!(app.get(&format!("{entry}/{chunks}")).await.status, 200);
            assert_eq!(used(&client).await, total, "{entry}");
        }
        let wait = app.get(&format!("{entry}/1")).await.rejection.unwrap().retry_after.unwrap();
        assert!(wait > Duration::from_millis(1100) && wait <= Duration::from_secs(2), "{wait:?}");
        fixture.pass(wait).await;
        assert_eq!(app.get(&format!("{entry}/1")).await.status, 200);
    }
}

async fn parallel_requests_cannot_reserve_more_than_the_limit(fixture: impl Fixture) {
    let (app, clients) = app(&fixture).await;
    for (entry, _) in clients {
        let path = format!("{entry}/1");
        let open = join_all((0..20).map(|_| app.open(get(&path)))).await;
        assert_eq!(open.iter().filter(|response| response.status() == 200).count(), 3);
        assert_eq!(app.get(&path).await.retry_after(), Some(1));
        join_all(open.into_iter().map(|it| actix_web::body::to_bytes(it.into_body()))).await;
        assert_eq!(app.admitted(&path, 9).await, 5);
    }
}

#[rate_limit(namespace = "abandoned", per_hour = 100, cost = reserve(30))]
#[get("/abandoned")]
async fn abandoned(cost: ActualCost) -> &'static str {
    cost.set(7);
    std::future::pending().await
}

async fn a_dropped_stream_or_request_settles_what_was_last_set(fixture: impl Fixture) {
    let (app, clients) = app(&fixture).await;
    for (entry, client) in clients {
        let mut body = app.open(get(&format!("{entry}/9"))).await.into_body();
        for _ in 0..2 {
            poll_fn(|cx| Pin::new(&mut body).poll_next(cx)).await;
        }
        assert_eq!(used(&client).await, 30);
        drop(body);
        assert_eq!(used(&client).await, 20);
    }

    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, abandoned).await;
    assert!(
        actix_web::rt::time::timeout(Duration::from_millis(300), app.get("/abandoned"))
            .await
            .is_err()
    );
    assert_eq!(used(&registry.client("abandoned", "203.0.113.7").unwrap()).await, 7);
}

fn is_success(response: &HttpResponse) -> bool {
    response.status().is_success()
}

#[rate_limit(namespace = "estimated", per_hour = 100, cost = reserve(arg(path.0)), count = when(is_success), remaining_header = true)]
#[get("/{estimate}/{cost}/{status}")]
async fn estimated(path: web::Path<(u64, u64, u16)>, cost: ActualCost) -> HttpResponse {
    cost.set(path.1);
    HttpResponse::new(path.2.try_into().unwrap())
}

async fn an_estimate_from_an_argument_may_be_zero_and_a_failure_is_free(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, estimated).await;
    for (path, remaining) in
        [("/50/5/200", 95), ("/0/15/200", 80), ("/9/40/500", 80), ("/0/99999999999999999/200", 0)]
    {
        assert_eq!(app.get(path).await.number("x-ratelimit-remaining"), Some(remaining), "{path}");
    }
    assert_eq!(app.get("/0/0/200").await.status, 429);
}

async fn a_window_that_the_reservation_has_left_gets_only_the_excess(fixture: impl Fixture) {
    let (app, [(entry, client), _]) = app(&fixture).await;
    let response = app.open(get(&format!("{entry}/5"))).await;
    fixture.pass_ms(2050).await;
    actix_web::body::to_bytes(response.into_body()).await.unwrap();
    let usage = client.usage().await.unwrap();
    assert_eq!((usage.windows[0].used, usage.windows[1].used), (20, 50));
}

#[actix_web::test]
async fn the_extractor_works_when_limits_are_off_and_not_without_a_reservation() {
    let registry = Registry::builder().enabled(false).build().unwrap();
    let app =
        TestApp::with(&registry, (complete, web::resource("/bare/{chunks}").to(answer))).await;
    assert_eq!([app.get("/attribute/1").await.status, app.get("/bare/1").await.status], [200, 500]);
}
