//! Several costs on one request, failures that cost nothing, and what an SDK is told of a refusal.

use std::{convert::Infallible, time::Duration};

use actix_trypema::{ActualCost, Limit, RejectionKind, rate_limit};
use actix_trypema_suite::{Fixture, TestApp, get, on_every_backend, used};
use actix_web::{HttpResponse, error::ErrorBadGateway, get, web};
use futures_util::{StreamExt, stream};

use super::{Charges, at_months_end, instance};

on_every_backend!(
    a_stream_is_billed_in_tokens_and_in_cents,
    a_server_error_costs_nothing_unless_a_cost_was_set
);

#[rate_limit(namespace = "bill-tokens", per_year = 100_000, cost = reserve(4096), backend_timeout = "9s")]
#[rate_limit(namespace = "bill-cents", per_year = 90_000, cost = reserve(arg(4096 * *price)), backend_timeout = "9s")]
#[get("/{price}")]
async fn priced(price: web::Path<u64>, cost: ActualCost) -> HttpResponse {
    HttpResponse::Ok().streaming(stream::iter(1..=100).map(move |tokens| {
        cost.set_in("bill-cents", tokens * *price);
        cost.set(tokens);
        Ok::<_, Infallible>(web::Bytes::from("token"))
    }))
}

async fn a_stream_is_billed_in_tokens_and_in_cents(fixture: impl Fixture) {
    let charges = Charges::default();
    let registry = charges.hear(instance(&fixture).await);
    let app = TestApp::with(&registry, priced).await;
    assert_eq!([app.get("/15").await.status, app.get("/30").await.status], [200, 429]);
    let charges = charges.take(2).await;
    for (namespace, cost) in [("bill-tokens", 100), ("bill-cents", 1500)] {
        assert_eq!(used(&registry.client(namespace, "203.0.113.7").unwrap()).await, cost);
        assert!(charges.iter().any(|it| (it.namespace(), it.cost()) == (namespace, cost)));
    }
}

async fn upstream(
    path: web::Path<(u16, u64)>,
    cost: ActualCost,
) -> actix_web::Result<HttpResponse> {
    let (status, tokens) = *path;
    if tokens > 0 {
        cost.set(tokens);
    }
    match status {
        502 => Err(ErrorBadGateway("The upstream failed")),
        _ => Ok(HttpResponse::new(status.try_into().unwrap())),
    }
}

#[rate_limit(namespace = "bill-failing", per_year = 100_000, cost = reserve(4096), backend_timeout = "9s")]
#[get("/attribute/{status}/{tokens}")]
async fn failing(path: web::Path<(u16, u64)>, cost: ActualCost) -> actix_web::Result<HttpResponse> {
    upstream(path, cost).await
}

async fn a_server_error_costs_nothing_unless_a_cost_was_set(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let limiter = fixture.limiter(60).await.limit(Limit::per_year(100_000)).reserve_fn(|_| 4096);
    let limiter = limiter.build().unwrap();
    let clients = [
        ("attribute", registry.client("bill-failing", "203.0.113.7").unwrap()),
        ("middleware", limiter.client("203.0.113.7").unwrap()),
    ];
    let wrapped = web::resource("/middleware/{status}/{tokens}").wrap(limiter).to(upstream);
    let app = TestApp::with(&registry, (failing, wrapped)).await;
    for (entry, client) in clients {
        for (path, total) in [("502/0", 0), ("500/0", 0), ("502/7", 21), ("499/0", 21 + 12_288)] {
            app.statuses(&format!("/{entry}/{path}"), 3).await;
            assert_eq!(used(&client).await, total, "{entry} {path}");
        }
    }
}

#[rate_limit(namespace = "bill-kinds", key = arg(*path), limit = arg(path.replace('-', "/").parse::<Limit>().unwrap()), cost = reserve(2), headers = openai)]
#[get("/{plan}")]
async fn under_any_plan(path: web::Path<String>, cost: ActualCost) -> HttpResponse {
    HttpResponse::Ok().streaming(stream::once(async move {
        drop(cost);
        Ok::<_, Infallible>(web::Bytes::new())
    }))
}

#[actix_web::test]
async fn a_refusal_tells_its_kind_and_whether_to_retry() {
    let (registry, clock) = at_months_end();
    clock.advance(Duration::from_hours(18 * 24));
    let registry = registry.build().unwrap();
    let app = TestApp::with(&registry, under_any_plan).await;
    let refusal = async |path: &str| {
        let reply = app.get(path).await;
        (reply.rejection.as_ref().unwrap().kind, reply.header("x-should-retry").map(str::to_owned))
    };
    let never = || Some("false".to_owned());
    for (path, expected) in [
        ("/2-month", (RejectionKind::Calendar, never())),
        ("/1-minute", (RejectionKind::Window, never())),
        ("/2-61s", (RejectionKind::Window, never())),
        ("/2-minute", (RejectionKind::Window, None)),
        ("/9-minute%20burst%202", (RejectionKind::Bucket, None)),
    ] {
        app.get(path).await;
        assert_eq!(refusal(path).await, expected, "{path}");
    }
    for (path, kind) in
        [("/3-month", RejectionKind::Held), ("/1%20at%20once", RejectionKind::Concurrency)]
    {
        let _running = app.open(get(path)).await;
        assert_eq!(refusal(path).await, (kind, None), "{path}");
    }
    registry.client("bill-kinds", "9-day").unwrap().block(Duration::from_hours(1)).await.unwrap();
    assert_eq!(refusal("/9-day").await, (RejectionKind::Block, never()));
}
