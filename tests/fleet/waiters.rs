//! Waiters on a Redis that is far away or down.

use std::time::{Duration, Instant};

use actix_trypema::{Client, Limit, Redis, TrypemaLimiter, extract::Global};
use actix_trypema_suite::{Fixture, OnRedis, RedisServer, Relay, TestApp, sleep_ms};
use futures_util::future::{join, join_all};

async fn client(url: &str, limit: Limit) -> Client {
    let limiter = TrypemaLimiter::builder(Redis::connect(url).await.unwrap()).namespace("test");
    let limiter = limiter.extractor(Global).limit(limit).backend_timeout(Duration::from_secs(5));
    limiter.build().unwrap().client("").unwrap()
}

#[actix_web::test]
async fn fifteen_thousand_waiters_cost_redis_no_more_than_one_and_are_all_served() {
    let server = RedisServer::default();
    let relay = Relay::to(server.port, Duration::from_millis(20));
    let client = client(&relay.url, Limit::per_hour(15_000)).await;
    client.spend(15_000).await.unwrap();
    let (before, start) = (server.script_calls(), Instant::now());
    let watch = async {
        sleep_ms(2500).await;
        assert!(server.script_calls() - before <= start.elapsed().as_secs() + 1);
        client.reset().await.unwrap();
    };
    let (results, ()) = join(join_all((0..15_000).map(|_| client.wait(1))), watch).await;
    assert!(results.iter().all(|result| result.as_ref().is_ok_and(|it| it.remaining().is_some())));
}

#[actix_web::test]
async fn while_redis_is_down_a_job_is_paced_in_process() {
    let server = RedisServer::default();
    let client = client(&server.url(), Limit::per_hour(3)).await;
    server.kill();
    for remaining in [2, 1, 0] {
        assert_eq!(client.wait(1).await.unwrap().remaining(), Some(remaining));
    }
    assert!(
        actix_web::rt::time::timeout(Duration::from_millis(300), client.wait(1)).await.is_err()
    );
}

#[actix_trypema::rate_limit(namespace = "paced", per_second = 10, burst = 10, max_delay = "20s")]
#[actix_web::get("/")]
async fn paced() -> &'static str {
    ""
}

#[actix_web::test]
async fn a_queue_is_paced_in_process_while_redis_stalls() {
    let fixture = OnRedis::default();
    let app = TestApp::with(&fixture.registry().await, paced).await;
    let (start, served) = (Instant::now(), std::cell::Cell::new(0.0));
    let requests = join_all((0..190).map(async |_| {
        assert_eq!(app.get("/").await.status, 200);
        served.set(served.get() + 1.0);
    }));
    let stall = async {
        sleep_ms(300).await;
        fixture.pause();
        sleep_ms(1500).await;
        fixture.resume();
    };
    futures_util::future::select(Box::pin(requests), Box::pin(stall)).await;
    // The bucket in this process starts full, as the one in Redis did.
    assert!(
        (15.0..=21.0 + 10.0 * start.elapsed().as_secs_f64()).contains(&served.get()),
        "{served:?}"
    );
}
