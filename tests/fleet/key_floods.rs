//! On Redis every client is metered alone, however many there are.

use std::time::Duration;

use actix_trypema::{ActualCost, BackendErrorPolicy, Limit, TrypemaLimiter, extract::PeerIp};
use actix_trypema_suite::{TestApp, address, from, on_redis, per_minute, used, within};
use actix_web::{App, web};
use futures_util::future::join_all;

use crate::Shared;

on_redis!(
    keys_that_cost_nothing_leave_nothing_and_a_customer_is_metered_alone,
    instances_agree_whether_or_not_they_are_at_their_ceiling,
    fail_open_counts_in_process_while_redis_is_full,
);

async fn with_ceiling(fixture: &impl Shared, max_clients: usize, limit: Limit) -> TrypemaLimiter {
    let backend = fixture.configured(60, |builder| builder.max_clients(max_clients)).await;
    let limiter = TrypemaLimiter::builder(backend).namespace("test").extractor(PeerIp::default());
    limiter.limit(limit).reserve_fn(|_| 1).backend_timeout(Duration::from_secs(9)).build().unwrap()
}

/// The path is the request's cost.
async fn app(limiter: &TrypemaLimiter) -> TestApp {
    let handler = async |path: web::Path<u64>, cost: ActualCost| {
        cost.set(*path);
        ""
    };
    TestApp::new(App::new().wrap(limiter.clone()).route("/{cost}", web::to(handler))).await
}

async fn flood(app: &TestApp, keys: u32, path: &str) {
    for first in (0..keys).step_by(200) {
        let replies = join_all((first..first + 200).map(|key| app.send(from(&address(key), path))));
        assert!(replies.await.iter().all(|reply| reply.status == 200));
    }
}

async fn keys_that_cost_nothing_leave_nothing_and_a_customer_is_metered_alone(
    fixture: impl Shared,
) {
    let limiter = with_ceiling(&fixture, 100, Limit::per_month(100_000)).await;
    let app = app(&limiter).await;
    flood(&app, 5000, "/0").await;
    assert_eq!(app.statuses("/200000", 2).await, [200, 429]);
    assert_eq!(used(&limiter.client("203.0.113.7").unwrap()).await, 200_000);
    flood(&app, 10_000, "/0").await;
    within(5, "only the customer is stored", async || fixture.keys().len() == 1).await;
}

async fn instances_agree_whether_or_not_they_are_at_their_ceiling(fixture: impl Shared) {
    let instance = async |max_clients| {
        app(&with_ceiling(&fixture, max_clients, Limit::per_hour(5)).await).await
    };
    let (full, roomy) = (instance(100).await, instance(1_000_000).await);
    flood(&full, 400, "/1").await;
    assert_eq!(full.admitted("/1", 9).await + roomy.admitted("/1", 9).await, 5);
}

async fn fail_open_counts_in_process_while_redis_is_full(fixture: impl Shared) {
    let instance = async |policy| {
        let limiter = fixture.limiter(60).await.rate(per_minute(4)).on_backend_error(policy);
        TestApp::behind(&limiter.remaining_header(true).build().unwrap()).await
    };
    let open = || instance(BackendErrorPolicy::FailOpen);
    let (first, second) = (open().await, open().await);
    let closed = instance(BackendErrorPolicy::FailClosed).await;
    let known = || from("192.0.2.1", "/");
    assert_eq!(first.send(known()).await.status, 200);

    fixture.run::<()>("CONFIG SET maxmemory 1");
    assert_eq!((first.admitted("/", 9).await, second.admitted("/", 9).await), (4, 4));
    assert_eq!(closed.get("/").await.status, 503);
    // What Redis already has of a client still counts.
    for (status, remaining) in [(200, 2), (200, 1), (200, 0), (429, 0)] {
        let reply = second.send(known()).await;
        assert_eq!(
            (reply.status, reply.number("x-ratelimit-remaining")),
            (status, Some(remaining))
        );
    }
}
