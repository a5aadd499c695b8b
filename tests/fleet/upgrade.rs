//! The import of format v1, from keys that commit 33cdaaa wrote. `v1/write.rs` has their traffic.

use std::time::Duration;

use actix_trypema::{
    Redis, Strategy, TrypemaLimiter,
    extract::PeerIp,
    redis::{Client, aio::ConnectionManager},
    trypema::{RateLimit, WindowSize},
};
use actix_trypema_suite::{
    RedisServer, TestApp, address, from, on_redis, per_minute, used, within,
};
use futures_util::future::join_all;
use serde_json::Value;

use crate::Shared;

on_redis!(
    everything_is_imported_once_by_instances_that_start_together,
    what_was_reset_or_cleared_does_not_come_back,
    what_an_old_instance_adds_is_imported_and_its_own_counts_stay,
);

/// Loads the keys as if they had been written `age` seconds ago.
fn load(server: &RedisServer, age: u64) {
    let dump: Value = serde_json::from_str(include_str!("v1/keys.json")).unwrap();
    let now = (server.run::<(u64, u64)>("TIME").0 - age) * 1000;
    let shift = |text: &str| match text.parse::<u64>() {
        Ok(time) if text.len() == 13 => (time + now - dump["now"].as_u64().unwrap()).to_string(),
        _ => text.to_owned(),
    };
    for entry in dump["keys"].as_array().unwrap() {
        let key = entry["key"].as_str().unwrap();
        for (field, value) in entry["value"].as_object().into_iter().flatten() {
            let (field, value) = (shift(field), shift(value.as_str().unwrap()));
            server.run::<()>(&match entry["type"].as_str() {
                Some("hash") => format!("HSET {key} {field} {value}"),
                _ => format!("ZADD {key} {value} {field}"),
            });
        }
        if let Some(value) = entry["value"].as_str() {
            server.run::<()>(&format!("SET {key} {value}"));
        }
        if let Some(ttl) = entry["ttl"].as_u64() {
            server.run::<()>(&format!("PEXPIRE {key} {}", ttl.saturating_sub(age * 1000)));
        }
    }
}

async fn limiter(fixture: &impl Shared, namespace: &str) -> TrypemaLimiter {
    let limiter = fixture.limiter(60).await.namespace(namespace).rate(per_minute(10));
    let limiter = match namespace {
        "feed" => limiter.strategy(Strategy::Suppressed),
        "login" => limiter.block_for(Duration::from_secs(1800)),
        _ => limiter,
    };
    limiter.build().unwrap()
}

async fn admitted(limiter: &TrypemaLimiter, peer: &str) -> usize {
    let app = TestApp::behind(limiter).await;
    let replies = join_all((0..30).map(|_| app.send(from(peer, "/")))).await;
    replies.iter().filter(|reply| reply.status == 200).count()
}

async fn everything_is_imported_once_by_instances_that_start_together(fixture: impl Shared) {
    load(&fixture, 20);
    let limiters =
        join_all(["api", "feed", "login", "api", "feed", "api"].map(|it| limiter(&fixture, it)));
    let [api, feed, login, ..] = &limiters.await[..] else { unreachable!() };
    let refusal = TestApp::behind(api).await.send(from("2001:db8::9", "/")).await;
    assert!((30..=36).contains(&refusal.retry_after().unwrap()), "{refusal:?}");
    for (limiter, peer, left) in [
        (api, "203.0.113.7", 7),
        (api, "192.0.2.1", 25),
        (api, "192.0.2.2", 0),
        (feed, "203.0.113.7", 6),
        (feed, "203.0.113.8", 0),
    ] {
        assert_eq!(admitted(limiter, peer).await, left, "{limiter:?} {peer}");
    }
    assert_eq!(used(&feed.client("203.0.113.8").unwrap()).await, 10);
    assert!(
        (1770..=1780).contains(&TestApp::behind(login).await.get("/").await.retry_after().unwrap())
    );
    let hourly =
        fixture.limiter(3600).await.namespace("api").rate(RateLimit::per_hour_or_panic(10.0));
    assert_eq!(admitted(&hourly.build().unwrap(), "203.0.113.7").await, 2);

    let expires =
        |key: &String| !key.contains(".v1") || fixture.run::<i64>(&format!("PTTL {key}")) != -1;
    within(5, "every old key expires", async || fixture.keys().iter().all(expires)).await;
}

async fn what_was_reset_or_cleared_does_not_come_back(fixture: impl Shared) {
    load(&fixture, 0);
    let (api, login) = (limiter(&fixture, "api").await, limiter(&fixture, "login").await);
    api.client("192.0.2.2").unwrap().clear_limit().await.unwrap();
    api.client("192.0.2.1").unwrap().set_limit(WindowSize::minutes_or_panic(1), 4).await.unwrap();
    login.client("203.0.113.7").unwrap().reset().await.unwrap();

    let (api, login) = (limiter(&fixture, "api").await, limiter(&fixture, "login").await);
    assert_eq!((admitted(&api, "192.0.2.2").await, admitted(&api, "192.0.2.1").await), (10, 4));
    assert_eq!(admitted(&login, "203.0.113.7").await, 10);
}

async fn what_an_old_instance_adds_is_imported_and_its_own_counts_stay(fixture: impl Shared) {
    load(&fixture, 0);
    let client = limiter(&fixture, "api").await.client("203.0.113.7").unwrap();
    assert_eq!(used(&client).await, 3);
    let stem = "actix-trypema.v1.60s:api_203.0.113.7:absolute";
    assert_eq!(fixture.run::<u64>(&format!("GET {stem}:t")), 3);

    let bucket = &fixture.run::<Vec<String>>(&format!("HKEYS {stem}:h"))[0];
    fixture.run::<()>(&format!("HINCRBY {stem}:h {bucket} 2"));
    assert_eq!([used(&client).await, used(&client).await], [5; 2]);
}

#[actix_web::test]
async fn the_first_decision_does_not_wait_for_the_scan() {
    let server = RedisServer::with_options(&["--rename-command", "SCAN", ""]);
    load(&server, 0);
    let connection = ConnectionManager::new(Client::open(server.url()).unwrap()).await.unwrap();
    let backend = Redis::new(connection, WindowSize::minutes_or_panic(1)).unwrap();
    let limiter = TrypemaLimiter::builder(backend).namespace("api").extractor(PeerIp::default());
    let limiter =
        limiter.rate(per_minute(10)).backend_timeout(Duration::from_secs(5)).build().unwrap();
    assert_eq!(
        (admitted(&limiter, "203.0.113.7").await, admitted(&limiter, "192.0.2.2").await),
        (7, 0)
    );
}

#[actix_web::test]
async fn the_scan_imports_clients_that_do_not_call_and_removes_what_has_expired() {
    let server = RedisServer::default();
    load(&server, 120);
    for first in (0..3000).step_by(100) {
        let fields = (first..first + 100).map(|client| format!(" api_{}:60 7", address(client)));
        server.run::<()>(&format!("HSET actix-trypema.v1:overrides{}", fields.collect::<String>()));
    }
    let _backend = Redis::connect(server.url()).await.unwrap();
    let count = |part| server.keys().iter().filter(|key| key.contains(part)).count();
    // The overrides, the hourly count and the block.
    within(9, "all is imported", async || (count(".v2:"), count(".60s:api_")) == (3002 + 2, 0))
        .await;
}

/// Too many keys to see in one `SCAN`.
fn crowded(options: &[&str]) -> RedisServer {
    let server = RedisServer::with_options(&[options, &["--enable-debug-command", "yes"]].concat());
    server.run::<()>("DEBUG POPULATE 100000");
    server
}

#[actix_web::test]
async fn a_redis_without_old_keys_is_not_scanned_and_runs_no_second_script() {
    for server in [crowded(&[]), crowded(&["--rename-command", "SCAN", ""])] {
        let backend = Redis::connect(server.url()).await.unwrap();
        let app = TestApp::behind(&crate::cluster::limiter(backend, 99, 5000)).await;
        let before = server.script_calls();
        assert_eq!(app.admitted("/", 20).await, 20);
        assert_eq!(server.script_calls() - before, 20);
        assert!(server.calls_of("scan") <= 1);
    }
}

#[actix_web::test]
async fn old_counts_are_found_among_many_other_keys_whatever_their_window() {
    let server = crowded(&[]);
    load(&server, 0);
    for key in server.run::<Vec<String>>("KEYS actix-trypema.v1*") {
        server.run::<()>(&match key.contains(".3600s:") {
            true => format!("RENAME {key} {}", key.replace(".3600s:", ".777s:")),
            false => format!("DEL {key}"),
        });
    }
    let limiter = TrypemaLimiter::builder(Redis::connect(server.url()).await.unwrap());
    let limiter = limiter.namespace("api").extractor(PeerIp::default());
    let limiter = limiter.limit("10/777s".parse().unwrap()).backend_timeout(Duration::from_secs(5));
    let limiter = limiter.build().unwrap();
    assert_eq!(admitted(&limiter, "203.0.113.7").await, 2);
    let index = "PTTL actix-trypema.v1.777s:absolute:active_entities";
    within(20, "the scan reaches the old keys", async || server.run::<i64>(index) > 0).await;
}
