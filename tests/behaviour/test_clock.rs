//! What follows a `TestClock`.

use std::time::{Duration, UNIX_EPOCH};

use actix_trypema::{
    ConfigError, Limit, Local, Registry, Strategy, TestClock, TrypemaLimiter, extract::PeerIp,
    rate_limit,
};
use actix_trypema_suite::{TestApp, sleep_ms};
use actix_web::get;
use futures_util::FutureExt;

fn registry(clock: &TestClock) -> Registry {
    Registry::builder().backend("default", Local::with_clock(clock.clone())).build().unwrap()
}

#[rate_limit(namespace = "clock-block", per_minute = 1, block_for = "1h")]
#[get("/")]
async fn blocking() -> &'static str {
    ""
}

#[actix_web::test]
async fn a_block_lasts_exactly_its_hour() {
    let clock = TestClock::new();
    let app = TestApp::with(&registry(&clock), blocking).await;
    assert_eq!(app.statuses("/", 2).await, [200, 429]);
    clock.advance(Duration::from_secs(3599));
    assert_eq!(app.get("/").await.retry_after(), Some(1));
    clock.advance(Duration::from_secs(1));
    assert_eq!(app.get("/").await.status, 200);
}

#[rate_limit(namespace = "clock-month", per_month = 2, headers = github)]
#[get("/")]
async fn monthly() -> &'static str {
    ""
}

#[actix_web::test]
async fn a_month_turns_and_headers_tell_the_clocks_time() {
    let clock = TestClock::at("2027-01-31T23:59:00Z");
    let app = TestApp::with(&registry(&clock), monthly).await;
    let now = || clock.now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    for wait in [60, 28 * 86_400] {
        assert_eq!(app.admitted("/", 3).await, 2);
        let reply = app.get("/").await;
        let told = (reply.retry_after(), reply.number("x-ratelimit-reset"));
        assert_eq!(told, (Some(wait), Some(now() + wait)));
        clock.advance(Duration::from_secs(wait));
    }
}

#[rate_limit(namespace = "clock-second", per_second = 1)]
#[get("/")]
async fn every_second() -> &'static str {
    ""
}

#[actix_web::test]
async fn time_stands_still_and_a_waiter_wakes_when_it_is_advanced() {
    let clock = TestClock::new();
    let client = registry(&clock).client("clock-second", "192.0.2.1").unwrap();
    client.spend(1).await.unwrap();
    let waiter = client.clone();
    let mut waiter = actix_web::rt::spawn(async move { waiter.wait(1).await.is_ok() });
    clock.advance(Duration::from_millis(999));
    sleep_ms(50).await;
    assert!((&mut waiter).now_or_never().is_none());
    clock.advance(Duration::from_millis(1));
    assert!(waiter.await.unwrap());
    assert_eq!(client.spend(1).await.unwrap_err().retry_after(), Some(Duration::from_secs(1)));
}

#[test]
fn the_suppressed_strategy_is_refused() {
    let limiter = TrypemaLimiter::builder(Local::with_clock(TestClock::new()))
        .namespace("shed")
        .extractor(PeerIp::default())
        .limit(Limit::per_minute(5))
        .strategy(Strategy::Suppressed);
    assert!(matches!(limiter.build(), Err(ConfigError::SuppressedTestClock)));
}

#[test]
#[should_panic(expected = "\"31 January\" is not a time in UTC")]
fn a_text_that_is_no_time_panics_with_an_example() {
    let _ = TestClock::at("31 January");
}
