//! A client's overrides, usage and reservations while its namespace's limit changes.

use actix_trypema::{ActualCost, Client, Limit, Registry, rate_limit, trypema::WindowSize};
use actix_trypema_suite::{Fixture, TestApp, get, on_every_backend, used};
use actix_web::{HttpResponse, get, web};
use futures_util::stream;

on_every_backend!(
    an_override_of_zero_holds_under_any_windows,
    clearing_and_resetting_reach_a_window_that_has_gone,
    a_hold_from_before_a_reset_takes_nothing_from_later_costs,
    a_reservation_is_settled_in_the_windows_that_held_it,
);

const PEER: &str = "203.0.113.7";

async fn changing(fixture: &impl Fixture) -> (Registry, Client) {
    let registry = Registry::builder().backend("default", fixture.backend(60).await);
    let registry = registry.limit("changing", Limit::per_minute(5)).build().unwrap();
    let client = registry.client("changing", PEER).unwrap();
    (registry, client)
}

async fn an_override_of_zero_holds_under_any_windows(fixture: impl Fixture) {
    let (registry, client) = changing(&fixture).await;
    let app = TestApp::behind(&registry.middleware("changing").unwrap()).await;
    client.set_limit(WindowSize::minutes_or_panic(1), 0).await.unwrap();
    for limit in ["5/s", "5/month", "5/s, 50/hour"] {
        registry.set_limit("changing", limit.parse().unwrap()).unwrap();
        let reply = app.get("/").await;
        assert_eq!((reply.status, reply.limit(), reply.retry_after()), (429, Some(0), None));
        let window = client.usage().await.unwrap().windows[0];
        assert_eq!((window.limit, window.overridden), (Some(0), true));
    }
    client.clear_limit().await.unwrap();
    assert_eq!(app.get("/").await.status, 200);
}

async fn clearing_and_resetting_reach_a_window_that_has_gone(fixture: impl Fixture) {
    let (registry, client) = changing(&fixture).await;
    client.set_limit(WindowSize::minutes_or_panic(1), 9).await.unwrap();
    client.spend(7).await.unwrap();
    registry.set_limit("changing", Limit::per_hour(5)).unwrap();
    client.clear_limit().await.unwrap();
    client.reset().await.unwrap();
    registry.set_limit("changing", Limit::per_minute(5)).unwrap();
    let window = client.usage().await.unwrap().windows[0];
    assert_eq!((window.used, window.limit, window.overridden), (0, Some(5), false));
}

#[rate_limit(namespace = "change-held", per_hour = 10_000, per_month = 10_000, cost = reserve(2000), backend_timeout = "5s")]
#[get("/")]
async fn streaming(cost: ActualCost) -> HttpResponse {
    HttpResponse::Ok().streaming(stream::once(async move {
        cost.set(100);
        Ok::<_, std::convert::Infallible>(web::Bytes::new())
    }))
}

async fn used_in_each_window(client: &Client) -> Vec<u64> {
    client.usage().await.unwrap().windows.iter().map(|window| window.used).collect()
}

async fn a_hold_from_before_a_reset_takes_nothing_from_later_costs(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let (app, client) =
        (TestApp::with(&registry, streaming).await, registry.client("change-held", PEER).unwrap());
    let held = app.open(get("/")).await;
    client.reset().await.unwrap();
    client.spend(1500).await.unwrap();
    let later = app.open(get("/")).await;
    actix_web::body::to_bytes(held.into_body()).await.unwrap();
    assert_eq!(used_in_each_window(&client).await, [3600; 2]);
    actix_web::body::to_bytes(later.into_body()).await.unwrap();
    assert_eq!(used_in_each_window(&client).await, [1700; 2]);
}

async fn a_reservation_is_settled_in_the_windows_that_held_it(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let (app, client) =
        (TestApp::with(&registry, streaming).await, registry.client("change-held", PEER).unwrap());
    let held = app.open(get("/")).await;
    registry.set_limit("change-held", Limit::per_day(10_000)).unwrap();
    assert_eq!(used(&client).await, 0);
    actix_web::body::to_bytes(held.into_body()).await.unwrap();
    registry.set_limit("change-held", "9000/hour, 9000/day".parse().unwrap()).unwrap();
    assert_eq!(used_in_each_window(&client).await, [100, 0]);
}
