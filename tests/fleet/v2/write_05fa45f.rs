//! Writes `05fa45f.json`: what commit 05fa45f leaves in Redis after the traffic below. To run it, copy
//! it to `examples/write.rs` in a checkout of that commit, and `cargo run --example write --all-features`.

use std::{collections::BTreeMap, time::Duration};

use actix_trypema::{Count, Strategy, trypema::WindowSize};
use actix_trypema_suite::{Fixture, OnRedis, TestApp, get, sleep_ms};
use actix_web::{App, rt::time::timeout, web};
use serde_json::json;

#[actix_web::main]
async fn main() {
    let redis = OnRedis::default();
    let limiter = async |namespace, limit: &str| {
        redis.limiter(60).await.namespace(namespace).limit(limit.parse().unwrap())
    };
    let api = limiter("api", "10/minute, 100/month").await.build().unwrap();
    let feed = limiter("feed", "10/minute").await.strategy(Strategy::Suppressed).build().unwrap();
    let login = limiter("login", "10/minute").await.block_for(Duration::from_secs(1800));
    for (limiter, requests) in [(&api, 3), (&feed, 4), (&login.build().unwrap(), 11)] {
        let app = TestApp::behind(limiter).await;
        for request in 0..requests {
            app.get("/").await;
            sleep_ms(if request == 1 { 700 } else { 0 }).await;
        }
    }
    for (peer, limit) in [("192.0.2.1", 25), ("192.0.2.2", 0)] {
        api.client(peer).unwrap().set_limit(WindowSize::minutes_or_panic(1), limit).await.unwrap();
    }

    // Two requests that are still running, each with a slot and a held cost.
    let exports = limiter("exports", "3/hour").await.concurrent(3).count(Count::Failures);
    let app = App::new().wrap(exports.build().unwrap());
    let app = TestApp::new(app.default_service(web::to(std::future::pending::<String>))).await;
    let mut running = Box::pin(futures_util::future::join(app.open(get("/")), app.open(get("/"))));
    timeout(Duration::from_millis(100), &mut running).await.unwrap_err();

    let read = |key: String| {
        let value: Vec<u8> = redis.run(&format!("GET {key}"));
        (key, value.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
    };
    let records: BTreeMap<_, _> = redis.keys().into_iter().map(read).collect();
    let now = redis.run::<(u64, u64)>("TIME").0 + 1;
    println!("{:#}", json!({ "now": now, "records": records }));
}
