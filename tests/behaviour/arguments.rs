//! Limits from the handler's own arguments.

use actix_trypema::rate_limit;
use actix_trypema_suite::{Fixture, TestApp, from, get, on_every_backend};
use actix_web::{get, post, web};
use serde_json::json;

on_every_backend!(
    an_account_is_limited_across_addresses,
    a_batch_is_charged_by_its_length_against_its_plan,
    the_address_limit_runs_first_wherever_it_stands,
    a_quota_of_none_is_counted_and_not_limited,
);

#[derive(serde::Deserialize)]
struct Login {
    email: String,
}

#[rate_limit(namespace = "account", per_minute = 2, key = arg(form.email.to_lowercase()))]
#[rate_limit(namespace = "address", per_minute = 4)]
#[post("/login")]
async fn login(form: web::Json<Login>) -> String {
    form.into_inner().email
}

#[derive(serde::Deserialize)]
struct Plan {
    name: String,
    quota: u16,
}

#[rate_limit(
    namespace = "plans",
    key = arg(plan.name),
    cost = arg(items.len()),
    per_minute = arg(if plan.name == "pro" { 1000 } else { 100 }),
    per_day = arg(plan.quota),
)]
#[post("/batch")]
async fn batch(web::Query(plan): web::Query<Plan>, web::Json(items): web::Json<Vec<u8>>) -> String {
    plan.name + &items.into_iter().sum::<u8>().to_string()
}

async fn an_account_is_limited_across_addresses(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, login).await;
    for (peer, email, status) in [
        ("192.0.2.1", "A@example.com", 200),
        ("192.0.2.2", "a@example.com", 200),
        ("192.0.2.3", "a@EXAMPLE.com", 429),
        ("192.0.2.3", "b@example.com", 200),
    ] {
        let request = from(peer, "/login").method("POST".parse().unwrap());
        let reply = app.send(request.set_json(json!({ "email": email }))).await;
        assert_eq!(reply.status, status);
        assert_eq!(reply.body == email, status == 200);
    }
}

async fn a_batch_is_charged_by_its_length_against_its_plan(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, batch).await;
    let send = async |query: &str, items: &[u8]| {
        app.send(get(&format!("/batch?{query}")).method("POST".parse().unwrap()).set_json(items))
            .await
    };
    let reply = send("name=free&quota=5", &[1, 2, 3]).await;
    assert_eq!((&*reply.body, reply.limit()), ("free6", Some(5)));
    assert_eq!(send("name=free&quota=5", &[1, 2, 3]).await.status, 429);
    assert_eq!(send("name=free&quota=5", &[1, 2]).await.status, 200);
    assert_eq!(send("name=pro&quota=9999", &[1]).await.limit(), Some(1000));

    let reply = send("name=closed&quota=0", &[1]).await;
    assert_eq!((reply.status, reply.limit(), reply.retry_after()), (429, Some(0), None));
}

async fn the_address_limit_runs_first_wherever_it_stands(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, login).await;
    for status in [400, 400, 400, 400, 429] {
        let request = get("/login").method("POST".parse().unwrap());
        let malformed =
            request.insert_header(("content-type", "application/json")).set_payload("{");
        let reply = app.send(malformed).await;
        assert_eq!((reply.status, reply.limit()), (status, Some(4)));
    }
}

#[derive(serde::Deserialize)]
struct Quotas {
    minute: Option<u32>,
    unlimited: bool,
}

#[rate_limit(
    namespace = "optional",
    per_minute = arg(query.minute),
    per_day = arg(if query.unlimited { None } else { Some(50) }),
    headers = ietf,
)]
#[get("/")]
async fn optional(query: web::Query<Quotas>) -> &'static str {
    ""
}

async fn a_quota_of_none_is_counted_and_not_limited(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, optional).await;
    let reply = app.get("/?unlimited=false").await;
    assert_eq!(reply.header("ratelimit-policy"), Some(r#""optional.86400s";q=50;w=86400"#));
    assert_eq!(app.admitted("/?unlimited=true", 60).await, 60);
    assert_eq!(app.get("/?unlimited=true").await.limiter_headers(), [""; 0]);
    assert_eq!(app.admitted("/?unlimited=true&minute=64", 5).await, 2);
}

async fn quota_of(plan: &str) -> actix_web::Result<u64> {
    actix_web::rt::task::yield_now().await;
    plan.parse().map_err(actix_web::error::ErrorPaymentRequired)
}

#[actix_web::test]
async fn an_argument_may_await_and_fail() {
    #[rate_limit(namespace = "outer", per_minute = 9)]
    #[rate_limit(namespace = "looked-up", per_minute = arg(quota_of(&plan).await?))]
    #[get("/{plan}")]
    async fn handler(plan: web::Path<String>) -> String {
        plan.into_inner()
    }
    let app = TestApp::fresh(handler).await;
    let reply = app.get("/none").await;
    assert_eq!((reply.status, reply.limit()), (402, Some(9)));
    assert_eq!(app.admitted("/2", 3).await, 2);
}

#[actix_web::test]
async fn a_rate_or_a_cost_may_call_a_function_once() {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
    static CALLS: AtomicU32 = AtomicU32::new(0);

    #[rate_limit(namespace = "called", per_minute = 6 + CALLS.fetch_add(1, Relaxed), cost = "ab".len())]
    #[get("/")]
    async fn handler() -> &'static str {
        ""
    }
    for _ in 0..2 {
        assert_eq!(TestApp::fresh(handler).await.admitted("/", 5).await, 3);
    }
}
