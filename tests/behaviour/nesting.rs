//! A middleware around other limiters.

use std::{future::Ready, time::Duration};

use actix_trypema::{
    ActualCost, Backend, Count, Limit, Registry, TrypemaLimiter, TrypemaLimiterBuilder,
    extract::PeerIp, rate_limit,
};
use actix_trypema_suite::{Fixture, TestApp, get, on_every_backend, used};
use actix_web::{
    App, Error, FromRequest, HttpRequest, HttpResponse, dev::Payload, error, get, web,
};

on_every_backend!(
    a_slot_that_a_request_meets_twice_is_taken_once,
    a_budget_is_charged_once_rule_by_rule,
    a_reservation_that_a_request_meets_twice_is_billed_once,
    a_plain_cost_stays_inside_a_middleware_that_gives_its_own_back,
    a_middlewares_plain_charge_stays_when_an_attribute_refuses,
    a_middlewares_reservation_goes_back_when_the_handler_never_runs,
);

const PEER: &str = "203.0.113.7";

fn wrapper<B: Backend>(backend: &B, namespace: &str) -> TrypemaLimiterBuilder<B> {
    let limiter = TrypemaLimiter::builder(backend.clone()).namespace(namespace);
    limiter.extractor(PeerIp::default()).backend_timeout(Duration::from_secs(5))
}

fn registry(backend: &impl Backend) -> Registry {
    Registry::builder().backend("default", backend.clone()).build().unwrap()
}

#[rate_limit(namespace = "nest-slot", concurrent = 1, backend_timeout = "5s")]
#[get("/")]
async fn one_at_a_time() -> &'static str {
    ""
}

async fn a_slot_that_a_request_meets_twice_is_taken_once(fixture: impl Fixture) {
    let backend = fixture.backend(60).await;
    for outer in [1, 5] {
        let limiter = wrapper(&backend, "nest-slot").concurrent(outer).build().unwrap();
        let app = App::new().app_data(registry(&backend)).wrap(limiter).service(one_at_a_time);
        let app = TestApp::new(app).await;
        assert_eq!(app.statuses("/", 3).await, [200; 3]);
        let running = app.open(get("/")).await;
        assert_eq!((running.status().as_u16(), app.get("/").await.status), (200, 429));
    }
}

#[rate_limit(namespace = "nest-rules", per_minute = 6, concurrent = 2, backend_timeout = "5s")]
#[get("/")]
async fn rate_and_slots() -> &'static str {
    ""
}

async fn a_budget_is_charged_once_rule_by_rule(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app =
        App::new().app_data(registry.clone()).wrap(registry.middleware("nest-rules").unwrap());
    let app = TestApp::new(app.service(rate_and_slots)).await;
    assert_eq!(app.admitted("/", 9).await, 6);
    registry.set_limit("nest-rules", Limit::per_hour(6)).unwrap();
    assert_eq!(app.admitted("/", 9).await, 6);
}

#[rate_limit(namespace = "nest-tokens", per_hour = 1000, cost = reserve(600), backend_timeout = "5s")]
#[get("/{cost}")]
async fn reserving(path: web::Path<u64>, cost: ActualCost) -> &'static str {
    cost.set(*path);
    ""
}

async fn a_reservation_that_a_request_meets_twice_is_billed_once(fixture: impl Fixture) {
    let backend = fixture.backend(60).await;
    for estimate in [100, 600, 700] {
        let limiter = wrapper(&backend, "nest-tokens").limit(Limit::per_hour(1000));
        let limiter = limiter.reserve_fn(move |_| estimate).build().unwrap();
        let client = limiter.client(PEER).unwrap();
        let app = App::new().app_data(registry(&backend)).wrap(limiter).service(reserving);
        let app = TestApp::new(app).await;
        for (cost, total) in [(10, 10), (800, 810)] {
            assert_eq!(app.get(&format!("/{cost}")).await.status, 200);
            assert_eq!(used(&client).await, total, "{estimate}");
        }
        client.reset().await.unwrap();
    }
}

#[rate_limit(namespace = "nest-plain", per_minute = 4, backend_timeout = "5s")]
#[get("/{status}")]
async fn plain(status: web::Path<u16>) -> HttpResponse {
    HttpResponse::new((*status).try_into().unwrap())
}

async fn a_plain_cost_stays_inside_a_middleware_that_gives_its_own_back(fixture: impl Fixture) {
    let backend = fixture.backend(60).await;
    let limiter = wrapper(&backend, "nest-plain").limit(Limit::per_minute(4));
    let limiter = limiter.count(Count::Failures).build().unwrap();
    let client = limiter.client(PEER).unwrap();
    let app = App::new().app_data(registry(&backend)).wrap(limiter).service(plain);
    let app = TestApp::new(app).await;
    for (total, status) in (1..).zip([200, 403, 403, 200]) {
        assert_eq!(app.get(&format!("/{status}")).await.status, status);
        assert_eq!(used(&client).await, total);
    }
}

async fn a_middlewares_plain_charge_stays_when_an_attribute_refuses(fixture: impl Fixture) {
    let backend = fixture.backend(60).await;
    let limiter = wrapper(&backend, "nest-outer").limit(Limit::per_minute(99)).build().unwrap();
    let client = limiter.client(PEER).unwrap();
    let app = App::new().app_data(registry(&backend)).wrap(limiter).service(plain);
    assert_eq!(TestApp::new(app).await.admitted("/200", 7).await, 4);
    assert_eq!(used(&client).await, 7);
}

/// An extractor of the app's own, which always fails.
struct Unauthorized;

impl FromRequest for Unauthorized {
    type Error = Error;
    type Future = Ready<Result<Self, Error>>;

    fn from_request(_: &HttpRequest, _: &mut Payload) -> Self::Future {
        std::future::ready(Err(error::ErrorUnauthorized("")))
    }
}

#[rate_limit(namespace = "nest-closed", per_minute = arg(0_u8), backend_timeout = "5s")]
async fn closed() -> &'static str {
    ""
}

async fn a_middlewares_reservation_goes_back_when_the_handler_never_runs(fixture: impl Fixture) {
    let backend = fixture.backend(60).await;
    let limiter = wrapper(&backend, "nest-quota").limit(Limit::per_month(10_000));
    let limiter = limiter.reserve_fn(|_| 2000).build().unwrap();
    let client = limiter.client(PEER).unwrap();
    let inner = wrapper(&backend, "nest-inner").limit(Limit::per_minute(1)).cost_fn(|_| 2);
    let app = (App::new().app_data(registry(&backend)).wrap(limiter))
        .route("/attribute", web::to(closed))
        .service(web::resource("/middleware").wrap(inner.build().unwrap()).to(HttpResponse::Ok))
        .route("/body", web::to(async |_: ActualCost, _: web::Json<u8>| ""))
        .route("/own", web::to(async |_: ActualCost, _: Unauthorized| ""))
        .route("/ran", web::to(async |_: ActualCost| Err::<&str, _>(error::ErrorBadRequest(""))));
    let app = TestApp::new(app).await;
    for (path, status, total) in [
        ("/attribute", 429, 0),
        ("/middleware", 429, 0),
        ("/body", 400, 0),
        ("/own", 401, 0),
        ("/no-such-route", 404, 0),
        ("/ran", 400, 2000),
    ] {
        assert_eq!(app.send(get(path).set_json("not a number")).await.status, status);
        assert_eq!(used(&client).await, total, "{path}");
    }
}
