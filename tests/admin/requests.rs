//! The page through an app, without a browser.

use std::time::Duration;

use actix_trypema::{Backend, Limit, Local, Registry, rate_limit};
use actix_trypema_suite::{Fixture, Reply, TestApp, address, from, get, on_every_backend};
use actix_web::{App, HttpRequest, http::Method, test::TestRequest, web};

const PAGE: &str = "/ops/acme/limits";

#[rate_limit(namespace = "plans", limit = arg(Limit::per_day(9)), key = header("x-account"))]
#[expect(dead_code, reason = "it only needs to be linked")]
async fn planned() -> &'static str {
    ""
}

async fn start(backend: impl Backend) -> (Registry, TestApp) {
    let registry = Registry::builder().backend("default", backend);
    let registry = registry.limit("site", Limit::per_minute(2)).build().unwrap();
    let guard = |request: &HttpRequest| !request.headers().contains_key("x-stranger");
    let scope = web::scope("/ops/{tenant}").service(registry.admin("/limits/", guard));
    (registry, TestApp::new(App::new().service(scope)).await)
}

fn post(fields: &[(&str, &str)]) -> TestRequest {
    get(PAGE).method(Method::POST).insert_header(("host", "app.test")).set_form(fields)
}

async fn submit(app: &TestApp, fields: &[(&str, &str)]) -> Reply {
    app.send(post(fields).insert_header(("origin", "https://app.test"))).await
}

const BAN: &[(&str, &str)] = &[("action", "ban"), ("range", "192.0.2.0/24"), ("length", "1h")];

on_every_backend!(it_shows_refusals_and_bans_on_any_backend);

async fn it_shows_refusals_and_bans_on_any_backend(fixture: impl Fixture) {
    let (registry, app) = start(fixture.backend(60).await).await;
    let site = TestApp::behind(&registry.middleware("site").unwrap()).await;
    assert_eq!(site.admitted("/", 3).await, 2);
    assert_eq!(submit(&app, BAN).await.status, 303);
    assert_eq!(site.send(from("192.0.2.1", "/")).await.status, 403);
    let page = app.get(PAGE).await.body;
    assert!(page.contains("Unban 192.0.2.0/24") && page.contains("203.0.113.7"));
    assert!(!page.contains(">Down<"));
}

#[actix_web::test]
async fn every_path_and_method_passes_the_guard_and_is_neither_framed_nor_cached() {
    let (registry, app) = start(Local::default()).await;
    for (path, method, status) in [
        ("", Method::GET, 200),
        ("/", Method::HEAD, 200),
        ("?namespace=site&client=192.0.2.1", Method::GET, 200),
        ("?namespace=%FF&client=%00&done=%", Method::GET, 200),
        ("/other/path", Method::GET, 404),
        ("", Method::DELETE, 405),
    ] {
        let request = || get(&format!("{PAGE}{path}")).method(method.clone());
        let stranger = app.send(request().insert_header(("x-stranger", "1"))).await;
        for (reply, status) in [(app.send(request()).await, status), (stranger, 403)] {
            assert_eq!(reply.status, status, "{path}");
            assert_eq!(reply.header("cache-control"), Some("no-store"));
            assert!(
                reply.header("content-security-policy").unwrap().contains("frame-ancestors 'none'")
            );
        }
    }
    let request = post(BAN).insert_header(("sec-fetch-site", "same-origin"));
    assert_eq!(app.send(request.insert_header(("x-stranger", "1"))).await.status, 403);
    assert!(registry.known_bans().is_empty());
}

#[actix_web::test]
async fn only_a_post_from_the_page_itself_changes_anything() {
    let (registry, app) = start(Local::default()).await;
    for headers in [
        &[][..],
        &[("origin", "null")],
        &[("origin", "https://app.test.evil.test")],
        &[("origin", "https://app.test:8443")],
        &[("origin", "https://app.test"), ("sec-fetch-site", "same-site")],
    ] {
        let request =
            headers.iter().fold(post(BAN), |request, header| request.insert_header(*header));
        assert_eq!(app.send(request).await.status, 403, "{headers:?}");
    }
    app.get(&format!("{PAGE}?action=ban&range=192.0.2.0/24&length=1h")).await;
    assert!(registry.known_bans().is_empty());
    assert_eq!(submit(&app, BAN).await.header("location"), Some("?"));
    assert_eq!(registry.known_bans().len(), 1);
}

#[actix_web::test]
async fn mistakes_are_named_and_stay_text() {
    let (_, app) = start(Local::default()).await;
    let ban = |range, length| vec![("action", "ban"), ("range", range), ("length", length)];
    let manage = |action, name, value| {
        vec![
            ("action", action),
            ("namespace", "site"),
            ("client", "192.0.2.1"),
            ("window", "1m"),
            (name, value),
        ]
    };
    for (fields, expected) in [
        (ban("\"><b>", "1h"), r#"value="&quot;&gt;&lt;b&gt;""#),
        (ban("0.0.0.0/0", "1h"), "every address"),
        (ban("192.0.2.1", "15M"), "minutes or months"),
        (ban("192.0.2.1", "20 years"), "3650 days"),
        (manage("block", "length", "0s"), "3650 days"),
        (manage("override", "limit", "-1"), "whole number"),
        (manage("explode", "x", ""), "no such action"),
        (
            vec![("action", "publish"), ("namespace", "plans"), ("limit", "5/s")],
            "comes with each request",
        ),
        (
            vec![("action", "look-up"), ("namespace", "sit"), ("key", "sk-secret")],
            "&quot;sit&quot;",
        ),
        (vec![("action", "look-up"), ("namespace", "site"), ("key", "10.0.0.0/8")], "not a range"),
    ] {
        let reply = submit(&app, &fields).await;
        assert_eq!(reply.status, 422, "{fields:?}");
        assert!(reply.body.contains(expected), "{fields:?}: {}", reply.body);
        assert!(!reply.body.contains("<b>") && !reply.body.contains("sk-secret"));
    }
    assert_eq!(submit(&app, &[("action", &"x".repeat(100_000))]).await.status, 400);
}

#[actix_web::test]
async fn empty_lists_say_what_would_appear_and_long_ones_are_searched() {
    let (registry, app) = start(Local::default()).await;
    assert_eq!(app.get(PAGE).await.body.matches("appear here").count(), 2);
    for number in 0..10_000 {
        registry.ban(&address(number), Duration::from_hours(1)).await.unwrap();
    }
    let page = app.get(PAGE).await.body;
    assert!(page.contains("first 50 of 10,000") && page.len() < 40_000);
    let last = address(9_999);
    assert!(!page.contains(&last) && page.find("ban-range") < page.find("Unban"));
    assert!(app.get(&format!("{PAGE}?find={last}")).await.body.contains(&format!("Unban {last}")));
}

#[cfg(feature = "redis")]
#[actix_web::test]
async fn while_redis_is_down_it_says_so_and_still_loads() {
    use actix_trypema_suite::OnRedis;
    let redis = OnRedis::default();
    let (_, app) = start(redis.backend(60).await).await;
    submit(&app, BAN).await;
    for stop in [actix_trypema_suite::RedisServer::pause, actix_trypema_suite::RedisServer::kill] {
        stop(&redis);
        let page = app.get(PAGE).await;
        assert_eq!(page.status, 200);
        assert!(page.body.contains(">Down<") && page.body.contains("Unban 192.0.2.0/24"));
    }
    let client = app.get(&format!("{PAGE}?namespace=site&client=192.0.2.1")).await;
    assert!(client.status == 200 && client.body.contains("Its usage cannot be read"));
    let reply = submit(&app, BAN).await;
    assert!(reply.status == 503 && reply.body.contains("may not have been made"));
}
