//! What is particular to `Hybrid`.

use std::{
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use actix_trypema::{
    BackendErrorPolicy, Hybrid, TrypemaLimiter, TrypemaLimiterBuilder, derived_key,
    extract::PeerIp,
    trypema::{RateLimit, hybrid::SyncInterval},
};
use actix_trypema_suite::{Fixture, OnHybrid, OnRedis, RedisServer, TestApp, per_minute, sleep_ms};
use actix_web::rt::time::sleep_until;
use futures_util::{FutureExt, future::join_all};

fn stored(server: &RedisServer, key: &str) -> u64 {
    server.run::<Option<u64>>(&format!("GET actix-trypema.v1.60s:{key}:absolute:t")).unwrap_or(0)
}

fn recorded(server: &RedisServer) -> u64 {
    stored(server, "test_203.0.113.7")
}

fn limiter(backend: Hybrid, limit: u64) -> TrypemaLimiterBuilder<Hybrid> {
    TrypemaLimiter::builder(backend)
        .namespace("test")
        .extractor(PeerIp::default())
        .rate(per_minute(limit))
}

async fn never_syncing(fixture: &OnHybrid) -> Hybrid {
    fixture.configured(60, |builder| builder.sync_interval(SyncInterval::hours_or_panic(1))).await
}

#[actix_web::test]
async fn most_requests_are_decided_without_awaiting() {
    let fixture = OnHybrid::default();
    let app = TestApp::behind(&limiter(fixture.backend(60).await, 1000).build().unwrap()).await;
    let mut awaited = 0;
    for _ in 0..1000 {
        let mut reply = Box::pin(app.get("/"));
        let reply = match (&mut reply).now_or_never() {
            Some(reply) => reply,
            None => {
                awaited += 1;
                reply.await
            }
        };
        assert_eq!(reply.status, 200);
    }
    assert!(awaited <= 20, "{awaited}");
    assert_eq!((app.get("/").await.status, recorded(&fixture)), (429, 1000));
}

#[actix_web::test]
async fn a_steady_client_just_over_its_limit_gets_what_redis_admits() {
    async fn admitted(fixture: impl Fixture) -> usize {
        let limiter = fixture.limiter(1).await.rate(RateLimit::per_second_or_panic(20.0));
        let app = TestApp::behind(&limiter.build().unwrap()).await;
        let (start, mut admitted) = (Instant::now(), 0);
        for request in 0..110 {
            sleep_until((start + Duration::from_secs(1) * request / 22).into()).await;
            admitted += app.admitted("/", 1).await;
        }
        admitted
    }
    let (redis, hybrid) =
        futures_util::join!(admitted(OnRedis::default()), admitted(OnHybrid::default()));
    assert!(redis >= 80 && hybrid * 10 >= redis * 9, "Redis {redis}, Hybrid {hybrid}");
}

#[actix_web::test]
async fn a_burst_on_several_instances_overshoots_by_at_most_their_shares() {
    let fixture = OnHybrid::default();
    let instance = async |_| {
        TestApp::behind(&limiter(never_syncing(&fixture).await, 100).build().unwrap()).await
    };
    let apps = join_all((0..3).map(instance)).await;
    let admitted: usize =
        join_all(apps.iter().map(|app| app.admitted("/", 200))).await.iter().sum();
    assert!((100..=200).contains(&admitted), "{admitted}");
    assert_eq!(recorded(&fixture), admitted as u64);
}

#[actix_web::test]
async fn counts_are_synced_each_interval_on_flush_and_on_drop() {
    let fixture = OnHybrid::default();
    let syncing = TestApp::behind(&limiter(fixture.backend(60).await, 5000).build().unwrap()).await;
    syncing.statuses("/", 100).await;
    sleep_ms(300).await;
    assert_eq!(recorded(&fixture), 100);

    let backend = never_syncing(&fixture).await;
    let app = TestApp::behind(&limiter(backend.clone(), 5000).build().unwrap()).await;
    app.statuses("/", 100).await;
    assert_eq!(recorded(&fixture), 101);
    backend.flush().await.unwrap();
    assert_eq!(recorded(&fixture), 200);

    app.statuses("/", 100).await;
    drop((backend, app));
    assert_eq!(recorded(&fixture), 300);
}

#[test]
fn a_graceful_shutdown_loses_no_counts() {
    let redis = RedisServer::default();
    let mut node = crate::node(&redis);
    let headers = [("client", "a"), ("connection", "close")];
    for _ in 0..100 {
        assert_eq!(node.get("/unsynced", &headers).status(), 200);
    }
    node.get("/stop", &headers);
    assert!(node.exits_cleanly());
    assert_eq!(stored(&redis, &derived_key("unsynced", "a")), 100);
}

#[actix_web::test]
async fn a_stall_neither_loses_nor_multiplies_counts() {
    let fixture = OnHybrid::default();
    let app = TestApp::behind(&limiter(fixture.backend(60).await, 5000).build().unwrap()).await;
    app.get("/").await;
    fixture.pause();
    for _ in 0..99 {
        assert_eq!(app.get("/").await.status, 200);
        sleep_ms(15).await;
    }
    fixture.resume();
    sleep_ms(1000).await;
    assert_eq!(recorded(&fixture), 100);
}

#[actix_web::test]
async fn a_sync_whose_reply_is_lost_is_not_repeated() {
    let server = RedisServer::default();
    let (url, lose) = crate::outages::lossy_relay(&server);
    let app =
        TestApp::behind(&limiter(Hybrid::connect(url).await.unwrap(), 100).build().unwrap()).await;
    app.statuses("/", 2).await;
    sleep_ms(100).await;
    lose.store(true, SeqCst);
    app.get("/").await;
    sleep_ms(800).await;
    assert_eq!((lose.load(SeqCst), recorded(&server)), (false, 3));
}

#[actix_web::test]
async fn a_warm_client_fails_closed_once_a_sync_has_failed() {
    for fail in [RedisServer::kill, RedisServer::pause] {
        let fixture = OnHybrid::default();
        let limiter = limiter(fixture.backend(60).await, 5000)
            .on_backend_error(BackendErrorPolicy::FailClosed);
        let app = TestApp::behind(&limiter.build().unwrap()).await;
        assert_eq!(app.get("/").await.status, 200);
        fail(&fixture);
        app.get("/").await;
        sleep_ms(400).await;
        assert_eq!(app.get("/").await.status, 503);
    }
}
