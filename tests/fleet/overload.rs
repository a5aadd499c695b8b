//! Overload is not an outage, and what is known of a client outlasts one.

use std::time::Duration;

use actix_trypema::{
    BackendErrorPolicy, Strategy, TrypemaLimiter, extract::PeerIp, trypema::WindowSize,
};
use actix_trypema_suite::{
    RedisServer, Relay, TestApp, address, from, on_redis, per_minute, sleep_ms, within,
};
use futures_util::{
    FutureExt, StreamExt,
    future::{join, join_all},
    stream,
};

use crate::Shared;

on_redis!(
    past_the_queues_bound_a_flood_gets_503_and_is_never_let_through,
    a_refused_client_stays_refused_while_redis_fails,
    the_fallback_keeps_a_known_override,
    clients_over_their_limit_stay_refused_when_redis_is_full,
);
#[cfg(feature = "postgres")]
actix_trypema_suite::tests_on!(postgres, OnOwnPostgres: the_fallback_keeps_a_known_override);

/// With the default timeout.
fn limiter(
    backend: &impl actix_trypema::Backend,
    namespace: &str,
    limit: u64,
    policy: BackendErrorPolicy,
) -> TrypemaLimiter {
    let limiter =
        TrypemaLimiter::builder(backend.clone()).namespace(namespace).rate(per_minute(limit));
    limiter.extractor(PeerIp::default()).on_backend_error(policy).build().unwrap()
}

#[actix_web::test]
async fn a_flood_of_new_keys_switches_no_other_limit_off() {
    // Redis answers well within the timeout, and the flood waits for several times as long.
    let server = RedisServer::default();
    let relay = Relay::to(server.port, Duration::from_millis(25));
    let backend = actix_trypema::Redis::connect(&relay.url).await.unwrap();
    let app = async |namespace, limit, policy| {
        TestApp::behind(&limiter(&backend, namespace, limit, policy)).await
    };
    let flooded = app("flooded", 5, BackendErrorPolicy::FailOpen).await;
    let api = app("api", 1, BackendErrorPolicy::FailOpen).await;
    let login = app("login", 9, BackendErrorPolicy::FailClosed).await;

    let flood = stream::iter(0..12_000).map(|client| flooded.send(from(&address(client), "/")));
    let flood =
        flood.buffer_unordered(4000).all(|reply| std::future::ready(reply.limit() == Some(5)));
    let others = async {
        for client in (0..5).map(address) {
            for status in [200, 429] {
                assert_eq!(api.send(from(&client, "/")).await.status, status);
                assert_eq!(login.send(from(&client, "/")).await.status, 200);
            }
        }
    };
    assert!(join(flood, others).await.0, "a request of the flood went uncounted");
}

async fn past_the_queues_bound_a_flood_gets_503_and_is_never_let_through(fixture: impl Shared) {
    let backend = fixture.backend(60).await;
    let client = |namespace, client| {
        let limiter =
            TrypemaLimiter::builder(backend.clone()).namespace(namespace).rate(per_minute(5));
        let limiter = limiter.extractor(PeerIp::default()).backend_timeout(Duration::from_secs(20));
        let limiter = limiter.build().unwrap();
        move |offset: u32| limiter.client(&address(client + offset)).unwrap()
    };
    let (flooded, other) = (client("flooded", 0), client("other", 0)(0));
    fixture.pause();
    let mut waiting = Vec::new();
    let refused = loop {
        let client = flooded(waiting.len() as u32);
        let mut spend = Box::pin(async move { client.spend(1).await });
        match (&mut spend).now_or_never() {
            Some(result) => break result.unwrap_err(),
            None => waiting.push(spend),
        }
        assert!(waiting.len() <= 10_000 + 256);
    };
    assert!(waiting.len() >= 10_000 && actix_web::ResponseError::status_code(&refused) == 503);

    // Namespaces take turns, so this one is answered before the flood that came first.
    let mut other = Box::pin(other.spend(1));
    assert!((&mut other).now_or_never().is_none());
    fixture.resume();
    assert_eq!(other.await.unwrap().remaining(), Some(4));
    assert!(join_all(waiting).await.into_iter().all(|it| it.unwrap().remaining() == Some(4)));
    let expiry = |key| fixture.run::<u64>(&format!("PEXPIRETIME actix-trypema.v2:{key}"));
    assert!(expiry(format!("other_{}", address(0))) < expiry(format!("flooded_{}", address(9000))));
}

async fn a_refused_client_stays_refused_while_redis_fails(fixture: impl Shared) {
    let mut apps = Vec::new();
    for namespace in ["over", "shed", "blocked", "zero"] {
        let limiter = fixture.limiter(if namespace == "blocked" { 1 } else { 60 }).await;
        let limiter = limiter.namespace(namespace).backend_timeout(Duration::from_millis(200));
        let limiter = match namespace {
            "shed" => limiter.rate(per_minute(1)).strategy(Strategy::Suppressed),
            "blocked" => limiter.rate(per_minute(60)).block_for(Duration::from_secs(60)),
            _ => limiter.rate(per_minute(1)),
        };
        let limiter = limiter.build().unwrap();
        let app = TestApp::behind(&limiter).await;
        if namespace == "zero" {
            let client = limiter.client("203.0.113.7").unwrap();
            client.set_limit(WindowSize::minutes_or_panic(1), 0).await.unwrap();
        } else {
            assert_eq!(app.statuses("/", 2).await, [200, 429]);
        }
        apps.push(app);
    }
    // Past the time for which a refusal is repeated without asking.
    sleep_ms(1100).await;
    let all_refused = async || {
        for statuses in join_all(apps.iter().map(|app| app.at_once("/", 200))).await {
            assert_eq!(statuses, [429; 200]);
        }
    };
    fixture.run::<()>("CLIENT PAUSE 600");
    all_refused().await;
    all_refused().await;
    fixture.kill();
    all_refused().await;
    assert_eq!(apps[0].send(from("192.0.2.1", "/")).await.status, 200);

    fixture.start();
    within(3, "the empty server is believed", async || apps[0].get("/").await.status == 200).await;
}

async fn the_fallback_keeps_a_known_override(fixture: impl actix_trypema_suite::Stoppable) {
    let fallback = BackendErrorPolicy::Fallback(actix_trypema::Local::default());
    let limiter = limiter(&fixture.backend(60).await, "raised", 2, fallback);
    let client = limiter.client("203.0.113.7").unwrap();
    client.set_limit(WindowSize::minutes_or_panic(1), 7).await.unwrap();
    fixture.kill();
    assert_eq!(TestApp::behind(&limiter).await.admitted("/", 9).await, 7);
}

async fn clients_over_their_limit_stay_refused_when_redis_is_full(fixture: impl Shared) {
    let instance = async || {
        let limiter =
            fixture.limiter(60).await.rate(per_minute(1)).block_for(Duration::from_secs(9));
        TestApp::behind(&limiter.build().unwrap()).await
    };
    let (first, second) = (instance().await, instance().await);
    assert_eq!(first.get("/").await.status, 200);
    fixture.run::<()>("CONFIG SET maxmemory 1");
    for client in 0..9 {
        let reply = second.send(from(&address(client), "/")).await;
        assert_eq!((reply.status, reply.limit()), (200, Some(1)));
    }
    assert_eq!(second.admitted("/", 5).await, 0);
}
