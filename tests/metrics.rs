//! Metrics, as a Prometheus exporter prints them.

use std::{sync::LazyLock, time::Duration};

use actix_trypema::{Limit, Registry, TestClock, rate_limit, trypema::RateLimiterBuilder};
use actix_trypema_suite::{Fixture, OnLocal, TestApp, on_every_backend, per_minute, within};
use actix_web::{App, get, test::TestRequest, web};
use futures_util::{FutureExt, future::join_all};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

const HOUR: Duration = Duration::from_hours(1);

static EXPORTER: LazyLock<PrometheusHandle> =
    LazyLock::new(|| PrometheusBuilder::new().install_recorder().unwrap());

/// The namespace's series without that label, sorted. Latency is left at its count.
fn series(namespace: &str) -> Vec<String> {
    let (text, label) = (EXPORTER.render(), format!("namespace=\"{namespace}\","));
    assert!(!text.contains("203.0.113.7"));
    let lines = text.lines().filter(|line| line.contains(&label));
    let lines = lines.filter(|line| !line.contains("quantile") && !line.contains("_sum"));
    let mut lines: Vec<_> = lines.map(|line| line.replace(&label, "")).collect();
    lines.sort();
    lines
}

on_every_backend!(each_request_adds_to_exactly_one_counter, refusals_say_why);

async fn refusals_say_why<F: Fixture>(fixture: F) {
    LazyLock::force(&EXPORTER);
    let namespace =
        format!("why-{}", std::any::type_name::<F>().rsplit(':').next().unwrap()).to_lowercase();
    let registry = Registry::builder().backend("default", fixture.backend(60).await);
    let registry =
        registry.limit(&namespace, "2/hour, 1 at once".parse().unwrap()).build().unwrap();
    let limiter =
        registry.middleware_builder(&namespace).unwrap().backend_timeout(HOUR).block_for(HOUR);
    let app = TestApp::new(
        App::new().wrap(limiter.build().unwrap()).default_service(web::to(async || "Body")),
    )
    .await;

    let running = app.open(actix_trypema_suite::get("/")).await;
    assert_eq!(app.statuses("/", 2).await, [429; 2]);
    drop(running);
    assert_eq!(app.statuses("/", 5).await, [200, 429, 429, 429, 429]);
    registry.ban("203.0.113.7", HOUR).await.unwrap();
    assert_eq!(app.statuses("/", 4).await, [403; 4]);
    let found = series(&namespace).into_iter().filter(|line| !line.ends_with(" 0"));
    let found: Vec<_> =
        found.filter_map(|line| Some(line.split_once("reason=")?.1.to_owned())).collect();
    assert_eq!(found, [r#""ban"} 4"#, r#""block"} 3"#, r#""rate"} 1"#, r#""slots"} 2"#]);
}

#[actix_web::test]
async fn gauges_follow_tracked_clients_and_waiters() {
    LazyLock::force(&EXPORTER);
    let clock = TestClock::new();
    let backend = OnLocal
        .configured(60, |it| it.clock(clock.clone()).cleanup_interval(Duration::from_millis(20)))
        .await;
    let registry =
        Registry::builder().backend("default", backend).limit("gauged", Limit::per_minute(1));
    let registry = registry.build().unwrap();
    let shows = |line: &str| EXPORTER.render().lines().any(|found| found == line);
    let clients = ["a", "b", "c"].map(|key| registry.client("gauged", key).unwrap());
    for client in &clients {
        client.spend(1).await.unwrap();
    }
    assert!(shows(r#"ratelimit_tracked_clients{namespace="gauged"} 3"#));

    let mut waiters = Box::pin(join_all(clients[..2].iter().map(|client| client.wait(1))));
    assert!((&mut waiters).now_or_never().is_none());
    assert!(shows(r#"ratelimit_waiters{namespace="gauged",strategy="absolute"} 2"#));
    drop(waiters);
    assert!(shows(r#"ratelimit_waiters{namespace="gauged",strategy="absolute"} 0"#));
    clock.advance(HOUR);
    within(5, "they are swept", async || {
        shows(r#"ratelimit_tracked_clients{namespace="gauged"} 0"#)
    })
    .await;
}

async fn each_request_adds_to_exactly_one_counter<F: Fixture>(fixture: F) {
    LazyLock::force(&EXPORTER);
    let namespace = std::any::type_name::<F>().rsplit(':').next().unwrap().to_lowercase();
    let limiter = fixture.limiter(60).await.namespace(&namespace).rate(per_minute(3));
    let app =
        TestApp::behind(&limiter.exclude(|request| request.path() == "/free").build().unwrap())
            .await;
    app.statuses("/", 5).await;
    app.statuses("/free", 4).await;
    app.send(TestRequest::get()).await;

    let mut series = series(&namespace);
    series.retain(|line| !line.ends_with(" 0"));
    assert_eq!(
        series,
        [
            r#"ratelimit_admitted_total{strategy="absolute"} 3"#,
            r#"ratelimit_backend_latency_seconds_count{strategy="absolute"} 5"#,
            r#"ratelimit_bypassed_total{strategy="absolute"} 4"#,
            r#"ratelimit_rejected_total{strategy="absolute",shadow="false",reason="key"} 1"#,
            r#"ratelimit_rejected_total{strategy="absolute",shadow="false",reason="rate"} 2"#,
        ]
    );
}

#[actix_web::test]
async fn shadow_refusals_can_be_told_apart() {
    #[rate_limit(namespace = "shadow", per_second = 9, per_day = 1, strategy = suppressed, permissive = true)]
    #[get("/")]
    async fn shadow() -> &'static str {
        ""
    }
    LazyLock::force(&EXPORTER);
    assert_eq!(TestApp::fresh(shadow).await.admitted("/", 3).await, 3);
    assert_eq!(
        series("shadow").into_iter().filter(|line| !line.ends_with(" 0")).collect::<Vec<_>>(),
        [
            r#"ratelimit_admitted_total{strategy="suppressed"} 1"#,
            r#"ratelimit_backend_latency_seconds_count{strategy="suppressed"} 3"#,
            r#"ratelimit_rejected_total{strategy="suppressed",shadow="true",reason="rate"} 2"#,
        ]
    );
}

#[cfg(feature = "redis")]
#[actix_web::test]
async fn an_outage_shows_in_errors_and_the_breaker() {
    LazyLock::force(&EXPORTER);
    let fixture = actix_trypema_suite::OnRedis::default();
    let limiter = fixture.limiter(60).await.namespace("outage").rate(per_minute(3));
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    let shows = |line: &str| assert!(series("outage").iter().any(|found| found == line), "{line}");

    fixture.kill();
    app.statuses("/", 7).await;
    shows(r#"ratelimit_admitted_total{strategy="absolute"} 7"#);
    shows(r#"ratelimit_backend_errors_total{strategy="absolute"} 7"#);
    shows(r#"ratelimit_breaker_open{strategy="absolute"} 1"#);

    let closed = fixture.limiter(60).await.namespace("outage").rate(per_minute(3));
    let closed = closed.on_backend_error(actix_trypema::BackendErrorPolicy::FailClosed);
    assert_eq!(TestApp::behind(&closed.build().unwrap()).await.get("/").await.status, 503);
    shows(r#"ratelimit_rejected_total{strategy="absolute",shadow="false",reason="backend"} 1"#);

    fixture.start();
    let is_limited = async || app.get("/").await.limit().is_some();
    actix_trypema_suite::within(5, "Redis decides again", is_limited).await;
    shows(r#"ratelimit_breaker_open{strategy="absolute"} 0"#);
}

#[actix_web::test]
async fn metrics_are_described_and_start_at_zero() {
    #[rate_limit(namespace = "idle", per_minute = 1)]
    #[expect(dead_code, reason = "it only needs to be linked")]
    async fn idle() -> &'static str {
        ""
    }
    LazyLock::force(&EXPORTER);
    actix_trypema::Registry::default().verify().unwrap();
    let (series, text) = (series("idle"), EXPORTER.render());
    assert_eq!(series.len(), 13, "{series:#?}");
    for line in series {
        let name = line.split('{').next().unwrap().trim_end_matches("_count");
        assert!(line.ends_with(" 0") && text.contains(&format!("# HELP {name} ")), "{line}");
    }
}

#[actix_web::test]
async fn clients_past_the_ceiling_are_counted() {
    use actix_trypema_suite::{address, from};
    LazyLock::force(&EXPORTER);
    let backend = OnLocal.configured(60, |builder| builder.max_clients(2)).await;
    let limiter =
        actix_trypema::TrypemaLimiter::builder(backend).namespace("full").rate(per_minute(9));
    let app = TestApp::behind(
        &limiter.extractor(actix_trypema::extract::PeerIp::default()).build().unwrap(),
    )
    .await;
    for client in 0..5 {
        app.send(from(&address(client), "/")).await;
    }
    assert!(series("full").contains(&r#"ratelimit_overflow_total{strategy="absolute"} 3"#.into()));
}

#[actix_web::test]
async fn a_recorder_that_comes_late_or_drops_idle_metrics_misses_no_request() {
    LazyLock::force(&EXPORTER);
    let app = TestApp::behind(
        &OnLocal.limiter(60).await.namespace("late").rate(per_minute(9000)).build().unwrap(),
    )
    .await;
    app.statuses("/", 3).await;
    let idle = Duration::from_millis(150);
    let recorder = PrometheusBuilder::new()
        .idle_timeout(metrics_util::MetricKindMask::ALL, Some(idle))
        .build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let line = r#"ratelimit_admitted_total{namespace="late",strategy="absolute"} 1000"#;
    for _ in 0..2 {
        app.statuses("/", 1000).await;
        assert!(recorder.handle().render().contains(line));
        actix_web::rt::time::sleep(2 * idle).await;
        assert!(!recorder.handle().render().contains("ratelimit_admitted_total"));
    }
}

#[test]
fn the_manuals_alerts_fire_under_either_name_of_the_label() {
    let manual = include_str!("../docs/operations.md");
    let rules = manual.split_once("```yaml\n").unwrap().1.split_once("```").unwrap().0;
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("rules.yml"), rules).unwrap();
    std::fs::write(folder.path().join("alerts.yml"), include_str!("alerts.yml")).unwrap();
    let mut promtool = std::process::Command::new("promtool");
    let output = promtool.args(["test", "rules", "alerts.yml"]).current_dir(&folder).output();
    let output = output.expect("this test needs `promtool` on PATH; `tests/run` installs it");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
