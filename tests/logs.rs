//! What is logged, and how often.

use actix_trypema::{Local, RateLimitInfo, Registry, extract::PeerIp, rate_limit};
use actix_trypema_suite::{Logs, TestApp, from};
use actix_web::{get, test::TestRequest, web};

fn assert_one_line(logs: &Logs, parts: &[&str]) {
    let lines = logs.lines();
    assert!(lines.len() == 1 && parts.iter().all(|part| lines[0].contains(part)), "{lines:#?}");
}

#[rate_limit(namespace = "plain", per_minute = 100)]
#[get("/")]
async fn plain() -> &'static str {
    ""
}

#[actix_web::test]
async fn an_unregistered_backend_never_admits() {
    #[rate_limit(namespace = "lost", per_minute = 5, backend = "shared", permissive = true)]
    #[get("/")]
    async fn lost() -> &'static str {
        ""
    }
    let logs = Logs::capture();
    assert_eq!(TestApp::fresh(lost).await.statuses("/", 3).await, [500; 3]);
    assert_one_line(&logs, &["logs::lost (tests/logs.rs:", r#".backend("shared", ..)"#]);
}

#[actix_web::test]
async fn two_registries_in_different_forms_are_ambiguous() {
    let logs = Logs::capture();
    let registry = Registry::default();
    for (inner, status) in [(registry.clone(), 200), (Registry::default(), 500)] {
        let scope = web::scope("").app_data(web::Data::new(inner)).service(plain);
        assert_eq!(TestApp::with(&registry, scope).await.get("/").await.status, status);
    }
    assert_one_line(&logs, &["in the same form"]);
}

#[actix_web::test]
async fn a_missing_peer_address_names_both_fixes_once() {
    let logs = Logs::capture();
    let app = TestApp::fresh(plain).await;
    for _ in 0..3 {
        let reply = app.send(TestRequest::get()).await;
        assert_eq!((reply.status, &*reply.body), (400, "the request has no peer address"));
    }
    assert_one_line(&logs, &[r#"TrustedProxies::new(["unix"])"#, "TestRequest::peer_addr"]);
}

#[actix_web::test]
async fn an_untrusted_proxy_is_pointed_out_once() {
    let logs = Logs::capture();
    let forwarded = |peer| from(peer, "/").insert_header(("x-forwarded-for", "198.51.100.1"));
    let chosen =
        Registry::builder().backend("default", Local::default()).client_ip(PeerIp::default());
    TestApp::with(&chosen.build().unwrap(), plain).await.send(forwarded("10.0.0.5")).await;
    let app = TestApp::fresh(plain).await;
    app.send(forwarded("203.0.113.7")).await;
    app.send(from("10.0.0.5", "/")).await;
    assert_eq!(logs.lines(), [""; 0]);
    app.send(forwarded("10.0.0.5")).await;
    app.send(forwarded("10.0.0.6")).await;
    assert_one_line(&logs, &[r#".client_ip(RealIp::xff(TrustedProxies::new(["10.0.0.5"])?))"#]);
}

#[actix_web::test]
async fn an_outcome_that_was_not_recorded_is_a_500() {
    let logs = Logs::capture();
    let app = TestApp::fresh(web::resource("/").to(async |_: RateLimitInfo| "")).await;
    assert_eq!(app.statuses("/", 3).await, [500; 3]);
    assert_one_line(&logs, &["record_outcome"]);
}

#[cfg(feature = "redis")]
#[actix_web::test]
async fn failures_are_logged_once_a_second_with_namespace_kind_and_cause() {
    use std::time::{Duration, Instant};

    use actix_trypema::trypema::RateLimiterBuilder;
    use actix_trypema_suite::{Fixture, OnHybrid, sleep_ms};

    let logs = Logs::capture();
    let fixture = OnHybrid::default();
    let backend = fixture.configured(60, |b| b.cleanup_interval(Duration::from_millis(50))).await;
    let app =
        TestApp::with(&Registry::builder().backend("default", backend).build().unwrap(), plain)
            .await;
    fixture.kill();
    let start = Instant::now();
    for _ in 0..30 {
        app.statuses("/", 10).await;
        sleep_ms(50).await;
    }
    let lines = logs.lines();
    assert!((2..=start.elapsed().as_secs() + 1).contains(&(lines.len() as u64)), "{lines:#?}");
    for line in lines {
        let message = line.split_once(": ").unwrap().1;
        let cause = message
            .strip_prefix(r#"the rate limit backend failed namespace="plain" kind="error" cause="#);
        assert!(cause.is_some_and(|cause| !cause.contains("127.0.0.1")), "{message}");
    }
    assert!(logs.lines().last().unwrap().contains("Connection refused"));
}

#[cfg(feature = "redis")]
#[actix_web::test]
async fn a_failure_is_logged_with_rediss_code() {
    use actix_trypema_suite::{Fixture, OnRedis};

    for (command, code) in [
        ("CONFIG SET maxmemory 1", "OOM"),
        ("ACL SETUSER default -time", "NOPERM"),
        (&format!("REPLICAOF 127.0.0.1 {}", actix_trypema_suite::free_port()), "READONLY"),
    ] {
        let logs = Logs::capture();
        let fixture = OnRedis::default();
        let app = TestApp::with(&fixture.registry().await, plain).await;
        fixture.run::<()>(command);
        app.get("/").await;
        assert_one_line(
            &logs,
            &[&format!(r#"failed namespace="plain" kind="error" code="{code}""#)],
        );
    }
}

#[actix_web::test]
async fn reaching_the_ceiling_is_logged_once() {
    let logs = Logs::capture();
    let window = actix_trypema::trypema::WindowSize::minutes_or_panic(1);
    let backend = Local::configured(window, |builder| builder.max_clients(1)).unwrap();
    let app =
        TestApp::with(&Registry::builder().backend("default", backend).build().unwrap(), plain)
            .await;
    for client in 0..9 {
        app.send(from(&actix_trypema_suite::address(client), "/")).await;
    }
    assert_one_line(&logs, &["raise `max_clients`", r#"namespace="plain""#]);
}

#[actix_web::test]
async fn a_refusal_is_a_debug_event_in_the_requests_span() {
    use tracing::Instrument;
    #[rate_limit(namespace = "traced", per_minute = 1, key = bearer)]
    #[get("/")]
    async fn traced() -> &'static str {
        ""
    }
    let (_others, file) = (Logs::capture(), tempfile::NamedTempFile::new().unwrap());
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
    let _guard =
        tracing::subscriber::set_default(subscriber.with_writer(file.reopen().unwrap()).finish());
    let app = TestApp::fresh(traced).await;
    for id in 0..2 {
        let request = TestRequest::get().insert_header(("authorization", "Bearer sk-1"));
        app.send(request).instrument(tracing::info_span!("request", id)).await;
    }
    let log = std::fs::read_to_string(file).unwrap();
    let key = actix_trypema::derived_key("traced", "sk-1");
    let parts = ["DEBUG request{id=1}", r#"namespace="traced" reason="rate""#, &key];
    assert!(log.lines().count() == 1 && parts.iter().all(|part| log.contains(part)), "{log}");
}

#[actix_web::test]
async fn a_published_limit_that_cannot_be_enforced_is_logged_once() {
    let (logs, backend) = (Logs::capture(), Local::default());
    let builder = || Registry::builder().backend("default", backend.clone());
    let limit = actix_trypema::Limit::per_hour;
    let (newer, older) =
        (builder().limit("added", limit(1)).build().unwrap(), builder().build().unwrap());
    newer.publish_limit("added", limit(2)).await.unwrap();
    newer.publish_limit("plain", limit(3)).await.unwrap();
    assert_one_line(&logs, &["keeps its own limit", r#"namespace "added""#]);
    assert_eq!(TestApp::with(&older, plain).await.get("/").await.limit(), Some(3));
}

#[cfg(feature = "redis")]
#[actix_web::test]
async fn bans_that_redis_has_lost_or_may_not_read_are_logged_once() {
    use actix_trypema_suite::{Fixture, OnRedis, sleep_ms, within};
    let (logs, redis) = (Logs::capture(), OnRedis::default());
    let registry = redis.registry().await;
    registry.ban("192.0.2.1", std::time::Duration::from_hours(1)).await.unwrap();
    redis.run::<()>("FLUSHALL");
    within(5, "the ban is gone", async || registry.known_bans().is_empty()).await;
    assert_one_line(&logs, &["Redis has lost changes"]);
    redis.run::<()>("ACL SETUSER default -hget");
    within(5, "it is logged", async || logs.lines().len() > 1).await;
    sleep_ms(1200).await;
    assert!(logs.lines().len() == 2 && logs.lines()[1].contains("needs HGET"));
}

#[test]
fn a_configured_limit_that_is_nearly_an_attributes_is_pointed_out() {
    let limit = actix_trypema::Limit::per_minute(5);
    let registry = Registry::builder().backend("shared", Local::default());
    let registry = registry.limit("plian", limit.clone()).limit("website", limit).build().unwrap();
    let logs = Logs::capture();
    registry.verify().unwrap();
    assert_one_line(&logs, &["\"plian\"", "did you mean \"plain\""]);
    registry.middleware("website").unwrap();
    let table = registry.policies().to_string();
    let unused: Vec<_> =
        table.lines().filter(|line| line.starts_with("(no limiter yet)")).collect();
    assert!(unused.len() == 1 && unused[0].contains("plian"), "{table}");
}

#[actix_web::test]
async fn a_cost_for_a_namespace_that_no_limiter_has_is_logged() {
    #[rate_limit(namespace = "cents", per_minute = 100, cost = reserve(5))]
    #[get("/")]
    async fn mistyped(cost: actix_trypema::ActualCost) -> &'static str {
        cost.set_in("cents", 1);
        cost.set_in("cent", 1);
        ""
    }
    let logs = Logs::capture();
    assert_eq!(TestApp::fresh(mistyped).await.statuses("/", 3).await, [200; 3]);
    assert_one_line(&logs, &[r#"`set_in` names the namespace "cent","#]);
}
