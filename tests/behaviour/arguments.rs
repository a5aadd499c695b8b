//! Limits from the handler's own arguments.

use actix_trypema::rate_limit;
use actix_trypema_suite::{Fixture, TestApp, from, get, on_every_backend};
use actix_web::{post, web};
use serde_json::json;

on_every_backend!(
    an_account_is_limited_across_addresses,
    a_batch_is_charged_by_its_length_against_its_plan,
    the_address_limit_runs_first_wherever_it_stands,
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
