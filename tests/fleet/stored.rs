//! The format in Redis. Later releases must read it, so a change that fails here needs a migration.

use std::time::Duration;

use actix_trypema::{
    Redis, Registry, Strategy, TrypemaLimiter,
    extract::PeerIp,
    rate_limit,
    redis::{self, Commands},
    trypema::{RateLimit, WindowSize},
};
use actix_trypema_suite::{
    Fixture, OnRedis, RedisServer, TestApp, address, from, per_minute, sleep_ms, used, within,
};
use actix_web::get;
use futures_util::future::join_all;

use crate::calendar::Clock;

const KEY: &str = "actix-trypema.v2:test_203.0.113.7";
const SECOND: u64 = 1_000_000;

fn connection(server: &RedisServer) -> redis::Connection {
    redis::Client::open(server.url()).unwrap().get_connection().unwrap()
}

fn now(server: &RedisServer) -> u64 {
    let (seconds, micros): (u64, u64) = server.run("TIME");
    seconds * SECOND + micros
}

/// Each field is a number and its width in bytes.
fn packed(fields: &[(u64, usize)]) -> Vec<u8> {
    fields.iter().flat_map(|(number, width)| number.to_le_bytes()[..*width].to_vec()).collect()
}

#[actix_web::test]
async fn version_2_is_written() {
    let fixture = OnRedis::default();
    let limiter = fixture.limiter(60).await.rate(per_minute(5)).cost_fn(|_| 3).build().unwrap();
    let before = now(&fixture);
    TestApp::behind(&limiter).await.get("/").await;
    let value: Vec<u8> = connection(&fixture).get(KEY).unwrap();
    let written = u64::from_le_bytes([&value[..7], &[0]].concat().try_into().unwrap());
    assert!((before..now(&fixture)).contains(&written));
    let series = [(60 * 256, 5), (0, 2), (written + 60 * SECOND, 7), (3, 7)];
    assert_eq!(value, [packed(&[(written, 7), (0, 5)]), packed(&series)].concat());
}

#[actix_web::test]
async fn version_2_is_read() {
    let fixture = OnRedis::default();
    let time = now(&fixture);
    let after = |seconds| (time + seconds * SECOND, 7);
    let value = [
        packed(&[(time, 7), (0, 5)]),
        packed(&[
            (60 * 256, 5),
            (2, 2),
            after(50),
            (1, 7),
            (11, 7),
            (time - 1, 7),
            (9, 7),
            after(20),
            (2, 7),
        ]),
        packed(&[(60 * 256 + 1, 5), (0, 2), after(50), (4, 7)]),
        packed(&[(60 * 256 + 5, 5), (0, 2), (1 << 53, 7), (5, 7)]),
        packed(&[(6, 5), (0, 2), after(90), (30 * SECOND, 7)]),
    ];
    let () = connection(&fixture).set(KEY, value.concat()).unwrap();

    for (strategy, admitted, wait) in
        [(Strategy::Absolute, 2, Some(20)), (Strategy::Suppressed, 1, None)]
    {
        let limiter = fixture.limiter(60).await.rate(per_minute(1)).strategy(strategy);
        let limiter = limiter.build().unwrap();
        let app = TestApp::behind(&limiter).await;
        assert_eq!(
            (app.admitted("/", 5).await, app.get("/").await.retry_after()),
            (admitted, wait)
        );
        let usage = limiter.client("203.0.113.7").unwrap().usage().await.unwrap();
        assert!((55..60).contains(&usage.blocked_for.unwrap().as_secs()));
    }
}

/// A server with the keys of a dump, at the time that it was made.
fn restored(dump: &str) -> (RedisServer, Clock) {
    let dump: serde_json::Value = serde_json::from_str(dump).unwrap();
    let clock = Clock::at(dump["now"].as_u64().unwrap());
    let server = RedisServer::with(&[], &clock.env());
    for (key, hex) in dump["records"].as_object().unwrap() {
        let hex = hex.as_str().unwrap();
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let value: Vec<_> = (0..hex.len()).step_by(2).map(byte).collect();
        let () = connection(&server).set(key, value).unwrap();
    }
    for (field, value) in dump["controls"].as_object().into_iter().flatten() {
        let () = connection(&server)
            .hset("actix-trypema.v2:controls", field, value.as_str().unwrap())
            .unwrap();
    }
    (server, clock)
}

/// `v2/write_ebe0233.rs` has the traffic that left these keys.
#[actix_web::test]
async fn buckets_anniversaries_slots_blocks_bans_and_limits_that_commit_ebe0233_wrote_are_in_force()
{
    let (server, clock) = restored(include_str!("v2/ebe0233.json"));
    let limits = [
        ("bucket", "7/day burst 10"),
        ("exports", "1/hour burst 9, 3 at once"),
        ("plan", "100/month from 2026-03-20T09:00:00Z"),
        ("search", "5/minute"),
    ];
    let mut registry =
        Registry::builder().backend("default", Redis::connect(server.url()).await.unwrap());
    for (namespace, limit) in limits {
        registry = registry.limit(namespace, limit.parse().unwrap());
    }
    let registry = registry.build().unwrap();
    let client = |namespace| registry.client(namespace, "203.0.113.7").unwrap();

    let bucket = client("bucket").usage().await.unwrap().windows[0];
    assert!(bucket.used == 6 && (12_320..12_343).contains(&bucket.frees_in.unwrap().as_secs()));
    let exports = client("exports").usage().await.unwrap();
    assert_eq!((exports.running, exports.windows[0].used), (Some(2), 4));
    let blocked_for = client("search").spend(1).await.unwrap_err().retry_after().unwrap();
    assert!((3580..3600).contains(&blocked_for.as_secs()));
    assert_eq!(
        registry.client("search", "192.0.2.1").unwrap().spend(1).await.unwrap().remaining(),
        Some(7)
    );
    let banned = registry.client("search", "198.51.100.9").unwrap().spend(1).await.unwrap_err();
    assert!((7180..7200).contains(&banned.retry_after().unwrap().as_secs()));
    // The period turns on 20 January 2027, at 09:00.
    for (time, expected) in [(1_800_435_590, 42), (1_800_435_601, 0)] {
        clock.set(time);
        assert_eq!(used(&client("plan")).await, expected);
    }
}

/// `v2/write_05fa45f.rs` has the traffic that left these records.
#[actix_web::test]
async fn counts_blocks_slots_and_overrides_that_commit_05fa45f_wrote_are_in_force() {
    let (server, _clock) = restored(include_str!("v2/05fa45f.json"));
    let backend = Redis::connect(server.url()).await.unwrap();
    let limiter = |namespace, limit: &str| {
        let limiter = TrypemaLimiter::builder(backend.clone()).extractor(PeerIp::default());
        let limiter = limiter.backend_timeout(Duration::from_secs(5));
        limiter.namespace(namespace).limit(limit.parse().unwrap())
    };

    let exports = limiter("exports", "9/hour").concurrent(3).build().unwrap();
    let app = TestApp::behind(&exports).await;
    let third = app.open(actix_trypema_suite::get("/")).await;
    assert_eq!((third.status().as_u16(), app.get("/").await.status), (200, 429));
    assert_eq!(used(&exports.client("203.0.113.7").unwrap()).await, 3);

    let api = limiter("api", "10/minute, 100/month").build().unwrap();
    let usage = api.client("203.0.113.7").unwrap().usage().await.unwrap();
    assert_eq!([usage.windows[0].used, usage.windows[1].used], [3, 3]);
    let app = TestApp::behind(&api).await;
    assert_eq!(app.admitted("/", 12).await, 7);
    for (peer, status, limit) in [("192.0.2.1", 200, 25), ("192.0.2.2", 429, 0)] {
        let reply = app.send(from(peer, "/")).await;
        assert_eq!((reply.status, reply.limit()), (status, Some(limit)));
    }

    let feed = limiter("feed", "10/minute").strategy(Strategy::Suppressed).build().unwrap();
    assert_eq!(TestApp::behind(&feed).await.admitted("/", 12).await, 6);
    let login = limiter("login", "99/minute").block_for(Duration::from_secs(60)).build().unwrap();
    let wait = TestApp::behind(&login).await.get("/").await.retry_after().unwrap();
    assert!((1770..=1800).contains(&wait), "{wait}");
}

#[actix_web::test]
async fn a_clock_that_steps_back_never_makes_a_wait_longer_than_the_window() {
    let fixture = OnRedis::default();
    // What a server whose clock was an hour ahead left behind.
    let time = now(&fixture) + 3600 * SECOND;
    let value = packed(&[(time, 7), (0, 5), (2 * 256, 5), (0, 2), (time + 2 * SECOND, 7), (2, 7)]);
    let () = connection(&fixture).set_ex(KEY, value, 3602).unwrap();

    let limiter = fixture.limiter(2).await.rate(RateLimit::per_second_or_panic(1.0));
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    let wait = app.get("/").await.rejection.unwrap().retry_after.unwrap();
    assert!(wait <= Duration::from_secs(2) && fixture.run::<u64>(&format!("PTTL {KEY}")) <= 2000);
    actix_web::rt::time::sleep(wait).await;
    assert_eq!(app.admitted("/", 3).await, 2);
}

#[actix_web::test]
async fn a_key_expires_by_itself_unless_it_holds_an_override() {
    let fixture = OnRedis::default();
    let limiter = fixture.limiter(1).await.rate(RateLimit::per_second_or_panic(1.0));
    let limiter = limiter.block_for(Duration::from_millis(1500)).build().unwrap();
    let (app, client) = (TestApp::behind(&limiter).await, limiter.client("192.0.2.1").unwrap());
    client.set_limit(WindowSize::seconds_or_panic(1), 9).await.unwrap();
    assert_eq!(app.statuses("/", 2).await, [200, 429]);
    assert_eq!(app.send(from("192.0.2.1", "/")).await.status, 200);
    sleep_ms(1100).await;
    assert_eq!(fixture.keys().len(), 2, "the block outlasts the window");
    within(2, "the blocked key expires", async || fixture.keys().len() == 1).await;
    assert_eq!(fixture.run::<i64>("PTTL actix-trypema.v2:test_192.0.2.1"), -1);
    client.clear_limit().await.unwrap();
    within(2, "the other key expires", async || fixture.keys().is_empty()).await;
}

#[rate_limit(namespace = "search", per_minute = 10, per_hour = 100, per_day = 1000, key = header("key"), backend_timeout = "5s")]
#[get("/")]
async fn three_windows() -> &'static str {
    ""
}

#[actix_web::test]
async fn a_client_with_one_request_takes_at_most_250_bytes() {
    const CLIENTS: u32 = 12_000;
    let fixture = OnRedis::default();
    let app = TestApp::with(&fixture.registry().await, three_windows).await;
    let send =
        |client| app.send(from("192.0.2.1", "/").insert_header(("key", format!("key {client}"))));
    join_all((CLIENTS..CLIENTS + 200).map(send)).await;
    let before = fixture.stat("used_memory");
    for first in (0..CLIENTS).step_by(200) {
        join_all((first..first + 200).map(send)).await;
    }
    // The table that Redis has outgrown is freed in the background.
    let bytes = || (fixture.stat("used_memory") - before) / u64::from(CLIENTS);
    within(5, &format!("{} bytes", bytes()), async || bytes() <= 250).await;
}

#[actix_web::test]
async fn an_evicted_or_foreign_key_is_a_new_client_and_disturbs_no_other() {
    let fixture = OnRedis::default();
    let limiter = fixture.limiter(60).await.rate(per_minute(2)).build().unwrap();
    let app = TestApp::behind(&limiter).await;
    let round = async || {
        let replies = join_all((0..4).map(|client| app.send(from(&address(client), "/")))).await;
        replies.iter().map(|reply| reply.status).collect::<Vec<_>>()
    };
    assert_eq!([round().await, round().await], [[200; 4]; 2]);
    let key = |client| format!("actix-trypema.v2:test_{}", address(client));
    fixture.run::<()>(&format!("DEL {} {}", key(0), key(2)));
    fixture.run::<()>(&format!("SET {} something-else-entirely", key(1)));
    fixture.run::<()>(&format!("HSET {} a hash", key(2)));
    assert_eq!([round().await, round().await], [[200, 200, 200, 429]; 2]);
    assert_eq!(round().await, [429; 4]);
}

#[actix_web::test]
async fn a_damaged_record_is_replaced_and_the_rest_of_its_batch_is_decided() {
    let fixture = OnRedis::default();
    let limiter = crate::cluster::limiter(fixture.backend(60).await, 5, 5000);
    let (app, time) = (TestApp::behind(&limiter).await, now(&fixture));
    let after = |seconds| (time + seconds * SECOND, 7);
    // A total that is above its entries, one that is below them, and a record that is cut short.
    for (total, lasts, length) in [(900, 20, 54), (0, 0, 54), (9, 20, 50)] {
        let series = [(60 * 256, 5), (1, 2), after(50), (1, 7), (total, 7), after(lasts), (9, 7)];
        let mut value = [packed(&[(time, 7), (0, 5)]), packed(&series)].concat();
        value.truncate(length);
        fixture.run::<()>("FLUSHALL");
        let () = connection(&fixture).set(KEY, value).unwrap();
        let others = join_all((0..30).map(|client| app.send(from(&address(client), "/"))));
        let (others, own) = futures_util::future::join(others, app.at_once("/", 3)).await;
        assert!(others.iter().all(|reply| reply.status == 200), "{total} {others:?}");
        assert_eq!(own, [200; 3], "{total}");
        assert_eq!(used(&limiter.client("203.0.113.7").unwrap()).await, 3);
    }
}
