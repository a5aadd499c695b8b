//! Writes `keys.json`: what commit 33cdaaa leaves in Redis after the traffic below. To run it, copy
//! it to `examples/` in a checkout of that commit, and `cargo run --example write --all-features`.

use std::{collections::BTreeMap, time::Duration};

use actix_trypema::{
    Strategy,
    trypema::{RateLimit, WindowSize},
};
use actix_trypema_suite::{Fixture, OnRedis, TestApp, from, per_minute, sleep_ms};
use serde_json::json;

#[actix_web::main]
async fn main() {
    let redis = OnRedis::default();
    let hourly = RateLimit::per_hour_or_panic(10.0);
    let minute =
        async |namespace| redis.limiter(60).await.namespace(namespace).rate(per_minute(10));
    let api = minute("api").await.build().unwrap();
    let api_hourly = redis.limiter(3600).await.namespace("api").rate(hourly).build().unwrap();
    let feed = minute("feed").await.strategy(Strategy::Suppressed).build().unwrap();
    let login = minute("login").await.block_for(Duration::from_secs(1800)).build().unwrap();

    for (limiter, peer, requests) in [
        (&api, "203.0.113.7", 3),
        (&api, "2001:db8::1", 10),
        (&api_hourly, "203.0.113.7", 8),
        (&feed, "203.0.113.7", 4),
        (&feed, "203.0.113.8", 13),
        (&login, "203.0.113.7", 11),
    ] {
        let app = TestApp::behind(limiter).await;
        for request in 0..requests {
            app.send(from(peer, "/")).await;
            sleep_ms(if request == 1 { 700 } else { 0 }).await;
        }
    }
    for (peer, limit) in [("192.0.2.1", 25), ("192.0.2.2", 0)] {
        api.client(peer).unwrap().set_limit(WindowSize::minutes_or_panic(1), limit).await.unwrap();
    }

    let read = |key: String| {
        let kind: String = redis.run(&format!("TYPE {key}"));
        let pairs = |command: String| json!(redis.run::<BTreeMap<String, String>>(&command));
        let value = match &*kind {
            "hash" => pairs(format!("HGETALL {key}")),
            "zset" => pairs(format!("ZRANGE {key} 0 -1 WITHSCORES")),
            _ => json!(redis.run::<String>(&format!("GET {key}"))),
        };
        let ttl: i64 = redis.run(&format!("PTTL {key}"));
        json!({ "key": key, "type": kind, "ttl": ttl, "value": value }).to_string()
    };
    let keys: Vec<_> = redis.keys().into_iter().map(read).collect();
    let now = redis.run::<(u64, u64)>("TIME").0 * 1000 + 1000;
    println!("{{\"now\":{now},\"keys\":[\n{}\n]}}", keys.join(",\n"));
}
