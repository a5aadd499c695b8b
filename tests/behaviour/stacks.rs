//! A handler's attributes are one decision.

use actix_trypema::{ActualCost, Local, RateLimitInfo, Registry, rate_limit};
use actix_trypema_suite::{Fixture, TestApp, get, on_every_backend, used};
use actix_web::{HttpResponse, error, get, web};

on_every_backend!(
    a_quota_is_not_billed_for_requests_that_a_lower_limit_refuses,
    a_reservation_goes_back_when_the_handler_never_runs,
    a_tenants_refusals_cost_the_others_nothing,
    a_limit_by_address_stays_charged_when_an_argument_is_refused,
    a_request_without_a_key_is_charged_to_none,
    the_refusal_is_the_one_with_the_longest_wait,
    a_limit_in_shadow_mode_stops_no_other_and_counts_what_is_served,
    a_refusal_on_one_backend_gives_back_on_the_other,
    a_shed_request_is_charged_to_none_and_a_refused_one_adds_no_load,
    a_refused_request_holds_no_slot,
    two_attributes_on_one_budget_charge_it_once,
);

const PEER: &str = "203.0.113.7";

async fn used_in(registry: &Registry, namespace: &str, key: &str) -> u64 {
    used(&registry.client(namespace, key).unwrap()).await
}

#[rate_limit(namespace = "stack-quota", per_month = 10_000, cost = reserve(2000), backend_timeout = "5s")]
#[rate_limit(namespace = "stack-global", per_minute = 1, key = global)]
#[get("/")]
async fn completion(cost: ActualCost) -> &'static str {
    cost.set(10);
    ""
}

async fn a_quota_is_not_billed_for_requests_that_a_lower_limit_refuses(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, completion).await;
    assert_eq!(app.statuses("/", 5).await, [200, 429, 429, 429, 429]);
    assert_eq!(used_in(&registry, "stack-quota", PEER).await, 10);
}

fn one_unless_bad(tenant: &str) -> actix_web::Result<u64> {
    if tenant == "bad" { Err(error::ErrorForbidden("")) } else { Ok(1) }
}

#[rate_limit(namespace = "stack-unrun", per_month = 10_000, cost = reserve(2000), backend_timeout = "5s")]
#[rate_limit(namespace = "stack-late", per_minute = arg(one_unless_bad(&tenant)?), backend_timeout = "5s")]
#[get("/{tenant}")]
async fn with_body(tenant: web::Path<String>, _: web::Json<u8>, cost: ActualCost) -> &'static str {
    cost.set(10);
    ""
}

async fn a_reservation_goes_back_when_the_handler_never_runs(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, with_body).await;
    for _ in 0..6 {
        assert_eq!(app.send(get("/a").set_json("not a number")).await.status, 400);
        assert_eq!(app.send(get("/bad").set_json(1)).await.status, 403);
    }
    assert_eq!(used_in(&registry, "stack-unrun", PEER).await, 0);
    for status in [200, 429, 429] {
        assert_eq!(app.send(get("/a").set_json(1)).await.status, status);
    }
    assert_eq!(used_in(&registry, "stack-unrun", PEER).await, 10);
}

#[rate_limit(namespace = "stack-address", per_minute = 50, backend_timeout = "5s")]
#[rate_limit(namespace = "stack-all", per_minute = 10, key = global, block_for = "1h")]
#[rate_limit(namespace = "stack-tenant", per_minute = 2, key = arg(tenant), backend_timeout = "5s")]
#[get("/{tenant}")]
async fn tenants(tenant: web::Path<u8>) -> &'static str {
    ""
}

async fn a_tenants_refusals_cost_the_others_nothing(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, tenants).await;
    assert_eq!(app.admitted("/1", 30).await, 2);
    assert_eq!(used_in(&registry, "stack-all", "").await, 2);
    for tenant in 2..=5 {
        assert_eq!(app.admitted(&format!("/{tenant}"), 2).await, 2);
    }
    assert_eq!(app.admitted("/6", 1).await, 0);
}

async fn a_limit_by_address_stays_charged_when_an_argument_is_refused(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, tenants).await;
    assert_eq!(app.admitted("/1", 7).await, 2);
    assert_eq!(used_in(&registry, "stack-address", PEER).await, 7);

    // A malformed request is no refusal, so what was decided before extraction stays charged.
    assert_eq!(app.get("/not-a-number").await.status, 404);
    assert_eq!(used_in(&registry, "stack-address", PEER).await, 8);
    assert_eq!(used_in(&registry, "stack-all", "").await, 3);
}

#[rate_limit(namespace = "stack-minute", per_minute = 1, backend_timeout = "5s")]
#[rate_limit(namespace = "stack-hour", per_hour = 1, key = header("key"))]
#[get("/")]
async fn keyed() -> &'static str {
    ""
}

async fn a_request_without_a_key_is_charged_to_none(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    assert_eq!(TestApp::with(&registry, keyed).await.statuses("/", 2).await, [400; 2]);
    assert_eq!(used_in(&registry, "stack-minute", PEER).await, 0);
}

async fn the_refusal_is_the_one_with_the_longest_wait(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, keyed).await;
    let send = |key| app.send(get("/").insert_header(("key", key)));
    assert_eq!(send("a").await.status, 200);
    for (key, namespace, wait) in
        [("a", "stack-hour", 3600), ("a", "stack-hour", 3600), ("b", "stack-minute", 60)]
    {
        let reply = send(key).await;
        assert!((wait - 5..=wait).contains(&reply.retry_after().unwrap()), "{reply:?}");
        assert_eq!(&*reply.rejection.unwrap().namespace, namespace);
    }
}

#[rate_limit(namespace = "stack-low", per_minute = 1, permissive = true, backend_timeout = "5s")]
#[rate_limit(namespace = "stack-real", per_minute = 3)]
#[rate_limit(namespace = "stack-high", per_minute = 99, permissive = true)]
#[get("/")]
async fn shadowed(info: RateLimitInfo) -> String {
    format!("{:?}", info.for_namespace("stack-low").unwrap())
}

async fn a_limit_in_shadow_mode_stops_no_other_and_counts_what_is_served(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, shadowed).await;
    for outcome in ["Admitted", "Limited", "Limited", "Too many", "Too many"] {
        assert!(app.get("/").await.body.starts_with(outcome));
    }
    for (namespace, expected) in [("stack-low", 1), ("stack-real", 3), ("stack-high", 3)] {
        assert_eq!(used_in(&registry, namespace, PEER).await, expected, "{namespace}");
    }
}

#[rate_limit(namespace = "stack-first", per_minute = 9, per_month = 9, key = global, backend_timeout = "5s")]
#[rate_limit(namespace = "stack-other", per_minute = 2, key = header("key"), backend = "other", backend_timeout = "5s")]
#[rate_limit(namespace = "stack-third", per_minute = 3)]
#[get("/")]
async fn on_two_backends() -> &'static str {
    ""
}

async fn a_refusal_on_one_backend_gives_back_on_the_other(fixture: impl Fixture) {
    let backend = fixture.backend(60).await;
    for registry in [
        Registry::builder().backend("default", backend.clone()).backend("other", Local::default()),
        Registry::builder().backend("default", Local::default()).backend("other", backend),
    ] {
        let registry = registry.build().unwrap();
        let app = TestApp::with(&registry, on_two_backends).await;
        for (key, status) in [("a", 200), ("a", 200), ("a", 429), ("b", 200), ("b", 429)] {
            assert_eq!(app.send(get("/").insert_header(("key", key))).await.status, status);
        }
        let usage = registry.client("stack-first", "").unwrap().usage().await.unwrap();
        assert_eq!([usage.windows[0].used, usage.windows[1].used], [3, 3]);
        assert_eq!(used_in(&registry, "stack-other", "b").await, 1);
    }
}

#[rate_limit(namespace = "stack-plain", per_minute = 99, key = global, backend_timeout = "5s")]
#[rate_limit(namespace = "stack-shed", per_minute = 3, key = global, strategy = suppressed)]
#[rate_limit(namespace = "stack-own", per_minute = 1, key = arg(tenant), backend_timeout = "5s")]
#[get("/{tenant}")]
async fn shedding(tenant: web::Path<u8>) -> &'static str {
    ""
}

async fn a_shed_request_is_charged_to_none_and_a_refused_one_adds_no_load(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, shedding).await;
    for (tenant, admitted) in [(1, 1), (2, 1), (3, 1), (4, 0)] {
        assert_eq!(app.admitted(&format!("/{tenant}"), 5).await, admitted, "{tenant}");
    }
    assert_eq!(used_in(&registry, "stack-plain", "").await, 3);
    assert_eq!(used_in(&registry, "stack-shed", "").await, 3);
}

#[rate_limit(namespace = "stack-slots", concurrent = 1, key = global, backend_timeout = "5s")]
#[rate_limit(namespace = "stack-once", per_minute = 1, key = arg(tenant), backend_timeout = "5s")]
#[get("/{tenant}")]
async fn with_slot(tenant: web::Path<u8>) -> &'static str {
    ""
}

async fn a_refused_request_holds_no_slot(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, with_slot).await;
    assert_eq!(app.get("/1").await.status, 200);
    let unread = app.open(get("/1")).await;
    assert_eq!((unread.status().as_u16(), app.get("/2").await.status), (429, 200));
}

#[rate_limit(namespace = "stack-twice", per_minute = 9, concurrent = 1, backend_timeout = "5s")]
#[rate_limit(namespace = "stack-twice", per_minute = 9, concurrent = 1, cost = 3, count = failures)]
#[get("/{status}")]
async fn twice(status: web::Path<u16>) -> HttpResponse {
    HttpResponse::new((*status).try_into().unwrap())
}

async fn two_attributes_on_one_budget_charge_it_once(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, twice).await;
    for (asked, status, total) in [(200, 200, 1), (403, 403, 4), (403, 403, 7), (200, 429, 7)] {
        assert_eq!(app.get(&format!("/{asked}")).await.status, status);
        assert_eq!(used_in(&registry, "stack-twice", PEER).await, total);
    }
}
