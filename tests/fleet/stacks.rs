//! A handler's attributes, as Redis sees them.

use actix_trypema::{ActualCost, Redis, Registry, rate_limit};
use actix_trypema_suite::{
    Cluster, Fixture, OnRedis, TestApp, cluster_node, get, on_redis, sleep_ms, used, within,
};
use actix_web::{HttpResponse, get, web};
use futures_util::future::join_all;

on_redis!(
    racing_instances_never_charge_a_refused_request,
    a_stack_that_times_out_is_charged_to_all_or_to_none,
    a_fallback_is_given_back_when_another_attribute_fails_closed,
);
#[cfg(feature = "postgres")]
actix_trypema_suite::tests_on!(postgres, OnOwnPostgres: a_stack_that_times_out_is_charged_to_all_or_to_none, a_fallback_is_given_back_when_another_attribute_fails_closed, racing_instances_never_charge_a_refused_request);

fn is_success(response: &HttpResponse) -> bool {
    response.status().is_success()
}

#[rate_limit(namespace = "key", key = arg(path.0), per_minute = 3, count = when(is_success), backend_timeout = "5s")]
#[rate_limit(namespace = "organisation", key = arg(path.1), per_minute = 20, count = when(is_success))]
#[rate_limit(namespace = "model", key = arg(path.2), per_minute = 30, count = when(is_success))]
#[get("/counted/{key}/{organisation}/{model}")]
async fn counted(path: web::Path<(u8, u8, u8)>) -> &'static str {
    ""
}

#[rate_limit(namespace = "key", key = arg(path.0), per_minute = 3, backend_timeout = "5s")]
#[rate_limit(namespace = "organisation", key = arg(path.1), per_minute = 20, backend_timeout = "5s")]
#[rate_limit(namespace = "model", key = arg(path.2), per_minute = 30, backend_timeout = "5s")]
#[get("/plain/{key}/{organisation}/{model}")]
async fn plain(path: web::Path<(u8, u8, u8)>) -> &'static str {
    ""
}

#[rate_limit(namespace = "key", key = arg(path.0), per_minute = 3, cost = reserve(2), backend_timeout = "5s")]
#[rate_limit(namespace = "organisation", key = arg(path.1), per_minute = 20, cost = reserve(2))]
#[rate_limit(namespace = "model", key = arg(path.2), per_minute = 30, cost = reserve(2))]
#[get("/reserved/{key}/{organisation}/{model}")]
async fn reserved(path: web::Path<(u8, u8, u8)>, cost: ActualCost) -> &'static str {
    cost.set(1);
    ""
}

#[actix_web::test]
async fn three_attributes_take_one_call_and_one_more_to_settle() {
    let fixture = OnRedis::default();
    let app = TestApp::with(&fixture.registry().await, (plain, counted, reserved)).await;
    for (path, status, calls) in [
        ("/plain/1/1/1", 200, 1),
        ("/reserved/1/1/1", 200, 2),
        ("/counted/1/1/1", 200, 2),
        ("/counted/1/1/1", 429, 1),
        // The refusal is known, so the other two are not asked either.
        ("/counted/1/1/1", 429, 0),
    ] {
        let before = fixture.script_calls();
        assert_eq!(app.get(path).await.status, status);
        within(5, path, async || fixture.script_calls() >= before + calls).await;
        sleep_ms(50).await;
        assert_eq!(fixture.script_calls() - before, calls, "{path}");
    }
}

async fn total(registry: &Registry, namespace: &str, keys: u8) -> u64 {
    let used = async |key: u8| used(&registry.client(namespace, &key.to_string()).unwrap()).await;
    join_all((0..keys).map(used)).await.iter().sum()
}

/// Twelve keys of two organisations ask six times each. Returns how many requests were admitted.
async fn race(registries: &[Registry]) -> u64 {
    let apps = join_all(registries.iter().map(|registry| TestApp::with(registry, plain))).await;
    let send = async |(turn, app): (u8, &TestApp)| {
        app.get(&format!("/plain/{}/{}/0", turn / 6, turn / 6 % 2)).await.status
    };
    let statuses = join_all((0..72).zip(apps.iter().cycle()).map(send)).await;
    assert!(statuses.iter().all(|status| matches!(status, 200 | 429)), "{statuses:?}");
    let admitted = statuses.iter().filter(|&&status| status == 200).count() as u64;
    within(5, "every budget is charged for just what was admitted", async || {
        let totals = [("key", 12), ("organisation", 2), ("model", 1)]
            .map(|(namespace, keys)| total(&registries[0], namespace, keys));
        join_all(totals).await == [admitted; 3]
    })
    .await;
    admitted
}

async fn racing_instances_never_charge_a_refused_request(
    fixture: impl actix_trypema_suite::Stoppable,
) {
    assert_eq!(race(&join_all((0..3).map(|_| fixture.registry())).await).await, 30);
}

async fn on(url: &str) -> Registry {
    Registry::builder().backend("default", Redis::connect(url).await.unwrap()).build().unwrap()
}

#[actix_web::test]
async fn across_shards_a_refused_request_is_given_back() {
    let (cluster, node) = (Cluster::start().await, cluster_node());
    // One address that answers `CROSSSLOT`, as a sharding proxy does.
    node.run::<()>("CLUSTER ADDSLOTSRANGE 0 16383");
    within(9, "it is up", async || node.run::<String>("CLUSTER INFO").contains("state:ok")).await;
    for url in [cluster.url(), node.url()] {
        let registries = [on(&url).await, on(&url).await];
        let admitted = race(&registries).await;
        assert!(admitted <= 30);

        // What was briefly held for refused requests is free again, once known refusals have lapsed.
        sleep_ms(1100).await;
        let (app, mut later) = (TestApp::with(&registries[0], plain).await, 0);
        for key in 20..60 {
            later += app.admitted(&format!("/plain/{key}/{key}/0"), 1).await as u64;
        }
        assert_eq!(admitted + later, 30);
    }
}

macro_rules! pairs {
    ($($name:ident: $path:literal, $first:expr, $second:expr;)*) => {$(
        #[rate_limit(namespace = "first", per_minute = 2, on_error = $first)]
        #[rate_limit(namespace = "second", per_minute = 9, key = global, on_error = $second)]
        #[get($path)]
        async fn $name() -> &'static str {
            ""
        }
    )*};
}

pairs! {
    open: "/open", fail_open, fail_open;
    closed: "/closed", fail_open, fail_closed;
    falls_back: "/falls-back", fallback, fail_open;
    falls_back_closed: "/falls-back-closed", fallback, fail_closed;
}

async fn a_stack_that_times_out_is_charged_to_all_or_to_none(
    fixture: impl actix_trypema_suite::Stoppable,
) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, (open, closed)).await;
    let clients = [registry.client("first", "203.0.113.7"), registry.client("second", "")];
    let clients = clients.map(Result::unwrap);
    for (path, status, expected) in [("/closed", 503, 0), ("/open", 200, 1)] {
        fixture.pause();
        assert_eq!(app.send(get(path)).await.status, status);
        fixture.resume();
        sleep_ms(300).await;
        assert_eq!(join_all(clients.iter().map(used)).await, [expected; 2]);
    }
}

async fn a_fallback_is_given_back_when_another_attribute_fails_closed(
    fixture: impl actix_trypema_suite::Stoppable,
) {
    let app = TestApp::with(&fixture.registry().await, (falls_back, falls_back_closed)).await;
    fixture.kill();
    assert_eq!(app.statuses("/falls-back-closed", 5).await, [503; 5]);
    assert_eq!(app.statuses("/falls-back", 3).await, [200, 200, 429]);
}
