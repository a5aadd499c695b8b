//! A request that has Redis to itself goes over its worker's own connection.

use std::time::Duration;

use actix_trypema::{BackendErrorPolicy, Limit, Redis, TrypemaLimiter, extract::PeerIp};
use actix_trypema_suite::{RedisServer, TestApp, within};

fn connections_that_decided(server: &RedisServer) -> usize {
    server.run::<String>("CLIENT LIST").matches("cmd=evalsha").count()
}

/// An app with 100,000 a day, and how many of those it has used, once its worker is connected.
async fn connected(server: &RedisServer) -> (TestApp, u64) {
    let limiter = TrypemaLimiter::builder(Redis::connect(server.url()).await.unwrap())
        .namespace("lone")
        .extractor(PeerIp::default())
        .limit(Limit::per_day(100_000))
        .remaining_header(true)
        .on_backend_error(BackendErrorPolicy::FailClosed);
    let (app, mut used) = (TestApp::behind(&limiter.build().unwrap()).await, 0);
    within(5, "a second connection decides", async || {
        used += app.at_once("/", 2).await.len() as u64;
        connections_that_decided(server) == 2
    })
    .await;
    (app, used)
}

#[actix_web::test]
async fn both_connections_share_one_count_and_close_with_the_backend() {
    let server = RedisServer::default();
    let before = server.stat("connected_clients");
    let (app, used) = connected(&server).await;
    assert_eq!(app.get("/").await.number("x-ratelimit-remaining"), Some(100_000 - used - 1));
    assert_eq!(server.stat("connected_clients"), before + 2);
    drop(app);
    within(5, "both close", async || server.stat("connected_clients") == before).await;
}

#[actix_web::test]
async fn handlers_that_hold_the_worker_up_are_not_an_outage() {
    let server = RedisServer::default();
    let (app, _) = connected(&server).await;
    // The worker is busy from when the request is queued until past its timeout. Redis is then slow.
    let hold_up = async {
        std::thread::sleep(Duration::from_millis(300));
        server.run::<()>("CLIENT PAUSE 20");
    };
    let (reply, ()) = futures_util::future::join(app.get("/"), hold_up).await;
    assert_eq!(reply.status, 200);
    // A real stall is still noticed.
    server.pause();
    assert_eq!(app.get("/").await.status, 503);
}

#[actix_web::test]
async fn spending_works_while_its_caller_blocks_the_worker() {
    let server = RedisServer::default();
    let limiter = crate::cluster::limiter(Redis::connect(server.url()).await.unwrap(), 999, 100);
    let client = limiter.client("192.0.2.1").unwrap();
    within(5, "the worker's connection is used", async || {
        futures_util::future::try_join(client.spend(1), client.spend(1)).await.unwrap();
        connections_that_decided(&server) == 2
    })
    .await;
    for _ in 0..20 {
        futures_executor::block_on(client.spend(1)).unwrap();
    }
}
