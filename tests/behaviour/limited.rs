//! The most refused clients, on one instance.

use std::time::Duration;

use actix_trypema::{
    ClientError, ConfigError, Limit, Local, Registry, TestClock, derived_key, extract::Bearer,
    rate_limit,
};
use actix_trypema_suite::{Fixture, TestApp, from, get, on_every_backend};
use actix_web::{get, web};

on_every_backend!(clients_are_listed_by_address_digest_or_shown_key);

#[rate_limit(namespace = "top-token", per_day = 1, key = bearer, backend_timeout = "9s")]
#[get("/token")]
async fn token() -> &'static str {
    ""
}

#[rate_limit(namespace = "top-user", per_day = 1, key = arg_or_ip(Some(&*name).filter(|it| *it != "-")), backend_timeout = "9s")]
#[get("/user/{name}")]
async fn user(name: web::Path<String>) -> &'static str {
    ""
}

async fn listed(registry: &Registry) -> Vec<String> {
    let limited = registry.limited().await.unwrap();
    limited.iter().map(|it| format!("{} {} {}", it.namespace, it.key, it.refusals)).collect()
}

async fn clients_are_listed_by_address_digest_or_shown_key(fixture: impl Fixture) {
    let registry = Registry::builder().backend("default", fixture.backend(60).await);
    let registry = registry.show_keys("top-user").build().unwrap();
    let app = TestApp::with(&registry, (token, user)).await;
    let with_token = async || {
        app.send(get("/token").insert_header(("authorization", "Bearer sk-1"))).await.status
    };
    for _ in 0..6 {
        with_token().await;
    }
    app.statuses("/user/al%0Aice", 5).await;
    for _ in 0..4 {
        app.send(from("2001:db8::1", "/user/-")).await;
    }
    let bob = registry.client("top-user", "bob").unwrap();
    bob.spend(2).await.unwrap_err();
    let digest = derived_key("top-token", "sk-1");
    let expected = [
        &*format!("top-token {digest} 5"),
        "top-user al\u{fffd}ice 4",
        "top-user 2001:db8::/64 3",
        "top-user bob 1",
    ];
    assert_eq!(listed(&registry).await, expected);

    for limited in registry.limited().await.unwrap() {
        let again = registry.listed_client(&limited.namespace, &limited.client().key()).unwrap();
        assert_eq!(again.usage().await.unwrap().windows[0].used, u64::from(limited.key != "bob"));
        limited.client().reset().await.unwrap();
    }
    assert_eq!([with_token().await, app.get("/user/al%0Aice").await.status], [200; 2]);
    assert!(matches!(registry.client("top-token", &digest), Err(ClientError::InvalidKey)));
    assert!(matches!(registry.listed_client("top-token", "sk-1"), Err(ClientError::InvalidKey)));
}

#[actix_web::test]
async fn refusals_are_listed_for_ten_minutes() {
    let clock = TestClock::at("2027-01-01T00:00:00Z");
    let registry = Registry::builder().backend("default", Local::with_clock(clock.clone()));
    let registry = registry.limit("site", Limit::per_day(1)).build().unwrap();
    // A middleware with a name of its own is known to the registry too.
    let limiter =
        registry.middleware_builder("site").unwrap().namespace("renamed").build().unwrap();
    let app = TestApp::behind(&limiter).await;
    app.statuses("/", 4).await;
    for (minutes, expected) in
        [(9, &["renamed 203.0.113.7 3"][..]), (1, &["renamed 203.0.113.7 1"]), (10, &[])]
    {
        clock.advance(Duration::from_mins(minutes));
        assert_eq!(listed(&registry).await, expected);
        app.get("/").await;
    }
}

#[test]
fn credentials_cannot_be_shown() {
    let build = |namespace| {
        Registry::builder().limit("site", Limit::per_day(1)).show_keys(namespace).build()
    };
    assert!(matches!(build("top-token"), Err(ConfigError::SecretKeys(_))));
    assert!(matches!(build("top-usr"), Err(ConfigError::UnknownNamespace(_))));
    let builder = build("site").unwrap().middleware_builder("site").unwrap();
    assert!(matches!(builder.extractor(Bearer).build(), Err(ConfigError::SecretKeys(_))));
}
