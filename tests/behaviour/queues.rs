//! `max_delay` and `Client::wait`.

use std::{cell::RefCell, time::Duration};

use actix_trypema::{Client, Limit, Local, Registry, TestClock, rate_limit};
use actix_trypema_suite::{Fixture, TestApp, get, on_every_backend, sleep_ms, used};
use actix_web::{get, rt::time::timeout};
use futures_util::{
    FutureExt, StreamExt,
    future::{join, join_all},
    stream::FuturesUnordered,
};

on_every_backend!(
    requests_wait_their_turn_and_those_that_would_be_late_are_refused_at_once,
    a_large_cost_is_not_starved_by_small_ones,
    a_request_waits_for_a_slot,
    a_waiter_that_is_dropped_has_spent_nothing_and_holds_nobody_up,
    a_stack_is_charged_once_and_does_not_wait_for_another_limit,
);

#[rate_limit(
    namespace = "queue-bucket",
    per_second = 2,
    burst = 2,
    max_delay = "1200ms",
    backend_timeout = "5s"
)]
#[get("/")]
async fn delayed() -> &'static str {
    ""
}

async fn requests_wait_their_turn_and_those_that_would_be_late_are_refused_at_once(
    fixture: impl Fixture,
) {
    let app = TestApp::with(&fixture.registry().await, delayed).await;
    let ended = RefCell::new(Vec::new());
    join_all((0..7).map(async |index| {
        let reply = app.get("/").await;
        assert_eq!(reply.retry_after(), (index > 3).then_some(2));
        ended.borrow_mut().push((index, reply.status));
    }))
    .await;
    assert_eq!(
        *ended.borrow(),
        [(0, 200), (1, 200), (4, 429), (5, 429), (6, 429), (2, 200), (3, 200)]
    );
}

async fn client(fixture: &impl Fixture, limit: &str) -> Client {
    fixture
        .limiter(60)
        .await
        .limit(limit.parse().unwrap())
        .build()
        .unwrap()
        .client("192.0.2.1")
        .unwrap()
}

async fn a_large_cost_is_not_starved_by_small_ones(fixture: impl Fixture) {
    let client = client(&fixture, "100/s").await;
    let small = async {
        loop {
            client.wait(1).await.unwrap();
            sleep_ms(10).await;
        }
    };
    let large = async {
        sleep_ms(1200).await;
        timeout(Duration::from_secs(5), client.wait(50)).await.unwrap().unwrap();
    };
    futures_util::future::select(small.boxed_local(), large.boxed_local()).await;
}

async fn a_request_waits_for_a_slot(fixture: impl Fixture) {
    let limiter = fixture.limiter(60).await.concurrent(1).max_delay(Duration::from_millis(900));
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    let first = app.open(get("/")).await;
    let (second, ()) = join(app.open(get("/")), async {
        sleep_ms(100).await;
        drop(first);
    })
    .await;
    assert_eq!((second.status().as_u16(), app.get("/").await.status), (200, 429));
}

async fn a_waiter_that_is_dropped_has_spent_nothing_and_holds_nobody_up(fixture: impl Fixture) {
    let client = client(&fixture, "10/hour").await;
    client.spend(5).await.unwrap();
    let (large, small) =
        join(timeout(Duration::from_millis(300), client.wait(9)), client.wait(1)).await;
    assert!(large.is_err());
    assert_eq!((small.unwrap().remaining(), used(&client).await), (Some(4), 6));

    // A cost above the limit fails at once, even behind others.
    let (_, hopeless) = join(timeout(Duration::from_millis(900), client.wait(9)), async {
        timeout(Duration::from_millis(800), client.wait(11)).await
    })
    .await;
    assert_eq!(hopeless.unwrap().unwrap_err().retry_after(), None);
}

#[rate_limit(namespace = "queue-other", per_hour = 3, backend_timeout = "5s")]
#[rate_limit(namespace = "queue-stacked", per_second = 5, burst = 1, max_delay = "1h")]
#[get("/")]
async fn stacked() -> &'static str {
    ""
}

async fn a_stack_is_charged_once_and_does_not_wait_for_another_limit(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, stacked).await;
    assert_eq!(app.at_once("/", 5).await, [200, 200, 200, 429, 429]);
}

fn on(clock: &TestClock) -> Registry {
    Registry::builder().backend("default", Local::with_clock(clock.clone())).build().unwrap()
}

#[rate_limit(namespace = "queue-window", per_minute = 2, max_delay = "2m")]
#[get("/")]
async fn windowed() -> &'static str {
    ""
}

#[actix_web::test]
async fn requests_and_code_share_one_queue_that_follows_the_test_clock() {
    let clock = TestClock::new();
    let registry = on(&clock);
    let (app, client) = (
        TestApp::with(&registry, windowed).await,
        registry.client("queue-window", "203.0.113.7").unwrap(),
    );
    let (app, client) = (&app, &client);
    let mut waiters: FuturesUnordered<_> = (0..8)
        .map(async |index| match index {
            2 => (index, client.wait(2).await.is_ok()),
            _ => (index, app.get("/").await.status == 200),
        })
        .collect();
    for expected in [
        &[(0, true), (1, true), (5, false), (6, false), (7, false)][..],
        &[(2, true)],
        &[(3, true), (4, true)],
    ] {
        let mut ended = Vec::new();
        while let Ok(Some(waiter)) = timeout(Duration::from_millis(50), waiters.next()).await {
            ended.push(waiter);
        }
        assert_eq!(ended, expected);
        clock.advance(Duration::from_secs(60));
    }
}

#[actix_web::test]
async fn the_queue_is_bounded_and_a_reset_wakes_it() {
    let client = on(&TestClock::new())
        .client("queue-window", "192.0.2.1")
        .unwrap()
        .with_limit(Limit::per_hour(20_000));
    client.spend(20_000).await.unwrap();
    let mut waiters: Vec<_> = (0..20_000).map(|_| Box::pin(client.wait(1))).collect();
    assert!(waiters.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
    assert!(client.wait(1).now_or_never().unwrap().unwrap_err().is_limited());
    client.reset().await.unwrap();
    assert!(join_all(waiters).await.iter().all(Result::is_ok));
}
