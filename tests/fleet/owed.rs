//! Settlements, refunds and freed slots reach a Redis that refuses them for a while.

use std::time::Duration;

use actix_trypema::{
    ActualCost, Backend, Hybrid, Redis, TrypemaLimiter, TrypemaLimiterBuilder, extract::Global,
};
use actix_trypema_suite::{
    Logs, RedisServer, Relay, TestApp, free_port, get, sleep_ms, used, within,
};
use actix_web::{App, HttpResponse, web};
use futures_util::future::join_all;

use crate::sentinel::hosts;

/// Starts an outage, and returns the command that ends it if it does not end by itself.
type Outage = fn(&RedisServer) -> Option<&'static str>;

const OUTAGES: [Outage; 4] = [
    loading,
    |redis| {
        redis.run::<()>(&format!("REPLICAOF 127.0.0.1 {}", free_port()));
        Some("REPLICAOF NO ONE")
    },
    |redis| {
        redis.keep_busy();
        Some("SCRIPT KILL")
    },
    |redis| {
        redis.run::<()>("CONFIG SET maxmemory 1");
        Some("CONFIG SET maxmemory 0")
    },
];

fn loading(redis: &RedisServer) -> Option<&'static str> {
    redis.restart_with_data(Duration::from_secs(1));
    None
}

pub fn builder<B: Backend>(backend: B, namespace: &str, limit: &str) -> TrypemaLimiterBuilder<B> {
    let limiter = TrypemaLimiter::builder(backend).namespace(namespace).extractor(Global);
    limiter.limit(limit.parse().unwrap()).backend_timeout(Duration::from_secs(5))
}

async fn monthly(url: &str, namespace: &str, estimate: u64) -> TrypemaLimiter {
    let limiter = builder(Redis::connect(url).await.unwrap(), namespace, "1000000/month");
    limiter.reserve_fn(move |_| estimate).build().unwrap()
}

/// Each of the responses holds its estimate until it is dropped, and then has that cost.
pub async fn running(limiter: &TrypemaLimiter, requests: usize, actual: u64) -> Vec<HttpResponse> {
    let handler = move |cost: ActualCost| async move {
        cost.set(actual);
        HttpResponse::Ok().streaming(futures_util::stream::once(async move {
            drop(cost);
            Ok::<_, actix_web::Error>(web::Bytes::new())
        }))
    };
    let app =
        TestApp::new(App::new().wrap(limiter.clone()).default_service(web::to(handler))).await;
    join_all((0..requests).map(|_| app.open(get("/")))).await
}

pub async fn comes_to(limiter: &TrypemaLimiter, expected: u64) {
    let client = limiter.client("").unwrap();
    let is_there = async || client.usage().await.is_ok_and(|it| it.windows[0].used == expected);
    within(10, "all that is owed arrives", is_there).await;
    sleep_ms(300).await;
    assert_eq!(used(&client).await, expected);
}

fn losses(logs: &Logs, namespace: &str) -> usize {
    let is_loss = |line: &&String| line.contains("may be lost") && line.contains(namespace);
    logs.lines().iter().filter(is_loss).count()
}

#[actix_web::test]
async fn settlements_arrive_once_redis_takes_writes_again() {
    for outage in OUTAGES {
        let redis = RedisServer::default();
        let less = monthly(&redis.url(), "less", 2000).await;
        let more = monthly(&redis.url(), "more", 10).await;
        let responses = [running(&less, 50, 10).await, running(&more, 50, 2000).await];
        let end = outage(&redis);
        drop(responses);
        sleep_ms(500).await;
        end.inspect(|command| redis.run::<()>(command));
        comes_to(&less, 500).await;
        comes_to(&more, 100_000).await;
    }
}

#[actix_web::test]
async fn a_freed_slot_and_a_refunded_lease_arrive_once_redis_has_loaded() {
    let redis = RedisServer::default();
    let slots = builder(Redis::connect(redis.url()).await.unwrap(), "slots", "1 at once");
    let slots = TestApp::behind(&slots.build().unwrap()).await;
    let leases = builder(Hybrid::connect(redis.url()).await.unwrap(), "leases", "1000000/hour");
    let leases = leases.build().unwrap();
    let stream = async || {
        HttpResponse::Ok().streaming(futures_util::stream::pending::<actix_web::Result<_>>())
    };
    let holder = builder(Redis::connect(redis.url()).await.unwrap(), "slots", "1 at once");
    let holder = App::new().wrap(holder.build().unwrap()).default_service(web::to(stream));
    let response = TestApp::new(holder).await.open(get("/")).await;
    assert_eq!(slots.get("/").await.status, 429);
    assert_eq!(TestApp::behind(&leases).await.admitted("/", 300).await, 300);

    loading(&redis);
    drop(response);
    comes_to(&leases, 300).await;
    assert_eq!(slots.get("/").await.status, 200);
}

#[actix_web::test]
async fn a_settlement_whose_fate_is_unknown_is_logged_and_never_sent_twice() {
    let (logs, redis) = (Logs::capture(), RedisServer::default());
    let relay = Relay::to(redis.port, Duration::ZERO);
    let limiter = monthly(&relay.url, "unknown-fate", 10).await;
    let responses = running(&limiter, 1, 2000).await;
    let (calls, held) = (redis.script_calls(), relay.hold_answers());
    drop(responses);
    within(5, "it is applied", async || redis.script_calls() > calls).await;
    relay.cut();
    drop(held);
    comes_to(&limiter, 2000).await;
    assert_eq!(losses(&logs, "unknown-fate"), 1);
    assert!(logs.lines().iter().any(|line| line.contains("charged=10 cost=2000")));
}

#[actix_web::test]
async fn what_is_still_owed_at_shutdown_is_logged() {
    let (logs, redis) = (Logs::capture(), RedisServer::default());
    let limiter = monthly(&redis.url(), "at-shutdown", 10).await;
    let responses = running(&limiter, 3, 2000).await;
    redis.kill();
    sleep_ms(100).await;
    drop((responses, limiter));
    within(2, "they are logged", async || losses(&logs, "at-shutdown") == 3).await;
}

#[actix_web::test]
async fn a_planned_failover_loses_no_settlement_unseen() {
    let primary = RedisServer::default();
    let replica = primary.replica().await;
    let sentinels = primary.sentinels().await;
    let url = format!("redis+sentinel://{}/service", hosts(&sentinels));
    let (logs, limiter) = (Logs::capture(), monthly(&url, "planned", 2000).await);
    let responses = running(&limiter, 100, 10).await;
    sleep_ms(500).await;

    let fails_over = async || sentinels[2].try_run::<()>("SENTINEL FAILOVER service").is_ok();
    within(20, "the failover starts", fails_over).await;
    for response in responses {
        drop(response);
        sleep_ms(20).await;
    }
    within(20, "the replica takes the calls", async || replica.script_calls() > 0).await;
    sleep_ms(500).await;
    let lost = (used(&limiter.client("").unwrap()).await - 1000) / 1990;
    let logged = losses(&logs, "planned") as u64;
    assert!(lost <= logged && logged <= 25, "{lost} were lost, and {logged} logged");
    println!("{lost} were lost, and {logged} logged");
}
