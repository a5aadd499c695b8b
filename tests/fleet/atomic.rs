//! Each decision is one step in Redis, whatever else is in flight.

use std::time::Duration;

use actix_trypema::{
    BackendErrorPolicy, Strategy, rate_limit,
    trypema::{HardLimitFactor, RateLimit, RateLimiterBuilder, WindowSize},
};
use actix_trypema_suite::{
    Fixture, OnLocal, OnRedis, TestApp, address, from, get, on_redis, per_minute, used,
};
use actix_web::{get, web};
use futures_util::future::{join, join_all};

use crate::Shared;

on_redis!(
    parallel_requests_are_each_held_to_their_own_limit,
    a_refusal_by_one_window_never_touches_another,
    an_override_costs_the_same_however_many_there_are,
    numbers_that_lua_would_print_with_an_exponent_are_counted,
);

#[rate_limit(namespace = "own", per_minute = arg(path.0), per_day = arg(path.1), cost = arg(path.2), backend_timeout = "5s")]
#[get("/{minute}/{day}/{cost}")]
async fn computed(path: web::Path<(u64, u64, u64)>) -> &'static str {
    ""
}

async fn two_instances(fixture: &impl Shared) -> [TestApp; 2] {
    let instance = async || TestApp::with(&fixture.registry().await, computed).await;
    [instance().await, instance().await]
}

async fn parallel_requests_are_each_held_to_their_own_limit(fixture: impl Shared) {
    let [first, second] = two_instances(&fixture).await;
    assert_eq!(first.admitted("/5/999999/1", 5).await, 5);
    for round in 0..50 {
        // Each has another limit, so that none is refused from memory.
        let low = (1..=5).map(|limit| format!("/{limit}/{}/1", 900_000 + round));
        let low = join_all(low.cycle().take(20).map(async |path| first.get(&path).await.status));
        let (low, high) = join(low, second.at_once("/99999/999999/1", 20)).await;
        assert_eq!((low, high), (vec![429; 20], vec![200; 20]));
    }
}

async fn a_refusal_by_one_window_never_touches_another(fixture: impl Shared) {
    let [first, second] = two_instances(&fixture).await;
    let race = async |client| {
        let send = async |app: &TestApp, path| app.send(from(&address(client), path)).await.status;
        assert_eq!(send(&first, "/4/99/1").await, 200);
        join(send(&first, "/4/3/3"), send(&second, "/4/99/3")).await
    };
    assert_eq!(join_all((0..200).map(race)).await, [(429, 200); 200]);
}

async fn an_override_costs_the_same_however_many_there_are(fixture: impl Shared) {
    let instance = async || fixture.limiter(60).await.rate(per_minute(2)).build().unwrap();
    let (admin, other) = (instance().await, TestApp::behind(&instance().await).await);
    let set = async |client| {
        let client = admin.client(&address(client)).unwrap();
        client.set_limit(WindowSize::minutes_or_panic(1), 7).await.unwrap();
    };
    let mut traffic = Vec::new();
    for (first, count) in [(0, 10), (1000, 100_000)] {
        for chunk in (first..first + count).step_by(1000) {
            join_all((chunk..(first + count).min(chunk + 1000)).map(set)).await;
        }
        let before = fixture.stat("total_net_output_bytes");
        for client in first..first + 10 {
            set(client).await;
            assert_eq!(other.send(from(&address(client), "/")).await.limit(), Some(7));
        }
        traffic.push(fixture.stat("total_net_output_bytes") - before);
    }
    assert!(traffic[1] < traffic[0] + 1000, "{traffic:?}");
}

async fn numbers_that_lua_would_print_with_an_exponent_are_counted(fixture: impl Shared) {
    // The key lives for 100,000,000 ms.
    let limiter = (fixture.limiter(100_000).await.rate(RateLimit::per_second_or_panic(2000.0)))
        .cost_fn(|_| 100_000_000)
        .on_backend_error(BackendErrorPolicy::FailClosed);
    let limiter = limiter.build().unwrap();
    assert_eq!(TestApp::behind(&limiter).await.statuses("/", 3).await, [200, 200, 429]);
    assert_eq!(used(&limiter.client("203.0.113.7").unwrap()).await, 200_000_000);
}

#[rate_limit(
    namespace = "full",
    per_second = 50,
    per_minute = 3,
    per_day = 9,
    block_for = "1h",
    remaining_header = true
)]
#[get("/")]
async fn full() -> &'static str {
    ""
}

#[actix_web::test]
async fn windows_a_block_an_override_and_the_wait_take_one_call() {
    let fixture = OnRedis::default();
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, full).await;
    let client = registry.client("full", "203.0.113.7").unwrap();
    client.set_limit(WindowSize::minutes_or_panic(1), 2).await.unwrap();
    let calls = fixture.script_calls();
    for remaining in [1, 0] {
        assert_eq!(app.get("/").await.number("x-ratelimit-remaining"), Some(remaining));
    }
    assert_eq!(app.get("/").await.retry_after(), Some(3600));
    assert_eq!((fixture.script_calls() - calls, fixture.keys().len()), (3, 1));
}

#[actix_web::test]
async fn shedding_is_as_on_local() {
    /// For each third of a burst of three times the limit: what was admitted, and the last factor.
    async fn burst(fixture: impl Fixture) -> Vec<(usize, f64)> {
        let backend = fixture.configured(2, |builder| {
            let period = actix_trypema::trypema::SuppressionFactorCachePeriod::seconds_or_panic(9);
            builder
                .hard_limit_factor(HardLimitFactor::new_or_panic(4.0))
                .suppression_factor_cache_period(period)
        });
        let limiter = actix_trypema::TrypemaLimiter::builder(backend.await)
            .namespace("shed")
            .extractor(actix_trypema::extract::PeerIp::default())
            .strategy(Strategy::Suppressed)
            .backend_timeout(Duration::from_secs(5))
            .rate(RateLimit::per_second_or_panic(150.0));
        let app = TestApp::behind(&limiter.build().unwrap()).await;
        let mut parts = Vec::new();
        for _ in 0..3 {
            let replies = join_all((0..300).map(|_| app.send(get("/")))).await;
            let factor = replies[299].header("x-ratelimit-suppression").unwrap().parse().unwrap();
            parts.push((replies.iter().filter(|reply| reply.status == 200).count(), factor));
        }
        parts
    }
    let (local, redis) = (burst(OnLocal).await, burst(OnRedis::default()).await);
    assert_eq!((local[0], redis[0]), ((300, 0.0), (300, 0.0)));
    for (local, redis) in local.iter().zip(&redis).skip(1) {
        assert_eq!((local.1, redis.1), (0.5, 0.5));
        // Five standard deviations.
        assert!(
            [local.0, redis.0].iter().all(|count| (107..=193).contains(count)),
            "{local:?} {redis:?}"
        );
    }
}
