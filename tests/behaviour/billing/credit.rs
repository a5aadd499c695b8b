//! Top-ups, prepaid balances and last month's total.

use std::time::{Duration, SystemTime};

use actix_trypema::{
    ClientError, Limit, Local, Registry, RejectionKind, rate_limit, trypema::WindowSize,
};
use actix_trypema_suite::{
    Fixture, TestApp, address, on_databases, on_every_backend, on_redis, tests_on,
};
use actix_web::get;
use futures_util::future::join_all;

use super::{at_months_end, balance, customer, instance};

on_every_backend!(
    credit_pays_only_for_the_longest_calendar_window,
    a_prepaid_balance_is_advertised_and_then_refuses_for_good,
    a_refund_goes_back_to_the_credit_that_paid,
    two_top_ups_at_once_both_count,
    a_grant_that_cannot_take_effect_is_an_error,
    parallel_requests_spend_each_unit_of_credit_once,
);

mod fleet {
    use super::*;

    on_redis!(a_webhook_that_is_delivered_to_two_instances_at_once_adds_once);
    on_databases!(a_webhook_that_is_delivered_to_two_instances_at_once_adds_once);
    tests_on!(custom, OnCustom: a_webhook_that_is_delivered_to_two_instances_at_once_adds_once);
}

const DAY: Duration = Duration::from_hours(24);

#[actix_web::test]
async fn a_top_up_neither_comes_back_nor_hides_an_upgrade() {
    let (registry, clock) = at_months_end();
    let registry = registry.build().unwrap();
    let (free, pro) = (customer(&registry, "10/month"), customer(&registry, "1000/month"));
    assert!(free.grant("top-up", 5, None).await.unwrap());
    assert_eq!(free.spend(13).await.unwrap().remaining(), Some(2));
    assert_eq!(pro.spend(1).await.unwrap().remaining(), Some(991));
    assert_eq!(free.spend(3).await.unwrap_err().retry_after(), Some(Duration::from_secs(60)));

    clock.advance(DAY);
    assert_eq!(free.spend(12).await.unwrap().remaining(), Some(0));
    clock.advance(28 * DAY);
    assert_eq!(free.spend(10).await.unwrap().remaining(), Some(0));
}

#[actix_web::test]
async fn credit_outlasts_a_reset_and_years_and_its_id_is_remembered_for_seven_days() {
    let (registry, clock) = at_months_end();
    let client = customer(&registry.build().unwrap(), "1000/year from 2026-03-01");
    client.grant("for good", 5, None).await.unwrap();
    let expires = Some(clock.now() + DAY);
    client.grant("trial", 20, expires).await.unwrap();
    client.spend(1010).await.unwrap();
    client.reset().await.unwrap();
    assert_eq!(balance(&client).await, (0, 15));

    clock.advance(7 * DAY - Duration::from_secs(1));
    assert!(!client.grant("trial", 20, expires).await.unwrap());
    assert!(!client.grant(" for good\n", 5, None).await.unwrap());
    clock.advance(Duration::from_secs(1));
    assert!(client.grant("for good", 5, None).await.unwrap());
    clock.advance(9000 * DAY);
    assert_eq!(balance(&client).await, (0, 10));
}

async fn credit_pays_only_for_the_longest_calendar_window(fixture: impl Fixture) {
    let client = customer(&instance(&fixture).await.build().unwrap(), "8/hour, 3/year");
    client.grant("top-up", 100, None).await.unwrap();
    assert_eq!(client.spend(7).await.unwrap().remaining(), Some(1));
    client.spend(2).await.unwrap_err();
    assert_eq!(balance(&client).await, (7, 96));
    client.set_limit(WindowSize::days_or_panic(365), 0).await.unwrap();
    assert_eq!(client.spend(1).await.unwrap_err().retry_after(), None);
}

#[rate_limit(
    namespace = "prepaid",
    per_month = 0,
    cost = 2,
    remaining_header = true,
    backend_timeout = "9s"
)]
#[get("/")]
async fn prepaid() -> &'static str {
    ""
}

async fn a_prepaid_balance_is_advertised_and_then_refuses_for_good(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, prepaid).await;
    assert_eq!(app.get("/").await.status, 429);
    registry.client("prepaid", "203.0.113.7").unwrap().grant("first", 5, None).await.unwrap();
    for (status, remaining) in [(200, 3), (200, 1), (429, 1)] {
        let reply = app.get("/").await;
        assert_eq!(
            (reply.status, reply.number("x-ratelimit-remaining")),
            (status, Some(remaining))
        );
        assert_eq!(reply.retry_after(), None);
    }
    assert_eq!(app.get("/").await.rejection.unwrap().kind, RejectionKind::Calendar);
}

async fn a_refund_goes_back_to_the_credit_that_paid(fixture: impl Fixture) {
    let client = customer(&instance(&fixture).await.build().unwrap(), "10/year");
    let soon = SystemTime::now() + Duration::from_secs(3);
    for (id, expires) in [("c", None), ("a", Some(soon)), ("b", Some(soon + DAY))] {
        client.grant(id, 5, expires).await.unwrap();
    }
    let (within_limit, past_it) =
        (client.reserve(10).await.unwrap(), client.reserve(13).await.unwrap());
    assert_eq!(balance(&client).await, (23, 2));
    // Only running jobs stand in the way.
    assert_eq!(client.spend(20).await.unwrap_err().retry_after(), Some(Duration::from_secs(1)));
    past_it.set(1);
    drop(past_it);
    within_limit.set(0);
    drop(within_limit);
    assert_eq!(balance(&client).await, (1, 14));
    fixture.pass(soon.duration_since(SystemTime::now()).unwrap() + Duration::from_millis(50)).await;
    assert_eq!(balance(&client).await, (1, 10));
    assert_eq!(client.spend(1).await.unwrap().remaining(), Some(19));
}

async fn two_top_ups_at_once_both_count(fixture: impl Fixture) {
    let client = customer(&instance(&fixture).await.build().unwrap(), "0/month");
    let granted = join_all(["one", "two"].map(|id| client.grant(id, 50, None))).await;
    assert!(granted.into_iter().all(Result::unwrap));
    assert_eq!(balance(&client).await, (0, 100));
}

async fn a_webhook_that_is_delivered_to_two_instances_at_once_adds_once(fixture: impl Fixture) {
    let one = customer(&instance(&fixture).await.build().unwrap(), "0/month");
    let other = customer(&instance(&fixture).await.build().unwrap(), "0/month");
    let ids: Vec<_> = (0..40).map(|payment| format!("pi_{payment}")).collect();
    let deliveries = ids.iter().flat_map(|id| [&one, &other].map(|it| it.grant(id, 50, None)));
    let added = join_all(deliveries).await.into_iter().map(Result::unwrap);
    assert_eq!(added.filter(|&is_added| is_added).count(), 40);
    assert_eq!(balance(&other).await, (0, 2000));
}

async fn parallel_requests_spend_each_unit_of_credit_once(fixture: impl Fixture) {
    let client = customer(&instance(&fixture).await.build().unwrap(), "20/year");
    client.grant("a", 31, Some(SystemTime::now() + DAY)).await.unwrap();
    client.grant("b", 30, None).await.unwrap();
    let jobs: Vec<_> =
        join_all((0..60).map(|_| client.reserve(3))).await.into_iter().flatten().collect();
    assert_eq!((jobs.len(), balance(&client).await), (27, (81, 0)));
    jobs.into_iter().for_each(|job| job.set(0));
    assert_eq!(balance(&client).await, (0, 61));
}

async fn a_grant_that_cannot_take_effect_is_an_error(fixture: impl Fixture) {
    let registry = instance(&fixture).await.limit("hourly", Limit::per_hour(5)).build().unwrap();
    let (client, now) = (customer(&registry, "0/month"), SystemTime::now());
    for (result, cause) in [
        (client.grant(" ", 5, None).await, "blank"),
        (client.grant("a", 0, None).await, "amount is 0"),
        (client.grant("a", 5, Some(now - DAY)).await, "has passed"),
        (client.grant("a", u64::MAX, None).await, "999,999"),
        (registry.client("hourly", "acme").unwrap().grant("a", 5, None).await, "calendar window"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    let grant =
        async |id: u32, day: u32| client.grant(&id.to_string(), 1, Some(now + day * DAY)).await;
    for id in 1..=100 {
        assert!(grant(id, id).await.unwrap());
    }
    assert!(matches!(grant(101, 101).await, Err(ClientError::TooMuchCredit)));
    for id in 101..=1000 {
        assert!(grant(id, 1).await.unwrap());
    }
    assert!(matches!(grant(1001, 1).await, Err(ClientError::TooMuchCredit)));
    assert!(!grant(500, 1).await.unwrap());
    assert_eq!(balance(&client).await, (0, 1000));
}

#[actix_web::test]
async fn a_flood_never_evicts_credit_or_the_id_that_it_was_granted_under() {
    let backend = Local::configured(WindowSize::minutes_or_panic(1), |it| it.max_clients(20));
    let registry = Registry::builder().backend("default", backend.unwrap());
    let registry = registry.limit("flooded", Limit::per_month(9)).build().unwrap();
    let [saver, spender] = ["saver", "spender"].map(|key| registry.client("flooded", key).unwrap());
    for number in 0..2000 {
        registry.client("flooded", &address(number)).unwrap().spend(9).await.unwrap();
        if number == 100 {
            saver.grant("a", 5, None).await.unwrap();
            spender.grant("a", 1, None).await.unwrap();
            spender.spend(10).await.unwrap();
        }
    }
    assert_eq!(balance(&saver).await, (0, 5));
    assert!(!spender.grant("a", 1, None).await.unwrap());
}

#[actix_web::test]
async fn a_months_total_can_be_read_until_the_next_has_ended() {
    let (registry, clock) = at_months_end();
    let client = customer(&registry.build().unwrap(), "90000/day, unlimited/month");
    let totals = async || {
        let windows = client.usage().await.unwrap().windows;
        assert_eq!(windows[0].previous, None);
        (windows[1].previous.unwrap(), windows[1].used)
    };
    client.spend(12_000).await.unwrap();
    let (cheap, dear) = (client.reserve(500).await.unwrap(), client.reserve(500).await.unwrap());
    assert_eq!(totals().await, (0, 13_000));
    clock.advance(Duration::from_secs(61));
    assert_eq!(totals().await, (13_000, 0));

    cheap.set(30);
    dear.set(507);
    drop((cheap, dear));
    assert_eq!(totals().await, (12_530, 7));
    client.reset().await.unwrap();
    client.spend(3).await.unwrap();
    clock.advance(28 * DAY - Duration::from_secs(2));
    assert_eq!(totals().await, (12_530, 3));
    clock.advance(Duration::from_secs(1));
    assert_eq!(totals().await, (3, 0));
    clock.advance(31 * DAY);
    assert_eq!(totals().await, (0, 0));
}

#[actix_web::test]
async fn a_new_billing_day_loses_nothing_from_the_total() {
    let (registry, clock) = at_months_end();
    let registry = registry.build().unwrap();
    customer(&registry, "unlimited/month").spend(500).await.unwrap();
    let client = customer(&registry, "unlimited/month from 2027-01-15");
    client.spend(20).await.unwrap();
    clock.advance(DAY);
    client.spend(1).await.unwrap();
    clock.advance(15 * DAY);
    assert_eq!(client.usage().await.unwrap().windows[0].previous, Some(521));
}
