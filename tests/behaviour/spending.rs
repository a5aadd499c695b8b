//! `Client::spend` and `Client::wait`.

use std::time::{Duration, Instant};

use actix_trypema::{
    Refused, Registry, Strategy, rate_limit,
    trypema::{RateLimit, WindowSize},
};
use actix_trypema_suite::{
    Fixture, OnLocal, TestApp, on_every_backend, per_minute, sleep_ms, used,
};
use actix_web::{App, HttpResponse, get, rt::time::timeout, web};

on_every_backend!(
    spending_shares_its_budget_with_requests,
    a_refusal_is_the_usual_response,
    blocks_and_overrides_apply,
    waiting_paces_a_job_on_any_executor,
    waiting_fails_at_once_where_no_wait_would_help,
    a_cancelled_wait_has_spent_nothing,
);

#[rate_limit(namespace = "spent", per_minute = 5, per_hour = 50, count = failures, block_for = "2h", backend_timeout = "5s")]
#[get("/")]
async fn failing() -> HttpResponse {
    HttpResponse::Forbidden().finish()
}

async fn spending_shares_its_budget_with_requests(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let (app, client) =
        (TestApp::with(&registry, failing).await, registry.client("spent", "203.0.113.7").unwrap());
    assert_eq!(app.get("/").await.status, 403);
    assert_eq!(client.spend(3).await.unwrap().remaining(), Some(1));
    assert_eq!(client.spend(0).await.unwrap().remaining(), None);
    assert_eq!(app.statuses("/", 2).await, [403, 429]);
}

async fn a_refusal_is_the_usual_response(fixture: impl Fixture) {
    let limiter = fixture.limiter(60).await.rate(per_minute(1)).build().unwrap();
    let client = limiter.client("192.0.2.1").unwrap();
    let handler = move || {
        let client = client.clone();
        async move { client.spend(1).await.map(|_| "") }
    };
    let outer = OnLocal.limiter(60).await.rate(per_minute(9)).build().unwrap();
    let app = TestApp::new(App::new().wrap(outer).default_service(web::to(handler))).await;
    assert_eq!(app.get("/").await.status, 200);
    let reply = app.get("/").await;
    assert_eq!((reply.status, reply.limit(), reply.retry_after()), (429, Some(1), Some(60)));
    assert_eq!(reply.body, "Too many requests, retry in 60s");
}

async fn blocks_and_overrides_apply(fixture: impl Fixture) {
    let client = fixture.registry().await.client("spent", "203.0.113.7").unwrap();
    client.set_limit(WindowSize::minutes_or_panic(1), 8).await.unwrap();
    assert_eq!(client.spend(7).await.unwrap().remaining(), Some(1));
    for cost in [2, 1] {
        let refused = client.spend(cost).await.unwrap_err();
        assert!(refused.is_limited() && refused.retry_after() > Some(Duration::from_secs(7100)));
    }
}

async fn waiting_paces_a_job_on_any_executor(fixture: impl Fixture) {
    for strategy in [Strategy::Absolute, Strategy::Suppressed] {
        let limiter = fixture.limiter(1).await.rate(RateLimit::per_second_or_panic(3.0));
        let client = limiter.strategy(strategy).build().unwrap().client("192.0.2.1").unwrap();
        let job = async move {
            let start = Instant::now();
            for _ in 0..4 {
                client.wait(1).await?;
            }
            Ok::<_, Refused>(start.elapsed())
        };
        let elapsed = std::thread::spawn(|| futures_executor::block_on(job)).join().unwrap();
        assert!(elapsed.unwrap() >= Duration::from_millis(990));
    }
}

async fn waiting_fails_at_once_where_no_wait_would_help(fixture: impl Fixture) {
    let client = fixture.registry().await.client("spent", "203.0.113.7").unwrap();
    assert_eq!(client.wait(6).await.unwrap_err().retry_after(), None);
    client.set_limit(WindowSize::hours_or_panic(1), 0).await.unwrap();
    assert!(client.wait(1).await.unwrap_err().is_limited());
}

async fn a_cancelled_wait_has_spent_nothing(fixture: impl Fixture) {
    let limiter = fixture.limiter(1).await.rate(RateLimit::per_second_or_panic(2.0));
    let client = limiter.build().unwrap().client("192.0.2.1").unwrap();
    client.spend(2).await.unwrap();
    assert!(timeout(Duration::from_millis(300), client.wait(1)).await.is_err());
    sleep_ms(900).await;
    assert_eq!(used(&client).await, 0);
}

#[actix_web::test]
async fn what_would_bypass_a_request_bypasses_spending() {
    let allowed = OnLocal.limiter(60).await.rate(per_minute(1)).allow_keys(["192.0.2.1"]);
    let disabled = Registry::builder().enabled(false).build().unwrap();
    for client in
        [allowed.build().unwrap().client("192.0.2.1"), disabled.client("spent", "192.0.2.1")]
    {
        assert_eq!(client.unwrap().spend(99).await.unwrap().remaining(), None);
    }
}

#[cfg(feature = "redis")]
#[actix_web::test]
async fn the_failure_policy_applies() {
    use actix_trypema::{BackendErrorPolicy, Local};
    use actix_web::ResponseError;

    let fixture = actix_trypema_suite::OnRedis::default();
    fixture.kill();
    let client = async |policy| {
        let limiter = fixture.limiter(60).await.rate(per_minute(3)).on_backend_error(policy);
        limiter.build().unwrap().client("192.0.2.1").unwrap()
    };
    let open = client(BackendErrorPolicy::FailOpen).await;
    assert_eq!(open.spend(1).await.unwrap().remaining(), None);
    assert!(open.spend(4).await.unwrap_err().is_limited());
    let fallback = client(BackendErrorPolicy::Fallback(Local::default())).await;
    assert_eq!(fallback.spend(1).await.unwrap().remaining(), Some(2));
    let refused = client(BackendErrorPolicy::FailClosed).await.wait(1).await.unwrap_err();
    assert!(refused.backend_failure().is_some() && !refused.is_limited());
    assert_eq!(refused.error_response().status(), 503);
}
