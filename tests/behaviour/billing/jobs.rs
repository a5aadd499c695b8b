//! Work outside requests: background jobs, and calls to another's API.

use std::time::{Duration, Instant};

use actix_trypema::{ClientError, Registry, rate_limit};
use actix_trypema_suite::{Fixture, on_databases, on_every_backend, on_redis, tests_on, within};

use super::{Charges, balance, customer, instance};

on_every_backend!(
    two_jobs_run_at_once_and_are_billed_afterwards,
    work_that_is_done_counts_past_the_limit
);

mod fleet {
    use super::*;

    on_redis!(a_429_pauses_every_instance, a_charge_that_fails_is_counted_once_the_backend_is_back);
    on_databases!(
        a_429_pauses_every_instance,
        a_charge_that_fails_is_counted_once_the_backend_is_back
    );
    tests_on!(custom, OnCustom: a_429_pauses_every_instance, a_charge_that_fails_is_counted_once_the_backend_is_back);
}

async fn two_jobs_run_at_once_and_are_billed_afterwards(fixture: impl Fixture) {
    let charges = Charges::default();
    let client = customer(&charges.hear(instance(&fixture).await), "1000/year, 2 at once");
    let (first, second) = (client.reserve(60).await.unwrap(), client.reserve(0).await.unwrap());
    assert!(client.reserve(60).await.unwrap_err().is_limited());
    second.set(75);
    std::thread::spawn(move || drop(second)).join().unwrap();
    assert_eq!(charges.costs(1).await, [75]);
    let third = client.reserve(10).await.unwrap();
    assert_eq!(client.usage().await.unwrap().running, Some(2));
    third.set(0);
    drop((first, third));
    assert_eq!(charges.costs(1).await, [60]);
    let usage = client.usage().await.unwrap();
    assert_eq!((usage.windows[0].used, usage.running), (135, Some(0)));
}

async fn work_that_is_done_counts_past_the_limit(fixture: impl Fixture) {
    let client = customer(&instance(&fixture).await.build().unwrap(), "100/hour, 10/year");
    client.grant("first", 5, None).await.unwrap();
    client.charge(18).await.unwrap();
    assert_eq!(balance(&client).await, (18, 0));
    client.spend(1).await.unwrap_err();
    // New credit is for what is spent from now on.
    client.grant("second", 5, None).await.unwrap();
    assert_eq!(client.spend(1).await.unwrap().remaining(), Some(4));
}

#[rate_limit(namespace = "bill-shed", per_minute = 5, strategy = suppressed)]
#[expect(dead_code, reason = "it only needs to be linked")]
async fn shed() -> &'static str {
    ""
}

#[actix_web::test]
async fn a_call_that_could_count_nothing_is_a_mistake() {
    let registry = Registry::default();
    let without_plan = registry.client("customers", "acme").unwrap();
    assert!(matches!(without_plan.charge(1).await, Err(ClientError::Misconfigured(_))));
    assert!(without_plan.reserve(1).await.unwrap_err().to_string().contains("with_limit"));
    let refused = registry.client("bill-shed", "192.0.2.1").unwrap().reserve(1).await.unwrap_err();
    assert!(!refused.is_limited() && refused.to_string().contains("suppressed"));
}

async fn a_429_pauses_every_instance(fixture: impl Fixture) {
    let one = customer(&instance(&fixture).await.build().unwrap(), "50/s");
    let other = customer(&instance(&fixture).await.build().unwrap(), "50/s");
    other.wait(1).await.unwrap();
    let start = Instant::now();
    one.block(Duration::from_secs(2)).await.unwrap();
    for client in [other, one] {
        client.wait(1).await.unwrap();
        assert!(start.elapsed() >= Duration::from_millis(1990));
    }
}

async fn a_charge_that_fails_is_counted_once_the_backend_is_back(fixture: impl Fixture) {
    let charges = Charges::default();
    let registry = charges.hear(instance(&fixture).await.limit("owed", "9/year".parse().unwrap()));
    let client = registry.client("owed", "acme").unwrap();
    let outage = fixture.refuse_writes();
    assert!(matches!(client.charge(5).await, Err(ClientError::Backend(_))));
    drop(outage);
    within(10, "it is counted", async || {
        client.usage().await.is_ok_and(|it| it.windows[0].used == 5)
    })
    .await;
    assert_eq!(charges.costs(1).await, [5]);
}
