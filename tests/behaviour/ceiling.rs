//! `max_clients`.

use std::time::Duration;

use actix_trypema::{
    Backend, ConfigError, Local, TrypemaLimiter,
    trypema::{RateLimit, WindowSize},
};
use actix_trypema_suite::{Fixture, on_every_backend, used, within};
use futures_util::future::join_all;

on_every_backend!(past_the_ceiling_new_clients_share_budgets, the_ceiling_lifts_by_itself);

fn limiter(backend: &impl Backend, namespace: &str, rate: RateLimit) -> TrypemaLimiter {
    let limiter = TrypemaLimiter::builder(backend.clone()).namespace(namespace).rate(rate);
    let limiter = limiter.extractor_fn(|request| Ok(request.path().into()));
    limiter.backend_timeout(Duration::from_secs(9)).build().unwrap()
}

async fn admitted(limiter: &TrypemaLimiter, keys: impl Iterator<Item = String>) -> usize {
    let spends = keys.map(async |key| limiter.client(&key).unwrap().spend(1).await);
    let results = join_all(spends).await;
    assert!(
        results
            .iter()
            .all(|it| it.as_ref().map_or_else(|it| it.is_limited(), |it| it.remaining().is_some()))
    );
    results.iter().filter(|it| it.is_ok()).count()
}

fn times(key: &str, count: usize) -> impl Iterator<Item = String> {
    std::iter::repeat_n(key.to_owned(), count)
}

/// Returns how many were admitted.
async fn flood(limiter: &TrypemaLimiter, keys: usize) -> usize {
    let mut sum = 0;
    for first in (0..keys).step_by(2000) {
        sum += admitted(limiter, (first..first + 2000).map(|key| format!("invented {key}"))).await;
    }
    sum
}

async fn past_the_ceiling_new_clients_share_budgets(fixture: impl Fixture) {
    let backend = fixture.configured(3600, |builder| builder.max_clients(100)).await;
    let [flooded, other] =
        ["flooded", "other"].map(|it| limiter(&backend, it, RateLimit::per_hour_or_panic(2.0)));
    assert_eq!(admitted(&flooded, times("regular", 1)).await, 1);
    flooded.client("special").unwrap().set_limit(WindowSize::hours_or_panic(1), 5).await.unwrap();

    let admitted_of_flood = flood(&flooded, 30_000).await;
    assert!((8000..=99 + 2 * 4096).contains(&admitted_of_flood), "{admitted_of_flood}");
    assert_eq!(admitted(&flooded, times("regular", 9)).await, 1);
    assert_eq!(admitted(&flooded, times("special", 9)).await, 5);
    assert_eq!(admitted(&other, times("newcomer", 9)).await, 2);
}

async fn the_ceiling_lifts_by_itself(fixture: impl Fixture) {
    let backend = fixture.configured(2, |builder| builder.max_clients(3)).await;
    let limiter = limiter(&backend, "brief", RateLimit::per_second_or_panic(50.0));
    let has_own_budget = async |key: &str| {
        let client = limiter.client(key).unwrap();
        client.spend(1).await.is_ok() && used(&client).await > 0
    };
    for (key, expected) in [("a", true), ("b", true), ("c", true), ("d", false)] {
        assert_eq!(has_own_budget(key).await, expected);
    }
    within(5, "the first clients expire", async || has_own_budget("d").await).await;
}

#[cfg(feature = "redis")]
#[actix_web::test]
async fn redis_and_the_fallback_stop_growing_and_other_instances_clients_stay_exact() {
    let fixture = actix_trypema_suite::OnRedis::default();
    let rate = RateLimit::per_hour_or_panic(2.0);
    let elsewhere = limiter(&fixture.backend(3600).await, "api", rate);
    assert_eq!(admitted(&elsewhere, times("regular", 1)).await, 1);
    let backend = fixture.configured(3600, |builder| builder.max_clients(100)).await;
    let here = limiter(&backend, "api", rate);
    flood(&here, 30_000).await;
    assert!(fixture.keys().len() <= 1 + 100 + 4096);
    assert_eq!(admitted(&here, times("regular", 9)).await, 1);

    #[actix_trypema::rate_limit(namespace = "falls-back", per_hour = 2, key = header("key"), on_error = fallback)]
    #[expect(dead_code, reason = "it only needs to be linked")]
    async fn falls_back() -> &'static str {
        ""
    }
    let registry = actix_trypema::Registry::builder().backend("default", backend).build().unwrap();
    fixture.kill();
    let mut admitted = 0;
    for key in 0..30_000 {
        admitted += usize::from(
            registry.client("falls-back", &key.to_string()).unwrap().spend(1).await.is_ok(),
        );
    }
    assert!((8000..=100 + 2 * 4096).contains(&admitted), "{admitted}");
}

#[test]
fn a_ceiling_of_zero_is_refused() {
    let backend =
        Local::configured(WindowSize::minutes_or_panic(1), |builder| builder.max_clients(0));
    assert!(matches!(backend, Err(ConfigError::ZeroClients)));
}
