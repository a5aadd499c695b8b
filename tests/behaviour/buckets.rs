//! Token buckets.

use std::{num::NonZero, time::Duration};

use actix_trypema::{
    ActualCost, HeaderMode, Limit, Local, Registry, TestClock, rate_limit, trypema::WindowSize,
};
use actix_trypema_suite::{Fixture, TestApp, get, on_every_backend, on_every_clock, used};
use actix_web::{get, web};
use futures_util::future::join_all;
use governor::clock::{Clock, FakeRelativeClock};
use proptest::{collection::vec, prelude::*};

on_every_backend!(
    a_bucket_starts_full_and_advertises_its_size,
    parallel_requests_never_overshoot_a_bucket,
    a_reservation_holds_tokens_and_takes_only_its_true_cost,
    an_override_is_both_the_size_and_the_refill,
);
on_every_clock!(
    a_bucket_refills_steadily_and_tells_the_true_wait,
    a_faster_refill_keeps_the_tokens_missing
);

#[actix_web::test]
async fn it_decides_as_the_governor_crate_does() {
    let pause = prop_oneof![Just(0), 0..3000_u64, 0..400_000_000_u64, 0..9_000_000_000_u64];
    let history = (1..2000_u32, 1..60_u32, vec((pause, 1..9_u32), 200));
    for (rate, burst, steps) in crate::samples(history, 200) {
        let (ours, theirs) = (TestClock::new(), FakeRelativeClock::default());
        let registry = Registry::builder().backend("default", Local::with_clock(ours.clone()));
        let registry = registry.limit("bucket", Limit::per_minute(rate.into()).burst(burst.into()));
        let client = registry.build().unwrap().client("bucket", "alice").unwrap();
        let quota = governor::Quota::per_minute(NonZero::new(rate).unwrap());
        let quota = quota.allow_burst(NonZero::new(burst).unwrap());
        let governor = governor::RateLimiter::direct_with_clock(quota, theirs.clone());
        for (step, (pause, cost)) in steps.into_iter().enumerate() {
            ours.advance(Duration::from_nanos(pause));
            theirs.advance(Duration::from_nanos(pause));
            let expected = match governor.check_n(NonZero::new(cost).unwrap()) {
                Ok(result) => result.map_err(|it| Some(it.wait_time_from(theirs.now()))),
                Err(_) => Err(None),
            };
            let found = client.spend(cost.into()).await.map(drop).map_err(|it| it.retry_after());
            assert_eq!(found, expected, "{rate}/minute burst {burst}, step {step}");
        }
    }
}

#[rate_limit(
    namespace = "bucket-size",
    per_hour = 6,
    burst = 10,
    per_day = 12,
    remaining_header = true,
    backend_timeout = "5s"
)]
#[get("/")]
async fn bursting() -> &'static str {
    ""
}

async fn a_bucket_starts_full_and_advertises_its_size(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, bursting).await;
    for remaining in (0..10).rev() {
        let reply = app.get("/").await;
        assert_eq!(
            (reply.limit(), reply.number("x-ratelimit-remaining")),
            (Some(10), Some(remaining))
        );
    }
    assert!((595..=600).contains(&app.get("/").await.retry_after().unwrap()));
    let usage = registry.client("bucket-size", "203.0.113.7").unwrap().usage().await.unwrap();
    let [bucket, day] = [0, 1]
        .map(|it| (usage.windows[it].used, usage.windows[it].limit, usage.windows[it].refill));
    assert_eq!([bucket, day], [(10, Some(10), Some(6)), (10, Some(12), None)]);

    let limiter = fixture.limiter(60).await.limit("300/minute burst 50".parse().unwrap());
    let reply =
        TestApp::behind(&limiter.headers(HeaderMode::Ietf).build().unwrap()).await.get("/").await;
    assert_eq!(reply.header("ratelimit-policy"), Some("\"test\";q=50;w=10"));
}

async fn parallel_requests_never_overshoot_a_bucket(fixture: impl Fixture) {
    // A seventh of a day is no whole number of microseconds.
    let limiter = fixture.limiter(60).await.limit(Limit::per_day(7).burst(3000)).build().unwrap();
    let app = TestApp::behind(&limiter).await;
    let mut admitted = app.admitted("/", 500).await;
    for _ in 0..30 {
        admitted += app.at_once("/", 100).await.iter().filter(|&&status| status == 200).count();
    }
    assert_eq!(admitted, 3000);
}

async fn a_bucket_refills_steadily_and_tells_the_true_wait(fixture: impl Fixture) {
    let limiter = fixture.limiter(60).await.limit("60/minute burst 3".parse().unwrap());
    let client = limiter.build().unwrap().client("192.0.2.1").unwrap();
    assert_eq!(client.spend(4).await.unwrap_err().retry_after(), None);
    client.spend(3).await.unwrap();
    let wait = client.spend(2).await.unwrap_err().retry_after().unwrap();
    assert!((1500..=2000).contains(&wait.as_millis()), "{wait:?}");
    fixture.pass(wait).await;
    assert_eq!(client.spend(2).await.unwrap().remaining(), Some(0));
}

async fn a_faster_refill_keeps_the_tokens_missing(fixture: impl Fixture) {
    let client = fixture.limiter(60).await.limit(Limit::per_hour(1)).build().unwrap();
    let client = client.client("192.0.2.1").unwrap();
    client.with_limit(Limit::per_hour(10).burst(10)).spend(10).await.unwrap();
    let upgraded = client.with_limit(Limit::per_hour(3600).burst(12));
    assert_eq!(upgraded.spend(2).await.unwrap().remaining(), Some(0));
    fixture.pass(upgraded.spend(1).await.unwrap_err().retry_after().unwrap()).await;
    assert_eq!(upgraded.spend(1).await.unwrap().remaining(), Some(0));
}

#[rate_limit(namespace = "bucket-held", per_day = 100, burst = 100, cost = reserve(30), backend_timeout = "5s")]
#[get("/{cost}")]
async fn reserving(path: web::Path<u64>, cost: ActualCost) -> actix_web::HttpResponse {
    actix_web::HttpResponse::Ok().streaming(futures_util::stream::once(async move {
        cost.set(*path);
        Ok::<_, actix_web::Error>(web::Bytes::new())
    }))
}

async fn a_reservation_holds_tokens_and_takes_only_its_true_cost(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let (app, client) = (
        TestApp::with(&registry, reserving).await,
        registry.client("bucket-held", "203.0.113.7").unwrap(),
    );
    let open = join_all((0..3).map(|_| app.open(get("/5")))).await;
    assert_eq!((app.get("/5").await.retry_after(), used(&client).await), (Some(1), 90));
    join_all(open.into_iter().map(|it| actix_web::body::to_bytes(it.into_body()))).await;
    assert_eq!(used(&client).await, 15);
    assert_eq!((app.get("/185").await.status, used(&client).await), (200, 200));
    // 130 tokens must refill, at 864 seconds each.
    assert!((112_300..=112_320).contains(&app.get("/1").await.retry_after().unwrap()));
}

async fn an_override_is_both_the_size_and_the_refill(fixture: impl Fixture) {
    let limiter = fixture.limiter(60).await.limit(Limit::per_hour(2).burst(3)).build().unwrap();
    let (app, client) = (TestApp::behind(&limiter).await, limiter.client("203.0.113.7").unwrap());
    assert_eq!(app.admitted("/", 9).await, 3);
    client.set_limit(WindowSize::hours_or_panic(1), 10).await.unwrap();
    assert_eq!(app.admitted("/", 9).await, 7);
    let reply = app.get("/").await;
    assert!(reply.limit() == Some(10) && (355..=360).contains(&reply.retry_after().unwrap()));
    client.reset().await.unwrap();
    assert_eq!(app.admitted("/", 12).await, 10);
}
