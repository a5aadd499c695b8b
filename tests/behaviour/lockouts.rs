//! Blocks that grow, and ending one.

use std::time::Duration;

use actix_trypema::{Client, ConfigError, Limit, Local, Registry, TestClock, rate_limit};
use actix_trypema_suite::{Fixture, OnLocal, on_every_backend, used};
use futures_util::future::join_all;

on_every_backend!(
    each_block_takes_the_next_length,
    unblocking_keeps_the_usage_and_starts_no_new_block
);

const MINUTE: Duration = Duration::from_mins(1);
const HOUR: Duration = Duration::from_hours(1);

#[rate_limit(namespace = "growing", per_second = 1, block_for = ["1m", "15m", "24h"])]
#[expect(dead_code, reason = "it only needs to be linked")]
async fn growing() -> &'static str {
    ""
}

/// Goes over a limit of 1 with many requests at once, and returns the minutes of the block.
async fn offend(client: &Client) -> u64 {
    let results = join_all((0..50).map(|_| client.spend(1))).await;
    assert!(results.iter().flatten().count() <= 1);
    (client.usage().await.unwrap().blocked_for.unwrap().as_secs() + 30) / 60
}

#[actix_web::test]
async fn the_lengths_start_over_at_a_reset_or_a_day_after_a_block() {
    let clock = TestClock::new();
    let registry = Registry::builder().backend("default", Local::with_clock(clock.clone()));
    let client = registry.build().unwrap().client("growing", "192.0.2.1").unwrap();
    let almost_a_day = 24 * HOUR - Duration::from_secs(1);
    for (minutes, then) in [
        (1, almost_a_day),
        (15, HOUR),
        (1440, almost_a_day),
        (1440, 24 * HOUR),
        (1, HOUR),
        (15, HOUR),
    ] {
        assert_eq!(offend(&client).await, minutes);
        clock.advance(MINUTE * minutes as u32 + then);
    }
    client.reset().await.unwrap();
    assert_eq!(offend(&client).await, 1);
}

async fn each_block_takes_the_next_length(fixture: impl Fixture) {
    let limiter = fixture.limiter(60).await.limit(Limit::per_second(1)).block_for([MINUTE, HOUR]);
    let client = limiter.build().unwrap().client("192.0.2.1").unwrap();
    for minutes in [1, 60, 60] {
        assert_eq!(offend(&client).await, minutes);
        client.unblock().await.unwrap();
        fixture.pass_ms(1050).await;
    }
    client.reset().await.unwrap();
    assert_eq!(offend(&client).await, 1);
}

async fn unblocking_keeps_the_usage_and_starts_no_new_block(fixture: impl Fixture) {
    let limiter = fixture.limiter(60).await.limit(Limit::per_minute(1)).block_for([HOUR, 9 * HOUR]);
    let client = limiter.build().unwrap().client("192.0.2.1").unwrap();
    assert_eq!(offend(&client).await, 60);
    client.block(5 * HOUR).await.unwrap();
    client.unblock().await.unwrap();
    assert!(client.spend(1).await.unwrap_err().retry_after() <= Some(MINUTE));
    assert_eq!((client.usage().await.unwrap().blocked_for, used(&client).await), (None, 1));
}

#[actix_web::test]
async fn a_list_of_lengths_that_cannot_work_is_refused() {
    for lengths in [vec![], vec![MINUTE; 17], vec![MINUTE, Duration::ZERO]] {
        let limiter = OnLocal.limiter(60).await.limit(Limit::per_second(1)).block_for(lengths);
        let error: ConfigError = limiter.build().unwrap_err();
        assert!(error.to_string().contains("block_for"), "{error}");
    }
}
