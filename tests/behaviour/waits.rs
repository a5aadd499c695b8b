//! A client that waits what it was told is admitted.

use actix_trypema::trypema::RateLimit;
use actix_trypema_suite::{Fixture, Reply, TestApp, get, header_number, on_every_clock};

on_every_clock!(
    a_fraction_of_a_second_is_rounded_up,
    the_wait_covers_the_whole_cost,
    the_wait_covers_a_lowered_limit,
    a_request_stays_counted_for_its_window,
    the_wait_ends_with_the_bucket_that_makes_room
);

async fn app(fixture: &impl Fixture, seconds: u64) -> TestApp {
    let limiter = (fixture.limiter(seconds).await)
        .rate_fn(move |request, _| {
            let limit = header_number(request, "limit").unwrap();
            RateLimit::per_second_or_panic(limit as f64 / seconds as f64)
        })
        .cost_fn(|request| header_number(request, "cost").unwrap());
    TestApp::behind(&limiter.build().unwrap()).await
}

async fn spend(app: &TestApp, limit: u64, cost: u64) -> Reply {
    app.send(get("/").insert_header(("limit", limit)).insert_header(("cost", cost))).await
}

async fn is_admitted_after_its_wait(fixture: &impl Fixture, app: &TestApp, limit: u64, cost: u64) {
    let info = spend(app, limit, cost).await.rejection.expect("a refusal");
    assert!(info.remaining_after_waiting.unwrap() >= cost);
    fixture.pass(info.retry_after.unwrap()).await;
    assert_eq!(spend(app, limit, cost).await.status, 200);
}

async fn a_fraction_of_a_second_is_rounded_up(fixture: impl Fixture) {
    let app = app(&fixture, 2).await;
    assert_eq!(spend(&app, 1, 1).await.status, 200);
    assert_eq!(spend(&app, 1, 1).await.retry_after(), Some(2));
    fixture.pass_ms(1600).await;
    let reply = spend(&app, 1, 1).await;
    assert_eq!((reply.retry_after(), &*reply.body), (Some(1), "Too many requests, retry in 1s"));
    is_admitted_after_its_wait(&fixture, &app, 1, 1).await;
}

async fn the_wait_covers_the_whole_cost(fixture: impl Fixture) {
    let app = app(&fixture, 1).await;
    assert_eq!(spend(&app, 10, 1).await.status, 200);
    fixture.pass_ms(400).await;
    assert_eq!(spend(&app, 10, 9).await.status, 200);
    // On Redis this refusal is remembered, with a wait that is too short for the next.
    assert_eq!(spend(&app, 10, 1).await.status, 429);
    is_admitted_after_its_wait(&fixture, &app, 10, 5).await;
}

async fn the_wait_covers_a_lowered_limit(fixture: impl Fixture) {
    let app = app(&fixture, 1).await;
    assert_eq!(spend(&app, 100, 1).await.status, 200);
    fixture.pass_ms(400).await;
    assert_eq!(spend(&app, 100, 49).await.status, 200);
    is_admitted_after_its_wait(&fixture, &app, 10, 1).await;
}

/// With Trypema's 100 ms buckets, the second request would leave the window with the first.
async fn a_request_stays_counted_for_its_window(fixture: impl Fixture) {
    let app = app(&fixture, 1).await;
    assert_eq!(spend(&app, 2, 1).await.status, 200);
    fixture.pass_ms(50).await;
    assert_eq!(spend(&app, 2, 1).await.status, 200);
    assert_eq!(spend(&app, 2, 1).await.rejection.unwrap().remaining_after_waiting, Some(1));
}

async fn the_wait_ends_with_the_bucket_that_makes_room(fixture: impl Fixture) {
    let app = app(&fixture, 6).await;
    for (cost, pause) in [(1, 500), (1, 4500), (8, 0)] {
        assert_eq!(spend(&app, 10, cost).await.status, 200);
        fixture.pass_ms(pause).await;
    }
    let wait = spend(&app, 10, 2).await.rejection.unwrap().retry_after.unwrap();
    assert!((1000..=1500).contains(&wait.as_millis()), "{wait:?}");
    is_admitted_after_its_wait(&fixture, &app, 10, 2).await;
}
