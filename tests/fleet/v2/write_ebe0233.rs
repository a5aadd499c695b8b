//! Writes `ebe0233.json`: what commit ebe0233 leaves in Redis after the traffic below. To run it, copy
//! it to `examples/write.rs` in a checkout of that commit, and `cargo run --example write --all-features`.

use std::{collections::BTreeMap, time::Duration};

use actix_trypema::{Limit, Registry};
use actix_trypema_suite::{Fixture, OnRedis, TestApp, get};
use actix_web::{App, rt::time::timeout, web};
use serde_json::json;

#[actix_web::main]
async fn main() {
    let redis = OnRedis::default();
    let limits = [
        ("bucket", "7/day burst 10"),
        ("plan", "100/month from 2026-03-20T09:00:00Z"),
        ("exports", "1/hour burst 9, 3 at once"),
        ("search", "5/minute"),
    ];
    let mut registry = Registry::builder().backend("default", redis.backend(60).await);
    for (namespace, limit) in limits {
        registry = registry.limit(namespace, limit.parse().unwrap());
    }
    let registry = registry.build().unwrap();
    let client = |namespace| registry.client(namespace, "203.0.113.7").unwrap();
    client("bucket").spend(6).await.unwrap();
    client("plan").spend(42).await.unwrap();
    client("search").block(Duration::from_hours(1)).await.unwrap();
    registry.ban("198.51.100.0/24", Duration::from_hours(2)).await.unwrap();
    registry.publish_limit("search", Limit::per_minute(8)).await.unwrap();

    // Two requests that are still running, each with a slot and two held tokens.
    let exports = registry.middleware_builder("exports").unwrap().reserve_fn(|_| 2);
    let app = App::new().wrap(exports.build().unwrap());
    let app = TestApp::new(app.default_service(web::to(std::future::pending::<String>))).await;
    let mut running = Box::pin(futures_util::future::join(app.open(get("/")), app.open(get("/"))));
    timeout(Duration::from_millis(500), &mut running).await.unwrap_err();

    let read = |key: String| {
        let value: Vec<u8> = redis.run(&format!("GET {key}"));
        (key, value.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
    };
    let keys = redis.keys().into_iter().filter(|key| key.ends_with("203.0.113.7"));
    let records: BTreeMap<_, _> = keys.map(read).collect();
    let controls: BTreeMap<String, String> = redis.run("HGETALL actix-trypema.v2:controls");
    let now = redis.run::<(u64, u64)>("TIME").0 + 1;
    println!("{:#}", json!({ "now": now, "records": records, "controls": controls }));
}
