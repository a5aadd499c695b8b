//! `Client::block`.

use std::time::Duration;

use actix_trypema::{ClientError, Limit, Registry, rate_limit, trypema::WindowSize};
use actix_trypema_suite::{
    Fixture, OnLocal, TestApp, address, from, get, on_every_backend, on_every_clock, used,
};
use actix_web::get;

const HOUR: Duration = Duration::from_hours(1);

on_every_clock!(a_block_ends_by_itself_and_charges_nothing);
on_every_backend!(a_block_holds_under_every_kind_of_limit, a_block_holds_under_an_unlimited_plan);

async fn a_block_ends_by_itself_and_charges_nothing(fixture: impl Fixture) {
    let limiter =
        fixture.limiter(60).await.limit(Limit::per_hour(5000)).block_for(HOUR).build().unwrap();
    let (app, client) = (TestApp::behind(&limiter).await, limiter.client("203.0.113.7").unwrap());
    assert_eq!(app.admitted("/", 20).await, 20);
    client.block(HOUR).await.unwrap();
    client.block(Duration::from_secs(2)).await.unwrap();
    assert!(app.get("/").await.retry_after() > Some(3590));
    // No refusal has started a block of `block_for`.
    client.unblock().await.unwrap();
    client.block(Duration::from_secs(2)).await.unwrap();
    assert_eq!(app.get("/").await.status, 429);
    assert_eq!(app.send(from("203.0.113.8", "/")).await.status, 200);
    fixture.pass_ms(2050).await;
    assert_eq!((app.get("/").await.status, used(&client).await), (200, 21));
    for length in [Duration::ZERO, Duration::MAX] {
        assert!(matches!(client.block(length).await, Err(ClientError::InvalidDuration)));
    }
}

async fn a_block_holds_under_every_kind_of_limit(fixture: impl Fixture) {
    let registry = Registry::builder().backend("default", fixture.backend(60).await);
    let registry = registry.limit("blocked", Limit::per_day(9)).build().unwrap();
    let client = registry.client("blocked", "203.0.113.7").unwrap();
    let limiter = || registry.middleware_builder("blocked").unwrap().backend_timeout(HOUR);
    let ietf = limiter().headers(actix_trypema::HeaderMode::Ietf).build().unwrap();
    let apps = [TestApp::behind(&limiter().build().unwrap()).await, TestApp::behind(&ietf).await];
    for text in ["9/day", "9/month", "60/hour burst 5", "2 at once", "unlimited/day", "off"] {
        client.block(HOUR).await.unwrap();
        registry.set_limit("blocked", text.parse().unwrap()).unwrap();
        for app in &apps {
            let reply = app.get("/").await;
            assert_eq!((reply.status, reply.retry_after()), (429, Some(3600)), "{text}");
            assert!(
                reply.limit() < Some(10) && reply.header("ratelimit-policy") != Some(""),
                "{reply:?}"
            );
        }
        assert!(
            client.spend(1).await.is_err() && client.usage().await.unwrap().blocked_for.is_some()
        );
        client.reset().await.unwrap();
        assert_eq!(apps[0].get("/").await.status, 200, "{text}");
    }
}

async fn a_block_holds_under_an_unlimited_plan(fixture: impl Fixture) {
    #[rate_limit(namespace = "enterprise", limit = arg(Limit::unlimited()), key = header("x-account"), backend_timeout = "9s")]
    #[get("/")]
    async fn enterprise() -> &'static str {
        ""
    }
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, enterprise).await;
    let status = async |name| app.send(get("/").insert_header(("x-account", name))).await.status;
    let client = |name| registry.client("enterprise", name).unwrap();
    client("a").set_limit(WindowSize::minutes_or_panic(1), 0).await.unwrap();
    assert_eq!([status("a").await, status("b").await], [429, 200]);
    client("b").block(HOUR).await.unwrap();
    assert_eq!([status("b").await, status("c").await], [429, 200]);
    assert_eq!(app.get("/").await.status, 200);
}

#[actix_web::test]
async fn a_flood_of_exhausted_clients_does_not_lift_a_block() {
    let backend = OnLocal.configured(60, |builder| builder.max_clients(100)).await;
    let registry = Registry::builder().backend("default", backend).limit("few", Limit::per_day(1));
    let registry = registry.build().unwrap();
    let blocked = registry.client("few", "203.0.113.7").unwrap();
    blocked.block(HOUR).await.unwrap();
    for number in 0..20_000 {
        registry.client("few", &address(number)).unwrap().spend(1).await.unwrap();
    }
    assert!(blocked.spend(1).await.is_err());
}
