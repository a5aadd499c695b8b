//! Waiters on a Redis that is far away or down.

use std::time::{Duration, Instant};

use actix_trypema::{Client, Limit, Redis, TrypemaLimiter, extract::Global};
use actix_trypema_suite::{RedisServer, Relay, sleep_ms};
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
