//! Billing periods: anniversaries, zones and weeks.

use std::time::{Duration, SystemTime};

use actix_trypema::{Limit, Local, Registry, TestClock};
use actix_trypema_suite::{Fixture, on_every_backend, used};

on_every_backend!(
    a_period_ends_on_its_anniversary,
    a_new_anniversary_keeps_the_usage_no_longer_than_its_period
);

/// Starting at the first time, the limit of 1 is spent, and comes back at exactly each of the others.
async fn assert_turns(limit: &str, times: &[&str]) {
    let clock = TestClock::at(times[0]);
    let registry = Registry::builder().backend("default", Local::with_clock(clock.clone()));
    let registry = registry.limit("period", limit.parse().unwrap()).build().unwrap();
    let client = registry.client("period", "alice").unwrap();
    for turn in &times[1..] {
        client.spend(1).await.unwrap();
        let wait = client.spend(1).await.unwrap_err().retry_after().unwrap();
        assert_eq!(
            TestClock::at(turn).now(),
            clock.now() + wait,
            "{limit}: not {turn} but {wait:?} after {clock:?}"
        );
        clock.advance(wait - Duration::from_nanos(1));
        client.spend(1).await.unwrap_err();
        clock.advance(Duration::from_nanos(1));
    }
}

#[actix_web::test]
async fn a_month_that_lacks_the_day_turns_on_its_last() {
    for (day, year, february) in
        [(29, 2027, 28), (30, 2027, 28), (31, 2027, 28), (29, 2028, 29), (31, 2028, 29)]
    {
        let dates = [
            format!("01-{day}"),
            format!("02-{february}"),
            format!("03-{day}"),
            format!("04-{}", day.min(30)),
        ];
        let times = dates.map(|date| format!("{year}-{date}T09:00:00Z"));
        let limit = format!("1/month from 2027-01-{day}T09:00:00Z");
        assert_turns(&limit, &times.each_ref().map(String::as_str)).await;
    }
}

#[actix_web::test]
async fn periods_run_from_their_start_in_both_directions() {
    let times = ["2026-12-20T00:00:00Z", "2027-01-15T08:30:00Z", "2027-02-15T08:30:00Z"];
    assert_turns("1/month from 2027-06-15T10:30:00+02:00", &times).await;
    let times = ["2027-01-01T00:00:00Z", "2027-01-03T00:00:00Z", "2027-01-17T00:00:00Z"];
    assert_turns("1/14d from 2027-01-17", &times).await;
}

#[actix_web::test]
async fn a_year_turns_on_the_first_of_january_or_on_its_anniversary() {
    let times = ["2027-06-01T12:00:00Z", "2028-01-01T00:00:00Z", "2029-01-01T00:00:00Z"];
    assert_turns("1/year", &times).await;
    let days = ["2026-03-01", "2027-02-28", "2028-02-29", "2029-02-28"];
    let times = days.map(|day| format!("{day}T09:00:00Z"));
    assert_turns("1/year from 2028-02-29T09:00:00Z", &times.each_ref().map(String::as_str)).await;
    let times = ["2027-01-10T00:00:00Z", "2027-02-28T15:00:00Z", "2028-02-29T15:00:00Z"];
    assert_turns("1/year from 2026-03-01T00:00:00+09:00", &times).await;
}

#[actix_web::test]
async fn a_calendar_week_starts_on_monday() {
    let times = ["2027-01-01T12:00:00Z", "2027-01-04T00:00:00Z", "2027-01-11T00:00:00Z"];
    assert_turns("1/week utc", &times).await;
    assert_turns("1/week", &[times[0], "2027-01-08T12:00:00Z"]).await;
}

#[cfg(feature = "time-zones")]
#[actix_web::test]
async fn a_zones_periods_follow_its_clock_changes() {
    for (limit, times) in [
        (
            "1/day Europe/Berlin",
            [
                "2027-03-27T12:00:00Z",
                "2027-03-27T23:00:00Z",
                "2027-03-28T22:00:00Z",
                "2027-03-29T22:00:00Z",
            ],
        ),
        (
            "1/day europe/berlin",
            [
                "2027-10-30T12:00:00Z",
                "2027-10-30T22:00:00Z",
                "2027-10-31T23:00:00Z",
                "2027-11-01T23:00:00Z",
            ],
        ),
        // The hour that is repeated is a period of its own.
        (
            "1/hour Europe/Berlin",
            [
                "2027-10-30T23:30:00Z",
                "2027-10-31T00:00:00Z",
                "2027-10-31T01:00:00Z",
                "2027-10-31T02:00:00Z",
            ],
        ),
        // Cuba's clocks skipped midnight on 10 March 2024, and showed it twice on 3 November.
        (
            "1/day America/Havana",
            [
                "2024-03-09T12:00:00Z",
                "2024-03-10T05:00:00Z",
                "2024-03-11T04:00:00Z",
                "2024-03-12T04:00:00Z",
            ],
        ),
        (
            "1/day America/Havana",
            [
                "2024-11-02T12:00:00Z",
                "2024-11-03T04:00:00Z",
                "2024-11-04T05:00:00Z",
                "2024-11-05T05:00:00Z",
            ],
        ),
        (
            "1/hour Asia/Kolkata",
            [
                "2027-01-01T00:00:00Z",
                "2027-01-01T00:30:00Z",
                "2027-01-01T01:30:00Z",
                "2027-01-01T02:30:00Z",
            ],
        ),
        (
            "1/month Europe/Berlin",
            [
                "2027-02-10T00:00:00Z",
                "2027-02-28T23:00:00Z",
                "2027-03-31T22:00:00Z",
                "2027-04-30T22:00:00Z",
            ],
        ),
        // 02:30 does not exist on 28 March.
        (
            "1/month Europe/Berlin from 2027-01-28T01:30:00Z",
            [
                "2027-02-01T00:00:00Z",
                "2027-02-28T01:30:00Z",
                "2027-03-28T01:30:00Z",
                "2027-04-28T00:30:00Z",
            ],
        ),
    ] {
        assert_turns(limit, &times).await;
    }
}

#[cfg(feature = "time-zones")]
#[actix_web::test]
async fn the_attribute_names_a_zone() {
    #[actix_trypema::rate_limit(namespace = "period-zone", per_week = 1, align = "Asia/Tokyo")]
    #[actix_web::get("/")]
    async fn weekly() -> &'static str {
        ""
    }
    let backend = Local::with_clock(TestClock::at("2027-01-03T14:59:00Z"));
    let registry = Registry::builder().backend("default", backend).build().unwrap();
    let app = actix_trypema_suite::TestApp::with(&registry, weekly).await;
    assert_eq!((app.get("/").await.status, app.get("/").await.retry_after()), (200, Some(60)));
}

fn turning_in(seconds: u64) -> Limit {
    Limit::per_month(5).starting(SystemTime::now() + Duration::from_secs(seconds))
}

async fn client(fixture: &impl Fixture) -> actix_trypema::Client {
    fixture
        .limiter(60)
        .await
        .limit(Limit::per_hour(1))
        .build()
        .unwrap()
        .client("192.0.2.1")
        .unwrap()
}

async fn a_period_ends_on_its_anniversary(fixture: impl Fixture) {
    let client = client(&fixture).await.with_limit(turning_in(3));
    client.spend(5).await.unwrap();
    let wait = client.spend(1).await.unwrap_err().retry_after().unwrap();
    assert!(wait <= Duration::from_secs(3), "{wait:?}");
    fixture.pass(wait).await;
    assert_eq!(client.spend(1).await.unwrap().remaining(), Some(4));
}

async fn a_new_anniversary_keeps_the_usage_no_longer_than_its_period(fixture: impl Fixture) {
    let client = client(&fixture).await;
    let (later, sooner) = (client.with_limit(turning_in(9000)), client.with_limit(turning_in(3)));
    later.spend(2).await.unwrap();
    assert_eq!(sooner.spend(1).await.unwrap().remaining(), Some(2));
    assert_eq!(later.spend(1).await.unwrap().remaining(), Some(1));
    fixture.pass_ms(3100).await;
    assert_eq!(used(&later).await, 1);
}
