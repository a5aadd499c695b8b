//! Several instances on one store.

use std::time::Duration;

use actix_trypema::{
    Redis, TrypemaLimiter,
    extract::PeerIp,
    redis::{Client, aio::ConnectionManager},
    trypema::{RateLimit, WindowSize, redis::RedisKey},
};
use actix_trypema_suite::{
    Fixture, OnRedis, RedisServer, TestApp, on_redis, per_minute, sleep_ms, within,
};

use crate::node;

on_redis!(
    a_redeploy_applies_its_limit_to_live_clients,
    a_block_holds_on_every_instance,
    overrides_and_resets_reach_every_instance,
);
actix_trypema_suite::on_databases!(
    a_redeploy_applies_its_limit_to_live_clients,
    a_block_holds_on_every_instance,
    overrides_and_resets_reach_every_instance
);

#[test]
fn two_processes_admit_exactly_the_limit_between_them() {
    let redis = RedisServer::default();
    let nodes = [node(&redis), node(&redis)];
    let admitted: usize = std::thread::scope(|scope| {
        let hit = |node: &actix_trypema_suite::Server| {
            (0..50).filter(|_| node.get("/exact", &[("client", "a")]).status() == 200).count()
        };
        let threads: Vec<_> =
            nodes.iter().cycle().take(8).map(|node| scope.spawn(move || hit(node))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert_eq!(admitted, 100);
}

async fn instance(fixture: &impl Fixture, limit: u64) -> (TrypemaLimiter, TestApp) {
    let limiter = fixture.limiter(60).await.rate(per_minute(limit)).build().unwrap();
    (limiter.clone(), TestApp::behind(&limiter).await)
}

async fn a_redeploy_applies_its_limit_to_live_clients(fixture: impl Fixture) {
    for (limit, requests, admitted) in [(100, 50, 50), (10, 5, 0), (60, 20, 10), (100, 50, 40)] {
        let (_, app) = instance(&fixture, limit).await;
        assert_eq!(app.admitted("/", requests).await, admitted, "limit {limit}");
    }
}

#[actix_web::test]
async fn instances_with_different_limits_each_enforce_their_own() {
    let fixture = OnRedis::default();
    let (old, new) = (instance(&fixture, 100).await.1, instance(&fixture, 4).await.1);
    for (app, status) in
        [(&new, 200), (&old, 200), (&new, 200), (&old, 200), (&new, 429), (&old, 200)]
    {
        assert_eq!(app.get("/").await.status, status);
    }
}

#[actix_web::test]
async fn prefixes_namespaces_and_windows_never_disturb_each_other() {
    let fixture = OnRedis::default();
    for (prefix, namespace, window) in
        [("a", "n", 60), ("b", "n", 60), ("a", "m", 60), ("a", "n", 120)]
    {
        let prefix = RedisKey::new_or_panic(prefix.into());
        let backend = fixture.configured(window, |builder| builder.prefix(prefix)).await;
        let limiter =
            TrypemaLimiter::builder(backend).namespace(namespace).extractor(PeerIp::default());
        let limiter = limiter.rate(RateLimit::per_second_or_panic(2.0 / window as f64));
        assert_eq!(TestApp::behind(&limiter.build().unwrap()).await.admitted("/", 3).await, 2);
    }
}

async fn a_block_holds_on_every_instance(fixture: impl Fixture) {
    let instance = async || {
        let limiter = fixture.limiter(1).await.rate(RateLimit::per_second_or_panic(1.0));
        let limiter = limiter.block_for(Duration::from_secs(60)).build().unwrap();
        (limiter.client("203.0.113.7").unwrap(), TestApp::behind(&limiter).await)
    };
    let ((_, first), (client, second)) = (instance().await, instance().await);
    assert_eq!(first.statuses("/", 2).await, [200, 429]);
    sleep_ms(1100).await;
    assert_eq!(second.get("/").await.retry_after(), Some(59));
    assert_eq!(client.usage().await.unwrap().windows[0].used, 0);
}

async fn overrides_and_resets_reach_every_instance(fixture: impl Fixture) {
    let ((admin, _), (_, other)) = (instance(&fixture, 2).await, instance(&fixture, 2).await);
    let client = admin.client("203.0.113.7").unwrap();
    assert_eq!(other.admitted("/", 3).await, 2);

    client.reset().await.unwrap();
    client.set_limit(WindowSize::minutes_or_panic(1), 6).await.unwrap();
    within(2, "the change arrives", async || other.get("/").await.limit() == Some(6)).await;
    assert_eq!(other.admitted("/", 9).await, 5);
    let (_, restarted) = instance(&fixture, 2).await;
    assert_eq!(restarted.get("/").await.limit(), Some(6));

    client.clear_limit().await.unwrap();
    within(2, "the change arrives", async || other.get("/").await.limit() == Some(2)).await;
}

#[actix_web::test]
async fn the_first_request_on_a_connection_of_ones_own_sees_the_override() {
    let fixture = OnRedis::default();
    let window = WindowSize::minutes_or_panic(1);
    let client = instance(&fixture, 2).await.0.client("203.0.113.7").unwrap();
    client.set_limit(window, 6).await.unwrap();

    let connection = ConnectionManager::new(Client::open(fixture.url()).unwrap()).await.unwrap();
    let limiter = TrypemaLimiter::builder(Redis::new(connection, window).unwrap());
    let limiter = limiter.namespace("test").extractor(PeerIp::default()).rate(per_minute(2));
    assert_eq!(TestApp::behind(&limiter.build().unwrap()).await.get("/").await.limit(), Some(6));
}
