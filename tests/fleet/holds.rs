//! Costs that are held in Redis, through a killed instance and a clock that steps.

use std::time::{Duration, UNIX_EPOCH};

use actix_trypema::{ActualCost, Redis, TrypemaLimiter, extract::Global};
use actix_trypema_suite::{RedisServer, TestApp, get, sleep_ms, used, within};
use actix_web::{App, HttpResponse, web};
use futures_util::future::join_all;

use crate::{calendar::Clock, node};

async fn limiter(redis: &RedisServer, limit: &str, estimate: u64) -> TrypemaLimiter {
    let limiter = TrypemaLimiter::builder(Redis::connect(redis.url()).await.unwrap());
    let limiter = limiter.namespace("held").extractor(Global).limit(limit.parse().unwrap());
    limiter.reserve_fn(move |_| estimate).backend_timeout(Duration::from_secs(5)).build().unwrap()
}

/// Its request holds the estimate until the body is dropped, and then costs 10.
async fn costs_ten(cost: ActualCost) -> HttpResponse {
    cost.set(10);
    HttpResponse::Ok().streaming(futures_util::stream::once(async move {
        drop(cost);
        Ok::<_, actix_web::Error>(web::Bytes::new())
    }))
}

async fn app(limiter: &TrypemaLimiter) -> TestApp {
    TestApp::new(App::new().wrap(limiter.clone()).default_service(web::to(costs_ten))).await
}

#[actix_web::test]
async fn a_killed_instances_estimate_stands_and_then_refills() {
    let redis = RedisServer::default();
    let client = limiter(&redis, "1/s burst 100", 100).await.client("").unwrap();
    let killed = node(&redis);
    let (status, _stream) = killed.open("/held", &[]);
    assert_eq!(status, 200);
    drop(killed);
    sleep_ms(1500).await;
    assert_eq!(used(&client).await, 100);
    within(40, "the bucket refills", async || used(&client).await < 100).await;
    assert!(used(&client).await > 90);
}

#[actix_web::test]
async fn a_hold_lasts_for_as_long_as_its_request_runs() {
    let redis = RedisServer::default();
    let bucket = limiter(&redis, "1/s burst 100", 100).await;
    let hour = limiter(&redis, "100/hour", 100).await;
    let apps = [app(&bucket).await, app(&hour).await];
    let running = join_all(apps.iter().map(|app| app.open(get("/")))).await;
    // That is longer than a hold lasts unless it is renewed.
    sleep_ms(34_000).await;
    for (app, limiter) in apps.iter().zip([&bucket, &hour]) {
        assert_eq!(used(&limiter.client("").unwrap()).await, 100);
        assert_eq!(app.get("/").await.retry_after(), Some(1));
    }
    drop(running);
    assert!((9..=10).contains(&used(&bucket.client("").unwrap()).await));
    assert_eq!(used(&hour.client("").unwrap()).await, 10);
}

#[actix_web::test]
async fn holds_on_a_month_are_settled_after_the_clock_steps_back() {
    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs();
    let clock = Clock::at(now());
    let redis = RedisServer::with(&[], &clock.env());
    let limiter = limiter(&redis, "100000/month", 2000).await;
    let app = app(&limiter).await;
    let running = join_all((0..5).map(|_| app.open(get("/")))).await;
    clock.set(now() - 2);
    drop(running);
    assert_eq!(used(&limiter.client("").unwrap()).await, 50);
}
