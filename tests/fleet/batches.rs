//! Decisions that queue, and answers that come late.

use actix_trypema::{BackendErrorPolicy, Count, TrypemaLimiter, TrypemaLimiterBuilder};
use actix_trypema_suite::{
    Fixture, OnRedis, TestApp, address, from, on_redis, per_minute, sleep_ms, used, within,
};
use futures_util::{
    FutureExt,
    future::{join, join_all},
};

use crate::Shared;

on_redis!(
    a_late_answer_is_counted_if_its_request_was_served,
    a_late_success_is_not_a_failed_login,
    a_request_dropped_while_it_waits_spends_nothing,
);

#[actix_web::test]
async fn decisions_that_queue_go_together_and_each_gets_its_own_answer() {
    let fixture = OnRedis::default();
    let limiter = fixture.limiter(60).await.rate(per_minute(50)).remaining_header(true);
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    let calls = fixture.script_calls();
    fixture.pause();
    let one_client = join_all((0..60).map(|_| app.get("/")));
    let others = join_all((0..100).map(|client| app.send(from(&address(client), "/"))));
    let ((one_client, others), ()) = join(join(one_client, others), async {
        sleep_ms(100).await;
        fixture.resume();
    })
    .await;

    assert!(fixture.script_calls() - calls <= 4, "{}", fixture.script_calls() - calls);
    assert!(others.iter().all(|reply| reply.number("x-ratelimit-remaining") == Some(49)));
    let (admitted, refused) = one_client.split_at(50);
    let remaining = admitted.iter().map(|reply| reply.number("x-ratelimit-remaining").unwrap());
    assert!(remaining.eq((0..50).rev()));
    assert!(refused.iter().all(|reply| reply.retry_after() == Some(60)));
}

async fn hasty<F: Shared>(fixture: &F, limit: u64) -> TrypemaLimiterBuilder<F::Backend> {
    let timeout = std::time::Duration::from_millis(100);
    fixture.limiter(60).await.rate(per_minute(limit)).backend_timeout(timeout)
}

/// Sends requests while Redis is stopped, so that some are out and some still queued when they time
/// out. Then checks that the client's usage comes to `expected`, and stays there.
async fn stall(fixture: &impl Shared, limiter: &TrypemaLimiter, status: u16, expected: u64) {
    let app = TestApp::behind(limiter).await;
    fixture.pause();
    let send = async |turn: u64| {
        sleep_ms(turn * 5).await;
        app.get("/").await.status
    };
    assert_eq!(join_all((0..10).map(send)).await, [status; 10]);
    fixture.resume();
    let client = limiter.client("203.0.113.7").unwrap();
    within(5, "the usage is settled", async || used(&client).await == expected).await;
    sleep_ms(300).await;
    assert_eq!(used(&client).await, expected);
    client.reset().await.unwrap();
}

async fn a_late_answer_is_counted_if_its_request_was_served(fixture: impl Shared) {
    let fallback = BackendErrorPolicy::Fallback(actix_trypema::Local::default());
    for (limit, policy, status, expected) in [
        (100, BackendErrorPolicy::FailOpen, 200, 10),
        (1, BackendErrorPolicy::FailOpen, 200, 10),
        (100, fallback, 200, 10),
        (100, BackendErrorPolicy::FailClosed, 503, 0),
    ] {
        let limiter = hasty(&fixture, limit).await.on_backend_error(policy).build().unwrap();
        stall(&fixture, &limiter, status, expected).await;
    }
}

async fn a_late_success_is_not_a_failed_login(fixture: impl Shared) {
    let limiter = hasty(&fixture, 100).await.count(Count::Failures).build().unwrap();
    stall(&fixture, &limiter, 200, 0).await;
}

async fn a_request_dropped_while_it_waits_spends_nothing(fixture: impl Shared) {
    let limiter = fixture.limiter(60).await.rate(per_minute(5)).build().unwrap();
    let (app, calls) = (TestApp::behind(&limiter).await, fixture.script_calls());
    fixture.pause();
    assert!(app.get("/").now_or_never().is_none());
    fixture.resume();
    within(5, "it is charged and undone", async || fixture.script_calls() == calls + 2).await;
    assert_eq!(app.admitted("/", 6).await, 5);
}
