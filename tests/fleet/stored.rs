//! The format in Redis. Later releases must read it, so a change that fails here needs a migration.

use std::time::Duration;

use actix_trypema::{Strategy, TrypemaLimiter, trypema::WindowSize};
use actix_trypema_suite::{Fixture, OnRedis, TestApp, per_minute};

async fn limiter(fixture: &OnRedis, strategy: Strategy) -> TrypemaLimiter {
    let limiter = fixture.limiter(60).await.rate(per_minute(1)).strategy(strategy);
    limiter.block_for(Duration::from_secs(90)).build().unwrap()
}

#[actix_web::test]
async fn version_1_is_written() {
    let fixture = OnRedis::default();
    for strategy in [Strategy::Suppressed, Strategy::Absolute] {
        let limiter = limiter(&fixture, strategy).await;
        TestApp::behind(&limiter).await.statuses("/", 2).await;
        let client = limiter.client("2001:db8::1").unwrap();
        client.set_limit(WindowSize::minutes_or_panic(1), 9).await.unwrap();
    }
    let mut keys = fixture.keys();
    keys.retain(|key| !key.ends_with(":sf"));
    let keys: Vec<_> =
        keys.iter().map(|key| key.strip_prefix("actix-trypema.v1").unwrap()).collect();
    assert_eq!(
        keys,
        [
            ".60s:absolute:active_entities",
            ".60s:suppressed:active_entities",
            ".60s:test_203.0.113.7:absolute:w",
            ".60s:test_203.0.113.7:suppressed:a",
            ".60s:test_203.0.113.7:suppressed:d",
            ".60s:test_203.0.113.7:suppressed:h",
            ".60s:test_203.0.113.7:suppressed:hd",
            ".60s:test_203.0.113.7:suppressed:t",
            ".60s:test_203.0.113.7:suppressed:w",
            ":overrides",
            ":test_203.0.113.7:block",
        ]
    );
    assert_eq!(fixture.run::<u64>("HGET actix-trypema.v1:overrides test_2001-db8--/64:60"), 9);
}

#[actix_web::test]
async fn version_1_is_read() {
    let fixture = OnRedis::default();
    let bucket = fixture.run::<(u64, u64)>("TIME").0 * 1000 - 30_000;
    let stem = "actix-trypema.v1.60s:test_203.0.113.7:absolute";
    for command in [
        format!("HSET {stem}:h {bucket} 3"),
        format!("ZADD {stem}:a {bucket} {bucket}"),
        format!("SET {stem}:t 3"),
        "HSET actix-trypema.v1:overrides revision 1 test_203.0.113.7:60 5".into(),
        "SET actix-trypema.v1:test_192.0.2.1:block 20000 PX 50000".into(),
    ] {
        fixture.run::<()>(&command);
    }
    let limiter = limiter(&fixture, Strategy::Absolute).await;
    assert_eq!(TestApp::behind(&limiter).await.admitted("/", 5).await, 2);
    let usage = limiter.client("192.0.2.1").unwrap().usage().await.unwrap();
    assert!((25..=30).contains(&usage.blocked_for.unwrap().as_secs()));
}
