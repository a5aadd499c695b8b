//! A flood of keys, and `max_clients`.

use std::time::Duration;

use actix_trypema::{
    Backend, ConfigError, Count, Limit, Local, TrypemaLimiter, TrypemaLimiterBuilder,
    trypema::WindowSize,
};
use actix_trypema_suite::{Fixture, OnLocal, TestApp, get, on_every_backend, used};
use actix_web::{App, HttpRequest, HttpResponse, web};
use futures_util::future::join_all;

on_every_backend!(
    nobody_is_refused_for_a_flood_of_failed_logins,
    a_victim_is_blocked_at_its_limit_in_a_table_full_of_blocked_accounts,
    a_flood_spares_clients_that_are_exhausted_overridden_or_running,
);

fn by_path<B: Backend>(backend: B, limit: Limit) -> TrypemaLimiterBuilder<B> {
    let limiter = TrypemaLimiter::builder(backend).namespace("flooded").limit(limit);
    limiter
        .extractor_fn(|request| Ok(request.path().into()))
        .backend_timeout(Duration::from_secs(9))
}

/// The manual's limit by account, with room for 100. The path is the account, and `?right` its password.
async fn logins(fixture: &impl Fixture) -> TestApp {
    let backend = fixture.configured(60, |builder| builder.max_clients(100)).await;
    let limiter = by_path(backend, "5/15m".parse().unwrap()).count(Count::Failures);
    let limiter = limiter.block_for(Duration::from_secs(1800)).build().unwrap();
    let login = async |request: HttpRequest| match request.query_string() {
        "right" => HttpResponse::Ok(),
        _ => HttpResponse::Unauthorized(),
    };
    TestApp::new(App::new().wrap(limiter).default_service(web::to(login))).await
}

/// One request for each of the paths, a few at a time.
async fn statuses(app: &TestApp, paths: impl Iterator<Item = String>) -> Vec<u16> {
    let mut statuses = Vec::new();
    for paths in paths.collect::<Vec<_>>().chunks(50) {
        statuses.extend(join_all(paths.iter().map(async |path| app.get(path).await.status)).await);
    }
    statuses
}

async fn nobody_is_refused_for_a_flood_of_failed_logins(fixture: impl Fixture) {
    let app = logins(&fixture).await;
    let invented = statuses(&app, (0..30_000).map(|key| format!("/invented-{key}"))).await;
    assert!(invented.iter().all(|&status| status == 401));
    assert_eq!(
        statuses(&app, (0..1000).map(|key| format!("/real-{key}?right"))).await,
        [200; 1000]
    );
}

async fn a_victim_is_blocked_at_its_limit_in_a_table_full_of_blocked_accounts(
    fixture: impl Fixture,
) {
    let app = logins(&fixture).await;
    for victim in 0..20 {
        for account in 0..120 {
            assert_eq!(app.statuses(&format!("/blocked-{victim}-{account}"), 6).await[5], 429);
        }
        let mut guesses = Vec::new();
        for guess in 0..8 {
            app.get(&format!("/invented-{victim}-{guess}")).await;
            guesses.push(app.get(&format!("/victim-{victim}")).await.status);
        }
        assert_eq!(guesses, [401, 401, 401, 401, 401, 429, 429, 429]);
    }
}

async fn a_flood_spares_clients_that_are_exhausted_overridden_or_running(fixture: impl Fixture) {
    let backend = fixture.configured(60, |builder| builder.max_clients(100)).await;
    let limiter = by_path(backend, Limit::per_hour(9)).concurrent(1).build().unwrap();
    let (app, client) = (TestApp::behind(&limiter).await, |key: &str| limiter.client(key).unwrap());
    for key in 0..40 {
        client(&format!("/exhausted-{key}")).spend(9).await.unwrap();
    }
    client("/heavy").spend(5).await.unwrap();
    client("/special").set_limit(WindowSize::hours_or_panic(1), 2).await.unwrap();
    let _running = app.open(get("/running")).await;

    for first in (0..10_000).step_by(50) {
        let keys = (first..first + 50).map(|key| format!("/invented-{key}"));
        assert!(join_all(keys.map(async |key| client(&key).spend(1).await.is_ok())).await[0]);
    }
    assert_eq!(statuses(&app, (0..40).map(|key| format!("/exhausted-{key}"))).await, [429; 40]);
    assert_eq!(app.get("/running").await.status, 429);
    assert_eq!((app.admitted("/special", 9).await, app.admitted("/heavy", 9).await), (2, 4));
    assert_eq!(app.admitted("/newcomer", 12).await, 9);
}

#[actix_web::test]
async fn the_table_holds_exactly_max_clients_and_what_it_forgets_leaves_trypema() {
    for (max_clients, limit) in [(1, "9/m"), (50, "9/m"), (5000, "9/m, 9/2m, 9/3m, 9/h, 9/month")] {
        let backend = OnLocal.configured(60, |builder| builder.max_clients(max_clients)).await;
        let limiter = by_path(backend.clone(), limit.parse().unwrap()).build().unwrap();
        let keys: Vec<_> = (0..3 * max_clients).map(|key| key.to_string()).collect();
        for key in &keys {
            limiter.client(key).unwrap().spend(1).await.unwrap();
        }
        let (mut tracked, mut in_trypema) = (0, 0);
        for key in &keys {
            tracked += used(&limiter.client(key).unwrap()).await;
            let stored = actix_trypema::derived_key("flooded", key);
            in_trypema += backend.provider().absolute().get(&stored);
        }
        assert_eq!([tracked, in_trypema], [max_clients as u64; 2]);
    }
}

#[test]
fn a_ceiling_of_zero_is_refused() {
    let backend =
        Local::configured(WindowSize::minutes_or_panic(1), |builder| builder.max_clients(0));
    assert!(matches!(backend, Err(ConfigError::ZeroClients)));
}
