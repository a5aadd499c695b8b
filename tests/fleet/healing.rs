//! Connections that stay open and lead nowhere are replaced.

use actix_trypema::{BackendErrorPolicy, Redis, TrypemaLimiter, extract::PeerIp};
use actix_trypema_suite::{RedisServer, Relay, TestApp, per_minute, within};

async fn limiting_resumes_on_the_promoted_replica(fail: impl Fn(&RedisServer, &RedisServer)) {
    let primary = RedisServer::default();
    let (replica, relay) =
        (primary.replica().await, Relay::to(primary.port, std::time::Duration::ZERO));
    let limiter = TrypemaLimiter::builder(Redis::connect(&relay.url).await.unwrap())
        .namespace("test")
        .extractor(PeerIp::default())
        .rate(per_minute(5))
        .on_backend_error(BackendErrorPolicy::FailClosed);
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    assert_eq!(app.admitted("/", 2).await, 2);
    primary.replicate_to(&replica).await;

    replica.run::<()>("REPLICAOF NO ONE");
    fail(&primary, &replica);
    assert_eq!(app.statuses("/", 9).await, [503; 9]);
    relay.lead_to(replica.port);
    within(3, "limiting resumes", async || app.get("/").await.status == 200).await;
    assert_eq!(app.admitted("/", 5).await, 2);
}

#[actix_web::test]
async fn a_stopped_primary_is_abandoned() {
    limiting_resumes_on_the_promoted_replica(|primary, _| primary.pause()).await;
}

#[actix_web::test]
async fn a_demoted_primary_is_abandoned() {
    limiting_resumes_on_the_promoted_replica(|primary, replica| {
        primary.run::<()>(&format!("REPLICAOF 127.0.0.1 {}", replica.port));
    })
    .await;
}

#[actix_web::test]
async fn one_lost_connection_does_not_open_the_breaker() {
    let server = RedisServer::default();
    let relay = Relay::to(server.port, std::time::Duration::from_millis(30));
    let backend = Redis::connect(&relay.url).await.unwrap();
    let app = TestApp::behind(&crate::cluster::limiter(backend, 999, 5000)).await;
    server.run::<()>("CLIENT PAUSE 60000 WRITE");
    let kill = async {
        actix_trypema_suite::sleep_ms(100).await;
        server.run::<()>("CLIENT KILL TYPE normal");
        server.run::<()>("CLIENT UNPAUSE");
    };
    let (statuses, ()) = futures_util::future::join(app.at_once("/", 30), kill).await;
    assert!(statuses.iter().filter(|&&status| status == 503).count() >= 3, "{statuses:?}");
    assert_eq!(app.at_once("/", 30).await, [200; 30]);
}
