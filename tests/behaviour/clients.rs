//! Managing one client.

use std::time::Duration;

use actix_trypema::{
    ClientError, HeaderMode, Registry, Strategy,
    extract::{Composite, Header, PeerIp},
    rate_limit,
    trypema::WindowSize,
};
use actix_trypema_suite::{Fixture, TestApp, from, get, on_every_backend, per_minute};
use actix_web::get;

on_every_backend!(
    usage_shows_every_window_for_any_spelling_of_an_address,
    a_reset_ends_usage_block_and_remembered_refusal,
    an_override_is_enforced_and_advertised,
    the_middleware_has_the_same_api,
    usage_says_when_each_window_next_frees_something,
);

#[rate_limit(namespace = "managed", per_minute = 2, per_day = 100)]
#[get("/managed")]
async fn managed() -> &'static str {
    ""
}

#[rate_limit(namespace = "locked", per_minute = 1, block_for = "1h")]
#[get("/locked")]
async fn locked() -> &'static str {
    ""
}

fn minute() -> WindowSize {
    WindowSize::minutes_or_panic(1)
}

async fn usage_shows_every_window_for_any_spelling_of_an_address(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, managed).await;
    app.statuses("/managed", 2).await;
    app.send(from("2001:db8::1", "/managed")).await;
    for (key, used) in [
        ("203.0.113.7", 2),
        (" [::FFFF:203.0.113.7]:80 ", 2),
        ("2001:0DB8:0::beef", 1),
        ("2001:db8::/64", 1),
        ("192.0.2.1", 0),
    ] {
        let usage = registry.client("managed", key).unwrap().usage().await.unwrap();
        let windows: Vec<_> =
            usage.windows.iter().map(|w| (w.window.as_secs(), w.used, w.limit)).collect();
        assert_eq!(windows, [(60, used, Some(2)), (86_400, used, Some(100))], "{key}");
        assert_eq!(usage.blocked_for, None);
    }
}

async fn a_reset_ends_usage_block_and_remembered_refusal(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, (managed, locked)).await;
    for (namespace, limit) in [("managed", 2), ("locked", 1)] {
        let (path, client) =
            (format!("/{namespace}"), registry.client(namespace, "203.0.113.7").unwrap());
        assert_eq!(app.admitted(&path, 4).await, limit);
        let blocked_for = client.usage().await.unwrap().blocked_for;
        assert_eq!(blocked_for > Some(Duration::from_secs(3590)), namespace == "locked");
        client.reset().await.unwrap();
        assert!(client.usage().await.unwrap().windows.iter().all(|window| window.used == 0));
        assert_eq!(app.admitted(&path, 4).await, limit);
    }
}

async fn an_override_is_enforced_and_advertised(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, managed).await;
    let client = registry.client("managed", "203.0.113.7").unwrap();
    assert_eq!(app.admitted("/managed", 3).await, 2);

    client.set_limit(minute(), 5).await.unwrap();
    assert_eq!(app.get("/managed").await.limit(), Some(5));
    assert_eq!(app.admitted("/managed", 5).await, 2);
    assert_eq!(app.send(from("192.0.2.1", "/managed")).await.limit(), Some(2));
    client.reset().await.unwrap();
    let window = client.usage().await.unwrap().windows[0];
    assert_eq!((window.limit, window.overridden), (Some(5), true));

    client.set_limit(minute(), 0).await.unwrap();
    let reply = app.get("/managed").await;
    assert_eq!((reply.status, reply.limit(), reply.retry_after()), (429, Some(0), None));

    client.clear_limit().await.unwrap();
    assert_eq!(app.admitted("/managed", 5).await, 2);
}

async fn the_middleware_has_the_same_api(fixture: impl Fixture) {
    let limiter = (fixture.limiter(60).await)
        .extractor(Composite::new(Header::new("tenant").unwrap(), PeerIp::default()))
        .strategy(Strategy::Suppressed)
        .headers(HeaderMode::Ietf)
        .rate_fn(|_, _| per_minute(1))
        .build()
        .unwrap();
    let app = TestApp::behind(&limiter).await;
    let send = || app.send(get("/").insert_header(("tenant", "a|b")));
    assert_eq!((send().await.status, send().await.status), (200, 429));

    let client = limiter.client("a%7Cb|::ffff:203.0.113.7").unwrap();
    let window = client.usage().await.unwrap().windows[0];
    assert_eq!((window.used, window.limit, window.overridden), (1, None, false));
    client.set_limit(minute(), 2).await.unwrap();
    let reply = send().await;
    assert_eq!((reply.status, reply.header("ratelimit-policy")), (200, Some("\"test\";q=2;w=60")));
    client.reset().await.unwrap();
    assert_eq!(send().await.status, 200);
}

#[actix_web::test]
async fn mistakes_are_named() {
    let registry = Registry::default();
    assert!(matches!(registry.client("nowhere", "x"), Err(ClientError::UnknownNamespace(_))));
    assert!(matches!(registry.client("managed", "alice"), Err(ClientError::InvalidKey)));
    let client = registry.client("managed", "192.0.2.1").unwrap();
    let error = client.set_limit(WindowSize::hours_or_panic(1), 5).await.unwrap_err();
    assert_eq!(error.to_string(), "the client has no window of 1h; name one of its own");
}

async fn usage_says_when_each_window_next_frees_something(fixture: impl Fixture) {
    let limiter = fixture.limiter(60).await.limit("5/s, 9/m, 50/month".parse().unwrap());
    let client = limiter.build().unwrap().client("192.0.2.1").unwrap();
    client.spend(1).await.unwrap();
    actix_trypema_suite::sleep_ms(1100).await;
    let usage = client.usage().await.unwrap();
    let [second, minute, month] = [0, 1, 2].map(|index| usage.windows[index].frees_in);
    assert!(second.is_none() && (55..=58).contains(&minute.unwrap().as_secs()), "{usage:?}");
    let turn = (std::time::UNIX_EPOCH.elapsed().unwrap() + month.unwrap()).as_secs_f64();
    assert!((turn + 1.0) % 86_400.0 < 3.0, "{turn}");

    #[cfg(feature = "serde")]
    assert_eq!(
        serde_json::to_value(&usage).unwrap()["windows"][1],
        serde_json::json!({
            "window_seconds": 60, "calendar": false, "used": 1, "limit": 9, "remaining": 8, "overridden": false,
            "frees_in_seconds": minute.unwrap().as_secs_f64().ceil() as u64,
        })
    );
}

#[rate_limit(namespace = "accounts", per_minute = 1, key = header("account"))]
#[get("/accounts")]
async fn accounts() -> &'static str {
    ""
}

#[actix_web::test]
async fn a_range_or_a_stored_key_is_not_taken_for_some_other_client() {
    let registry = Registry::builder().limit("any-key", "1/m".parse().unwrap()).build().unwrap();
    let is_invalid = |namespace, key: &str| {
        matches!(registry.client(namespace, key), Err(ClientError::InvalidKey))
    };
    for range in ["198.51.100.0/24", " 198.51.100.7/24", "2001:db8::/32"] {
        assert!(is_invalid("managed", range) && is_invalid("any-key", range), "{range}");
    }
    for namespace in ["managed", "accounts", "any-key"] {
        for key in ["alice", "203.0.113.7", "2001:db8::/64", "2001:db8::1", ""] {
            let stored = actix_trypema::derived_key(namespace, key);
            assert!(is_invalid(namespace, &stored), "{stored}");
        }
    }
    // A header may hold any of these.
    for key in ["198.51.100.0/24", "accounts_hello", "accounts_", "managed_global"] {
        assert!(registry.client("accounts", key).is_ok(), "{key}");
    }
}
