//! `Hybrid`'s leases.

use std::time::{Duration, Instant};

use actix_trypema::{
    BackendErrorPolicy, Client, Hybrid, Redis, TrypemaLimiter, TrypemaLimiterBuilder,
    extract::{Header, PeerIp},
    trypema::{RateLimit, WindowSize, hybrid::SyncInterval},
};
use actix_trypema_suite::{
    Fixture, OnHybrid, OnRedis, RedisServer, TestApp, address, from, get, header_number,
    per_minute, sleep_ms, used, within,
};
use actix_web::rt::time::sleep_until;
use futures_util::future::join_all;

fn limiter(backend: Hybrid, limit: u64) -> TrypemaLimiterBuilder<Hybrid> {
    (TrypemaLimiter::builder(backend).namespace("test").extractor(PeerIp::default()))
        .rate(per_minute(limit))
        .backend_timeout(Duration::from_secs(5))
}

/// The client as Redis has it, leases included.
async fn in_redis(server: &RedisServer) -> Client {
    let limiter = TrypemaLimiter::builder(Redis::connect(server.url()).await.unwrap());
    let limiter = limiter.namespace("test").extractor(PeerIp::default()).rate(per_minute(1));
    limiter.build().unwrap().client("203.0.113.7").unwrap()
}

async fn without_upkeep(fixture: &OnHybrid) -> Hybrid {
    fixture.configured(60, |builder| builder.sync_interval(SyncInterval::hours_or_panic(1))).await
}

async fn eight_instances(fixture: &OnHybrid, limit: u64) -> Vec<TestApp> {
    join_all((0..8).map(async |_| {
        let limiter = limiter(without_upkeep(fixture).await, limit);
        let limiter = limiter.cost_fn(|request| header_number(request, "cost").unwrap_or(1));
        TestApp::behind(&limiter.build().unwrap()).await
    }))
    .await
}

async fn burst(apps: &[TestApp], requests: usize) -> usize {
    join_all(apps.iter().map(|app| app.admitted("/", requests))).await.iter().sum()
}

#[actix_web::test]
async fn a_fleet_admits_exactly_a_low_limit() {
    let fixture = OnHybrid::default();
    let apps = eight_instances(&fixture, 5).await;
    assert_eq!(burst(&apps, 10).await, 5);
}

#[actix_web::test]
async fn a_burst_gets_nearly_all_of_its_limit_and_never_more() {
    let fixture = OnHybrid::default();
    let apps = eight_instances(&fixture, 1000).await;
    assert!((950..=1000).contains(&burst(&apps, 300).await));

    // The worst case: all but one instance go quiet with a lease in hand.
    fixture.run::<()>("FLUSHALL");
    let apps = eight_instances(&fixture, 1000).await;
    let admitted = burst(&apps, 12).await + burst(&apps[..1], 1000).await;
    assert!((950..=1000).contains(&admitted), "{admitted}");
}

#[actix_web::test]
async fn large_costs_never_take_a_fleet_past_its_limit() {
    let fixture = OnHybrid::default();
    let apps = eight_instances(&fixture, 1000).await;
    let spend = async |app: &TestApp| {
        let mut admitted = 0;
        for cost in [1, 1, 1, 490, 2, 300, 3, 90, 90] {
            let reply = app.send(get("/").insert_header(("cost", cost))).await;
            admitted += if reply.status == 200 { cost } else { 0 };
        }
        admitted
    };
    let admitted: u64 = join_all(apps.iter().map(spend)).await.iter().sum();
    assert!((880..=1000).contains(&admitted), "{admitted}");
}

#[actix_web::test]
async fn one_instance_is_exact_under_parallel_requests() {
    let fixture = OnHybrid::default();
    let app =
        TestApp::behind(&limiter(without_upkeep(&fixture).await, 1000).build().unwrap()).await;
    let statuses = [app.statuses("/", 20).await, app.at_once("/", 1500).await].concat();
    assert_eq!(statuses.iter().filter(|&&status| status == 200).count(), 1000);
}

#[actix_web::test]
async fn a_client_far_below_its_limit_rarely_reaches_redis() {
    let fixture = OnHybrid::default();
    let apps = eight_instances(&fixture, 1_000_000).await;
    assert_eq!(burst(&apps, 50_000 / 8).await, 50_000);
    assert!(fixture.script_calls() <= 500, "{}", fixture.script_calls());
}

#[actix_web::test]
async fn a_new_client_costs_one_call_and_is_leased_nothing() {
    let fixture = OnHybrid::default();
    let app =
        TestApp::behind(&limiter(fixture.backend(60).await, 1_000_000).build().unwrap()).await;
    let calls = fixture.script_calls();
    for client in 0..200 {
        app.send(from(&address(client), "/")).await;
    }
    sleep_ms(300).await;
    assert_eq!(fixture.script_calls() - calls, 200);
}

#[actix_web::test]
async fn a_steady_client_just_over_its_limit_gets_what_redis_admits() {
    async fn admitted(fixture: impl Fixture) -> usize {
        let instance = async |_| {
            let limiter = fixture.limiter(1).await.rate(RateLimit::per_second_or_panic(200.0));
            TestApp::behind(&limiter.build().unwrap()).await
        };
        let apps = join_all((0..8).map(instance)).await;
        let (start, mut admitted) = (Instant::now(), 0);
        for (request, app) in (0..880).zip(apps.iter().cycle()) {
            sleep_until((start + Duration::from_secs(1) * request / 220).into()).await;
            admitted += app.admitted("/", 1).await;
        }
        admitted
    }
    let (redis, hybrid) =
        futures_util::join!(admitted(OnRedis::default()), admitted(OnHybrid::default()));
    assert!(redis >= 600 && hybrid * 100 >= redis * 95, "Redis {redis}, Hybrid {hybrid}");
}

#[actix_web::test]
async fn a_lease_ends_with_its_bucket() {
    let fixture = OnHybrid::default();
    let limiter = fixture.limiter(2).await.rate(RateLimit::per_second_or_panic(1e6));
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    for _ in 0..5 {
        app.statuses("/", 20).await;
        let calls = fixture.script_calls();
        sleep_ms(21).await;
        app.get("/").await;
        assert!(fixture.script_calls() > calls);
    }
}

#[actix_web::test]
async fn leases_go_back_when_idle_on_flush_and_on_drop() {
    let fixture = OnHybrid::default();
    let client = in_redis(&fixture).await;
    // Sends requests until the instance holds an unspent lease.
    let lease = async |app: &TestApp, sent: &mut u64| {
        within(5, "a lease is held", async || {
            *sent += app.admitted("/", 20).await as u64;
            used(&client).await > *sent
        })
        .await;
    };
    let mut sent = 0;
    let app =
        TestApp::behind(&limiter(fixture.backend(60).await, 1_000_000).build().unwrap()).await;
    lease(&app, &mut sent).await;
    within(2, "the idle lease goes back", async || used(&client).await == sent).await;

    let backend = without_upkeep(&fixture).await;
    let app = TestApp::behind(&limiter(backend.clone(), 1_000_000).build().unwrap()).await;
    lease(&app, &mut sent).await;
    backend.flush().await.unwrap();
    assert_eq!(used(&client).await, sent);

    lease(&app, &mut sent).await;
    drop((backend, app));
    assert_eq!(used(&client).await, sent);
}

#[actix_web::test]
async fn a_shutdown_gives_leases_back_and_a_kill_loses_no_count() {
    let redis = RedisServer::default();
    let backend = Redis::connect_with(redis.url(), WindowSize::hours_or_panic(1), |it| it);
    let limiter = TrypemaLimiter::builder(backend.await.unwrap()).namespace("unsynced");
    let limiter =
        limiter.extractor(Header::new("client").unwrap()).rate(per_minute(1)).build().unwrap();
    for name in ["stopped", "killed"] {
        let mut node = crate::node(&redis);
        let headers = [("client", name), ("connection", "close")];
        for _ in 0..100 {
            assert_eq!(node.get("/unsynced", &headers).status(), 200);
        }
        if name == "stopped" {
            node.get("/stop", &headers);
            assert!(node.exits_cleanly());
        }
        drop(node);
        let counted = used(&limiter.client(name).unwrap()).await;
        assert!(counted == 100 || (name == "killed" && counted > 100), "{name}: {counted}");
    }
}

#[actix_web::test]
async fn a_leased_client_fails_closed_once_its_lease_ends() {
    for fail in [RedisServer::kill, RedisServer::pause] {
        let fixture = OnHybrid::default();
        let limiter = limiter(without_upkeep(&fixture).await, 1_000_000)
            .backend_timeout(Duration::from_millis(200))
            .on_backend_error(BackendErrorPolicy::FailClosed);
        let app = TestApp::behind(&limiter.build().unwrap()).await;
        assert_eq!(app.admitted("/", 100).await, 100);
        fail(&fixture);
        sleep_ms(1000).await;
        assert_eq!(app.get("/").await.status, 503);
    }
}

#[actix_web::test]
async fn a_lease_yields_to_a_lower_limit_and_is_not_shown_as_used() {
    let fixture = OnHybrid::default();
    let limiter = limiter(without_upkeep(&fixture).await, 1).remaining_header(true);
    let limiter =
        limiter.rate_fn(|request, _| per_minute(header_number(request, "limit").unwrap()));
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    let send = |limit: u64| app.send(get("/").insert_header(("limit", limit)));
    for sent in 1..=100 {
        assert_eq!(send(900_000).await.number("x-ratelimit-remaining"), Some(900_000 - sent));
    }
    assert_eq!([send(101).await.status, send(101).await.status], [200, 429]);
}

/// The script calls that `rounds` of one request from each client take, sent one by one.
async fn calls_for(fixture: &OnHybrid, clients: &[Client], rounds: usize) -> u64 {
    let before = fixture.script_calls();
    for client in std::iter::repeat_n(clients, rounds).flatten() {
        client.spend(1).await.unwrap();
    }
    fixture.script_calls() - before
}

#[actix_web::test]
async fn clients_that_take_turns_all_get_leases_and_keep_their_size_over_a_pause() {
    let fixture = OnHybrid::default();
    let limiter = fixture
        .limiter(3600)
        .await
        .limit(actix_trypema::Limit::per_hour(9_000_000))
        .build()
        .unwrap();
    let clients: Vec<_> = (0..120).map(|it| limiter.client(&address(it)).unwrap()).collect();
    // A machine that is too busy for a round within 100 ms must try again.
    within(30, "a burst takes about one call a client", async || {
        calls_for(&fixture, &clients, 200).await;
        sleep_ms(300).await;
        calls_for(&fixture, &clients, 200).await < 300
    })
    .await;
}
