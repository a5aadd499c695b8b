//! The app under test, and each of its routes as the model sees it.

use std::{cell::RefCell, collections::HashMap, time::Duration};

use actix_trypema::{
    ActualCost, Backend, Limit, Registry, TrypemaLimiter, extract::PeerIp, rate_limit,
};
use actix_trypema_suite::TestApp;
use actix_web::{App, HttpResponse, get, http::StatusCode, web};
use futures_channel::oneshot;

use super::{
    pace::Pace,
    reference::{
        Billing::{self, Failures, Plain, Reserved},
        LONG, Limiter,
        Point::{self, AfterExtraction, BeforeExtraction, Middleware},
        SHORT,
    },
};

pub const NAMESPACES: [&str; 4] = ["mix-address", "mix-team", "mix-user", "mix-plan"];
const ADDRESS: usize = 0;
pub const TEAM: usize = 1;
const USER: usize = 2;
pub const PLAN: usize = 3;

/// How a handler says that it has started, and hears its status and its actual cost.
pub type Control = (oneshot::Sender<()>, oneshot::Receiver<(StatusCode, Option<u64>)>);

thread_local! {
    /// For each client's next request.
    pub static CONTROLS: RefCell<HashMap<u32, Control>> = RefCell::default();
    pub static PLANS: RefCell<HashMap<u32, Limit>> = RefCell::default();
}

pub fn plan(client: u32) -> Limit {
    PLANS.with_borrow(|plans| plans[&client].clone())
}

async fn controlled(client: u32, cost: Option<ActualCost>) -> HttpResponse {
    let (started, ending) = CONTROLS.with_borrow_mut(|controls| controls.remove(&client)).unwrap();
    started.send(()).unwrap();
    let (status, actual_cost) = ending.await.unwrap();
    cost.zip(actual_cost).inspect(|(cost, actual_cost)| cost.set(*actual_cost));
    HttpResponse::new(status)
}

pub const fn limiter(budget: usize, point: Point, cost: u64, billing: Billing) -> Limiter {
    Limiter { budget, point, cost, billing, slots: None, blocks: false, fixed_window: None }
}

const BY_ADDRESS: Limiter = limiter(ADDRESS, BeforeExtraction, 1, Plain);

#[rate_limit(namespace = "mix-address", per_hour = 9, backend_timeout = "9s")]
#[get("/0/{client}")]
async fn alone(client: web::Path<u32>) -> HttpResponse {
    controlled(*client, None).await
}

#[rate_limit(namespace = "mix-team", per_hour = 9, key = header("team"), cost = reserve(4), concurrent = 2, backend_timeout = "9s")]
#[rate_limit(
    namespace = "mix-address",
    per_hour = 9,
    cost = 2,
    concurrent = 3,
    backend_timeout = "9s"
)]
#[get("/1/{client}")]
async fn stacked(client: web::Path<u32>, cost: ActualCost) -> HttpResponse {
    controlled(*client, Some(cost)).await
}

#[rate_limit(namespace = "mix-address", per_hour = 9, backend_timeout = "9s")]
#[rate_limit(namespace = "mix-team", per_hour = 9, key = header("team"), backend_timeout = "9s")]
#[rate_limit(namespace = "mix-user", per_hour = 9, key = arg(client), cost = 2, count = failures, block_for = ["90days", "180days"], backend_timeout = "9s")]
#[get("/2/{client}")]
async fn login(client: web::Path<u32>) -> HttpResponse {
    controlled(*client, None).await
}

#[rate_limit(namespace = "mix-team", per_hour = 9, key = header("team"), cost = reserve(3), concurrent = 2, backend_timeout = "9s")]
#[rate_limit(namespace = "mix-user", per_hour = 9, key = arg(client), concurrent = 1, backend_timeout = "9s")]
#[get("/3/{client}")]
async fn completion(client: web::Path<u32>, cost: ActualCost) -> HttpResponse {
    controlled(*client, Some(cost)).await
}

#[rate_limit(namespace = "mix-user", per_hour = 9, key = arg(client), backend_timeout = "9s")]
#[rate_limit(namespace = "mix-team", per_hour = 9, key = arg(client), count = failures, backend_timeout = "9s")]
#[get("/4/{client}")]
async fn both_late(client: web::Path<u32>) -> HttpResponse {
    controlled(*client, None).await
}

// No wait is as short as its `max_delay`.
#[rate_limit(namespace = "mix-plan", limit = arg(plan(*client)), key = arg(client), cost = 2, max_delay = "1ms", backend_timeout = "9s")]
#[rate_limit(namespace = "mix-user", per_hour = 9, key = arg(client), backend_timeout = "9s")]
#[rate_limit(namespace = "mix-team", per_hour = 9, key = header("team"), backend_timeout = "9s")]
#[get("/5/{client}")]
async fn planned(client: web::Path<u32>) -> HttpResponse {
    controlled(*client, None).await
}

pub const HANDLERS: [&[Limiter]; 6] = [
    &[BY_ADDRESS],
    &[
        Limiter { slots: Some(2), ..limiter(TEAM, BeforeExtraction, 4, Reserved) },
        Limiter { slots: Some(3), cost: 2, ..BY_ADDRESS },
    ],
    &[
        BY_ADDRESS,
        limiter(TEAM, BeforeExtraction, 1, Plain),
        Limiter { blocks: true, ..limiter(USER, AfterExtraction, 2, Failures) },
    ],
    &[
        Limiter { slots: Some(2), ..limiter(TEAM, BeforeExtraction, 3, Reserved) },
        Limiter { slots: Some(1), ..limiter(USER, AfterExtraction, 1, Plain) },
    ],
    &[limiter(USER, AfterExtraction, 1, Plain), limiter(TEAM, AfterExtraction, 1, Failures)],
    &[
        limiter(PLAN, AfterExtraction, 2, Plain),
        limiter(USER, AfterExtraction, 1, Plain),
        limiter(TEAM, BeforeExtraction, 1, Plain),
    ],
];

/// No middleware, and two on the budget by address, whose windows the attributes may not have.
pub const SCOPES: [&[Limiter]; 3] = [
    &[],
    &[Limiter { point: Middleware, fixed_window: Some((LONG, 40)), ..BY_ADDRESS }],
    &[Limiter { point: Middleware, slots: Some(2), fixed_window: Some((SHORT, 30)), ..BY_ADDRESS }],
];

/// Its paths are `/{scope}/{handler}/{client}`.
pub async fn app(backend: impl Backend, registry: &Registry, pace: &Pace) -> TestApp {
    let middleware = |limit| {
        let limiter = TrypemaLimiter::builder(backend.clone()).namespace(NAMESPACES[ADDRESS]);
        limiter.extractor(PeerIp::default()).limit(limit).backend_timeout(Duration::from_secs(9))
    };
    let scope =
        |path| web::scope(path).service((alone, stacked, login, completion, both_late, planned));
    let app = (App::new().app_data(registry.clone()).service(scope("/0")))
        .service(scope("/1").wrap(middleware(pace.limit(&[(LONG, 40)])).build().unwrap()))
        .service(
            scope("/2").wrap(middleware(pace.limit(&[(SHORT, 30)])).concurrent(2).build().unwrap()),
        );
    TestApp::new(app).await
}
