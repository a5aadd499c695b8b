//! What we tell a client is true.

use std::time::Duration;

use actix_trypema::{Count, RateLimitInfo, Strategy, rate_limit};
use actix_trypema_suite::{
    Fixture, OnLocal, Reply, TestApp, get, header_number, on_every_backend, on_every_clock,
    per_minute,
};
use actix_web::{App, get, web};

on_every_backend!(
    the_wait_covers_every_window,
    a_refusal_says_what_remains,
    what_remains_is_told_after_a_success_is_given_back,
);
on_every_clock!(the_window_with_the_least_left_is_shown);

fn standing(reply: &Reply) -> (Option<u64>, Option<u64>) {
    (reply.limit(), reply.number("x-ratelimit-remaining"))
}

#[rate_limit(namespace = "both", limit = 2, window = "2s", per_hour = 2)]
#[get("/plain")]
async fn both() -> &'static str {
    ""
}

#[rate_limit(namespace = "both-blocked", limit = 2, window = "2s", per_hour = 2, block_for = "9s")]
#[get("/blocked")]
async fn both_blocked() -> &'static str {
    ""
}

#[rate_limit(namespace = "both-shed", limit = 2, window = "2s", per_hour = 2, block_for = "9s", strategy = suppressed)]
#[get("/shed")]
async fn both_shed() -> &'static str {
    ""
}

async fn the_wait_covers_every_window(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, (both, both_blocked, both_shed)).await;
    for path in ["/plain", "/blocked", "/shed"] {
        assert_eq!(app.admitted(path, 2).await, 2);
        assert!((3598..=3600).contains(&app.get(path).await.retry_after().unwrap()), "{path}");
    }
}

#[rate_limit(namespace = "slow", per_second = 5, per_day = 8, remaining_header = true)]
#[get("/windows")]
async fn windows(info: RateLimitInfo) -> String {
    format!("{:?}", info.outcome())
}

#[rate_limit(namespace = "daily-part", per_day = 8, remaining_header = true)]
#[rate_limit(namespace = "second-part", per_second = 5, remaining_header = true)]
#[get("/stacked")]
async fn stacked() -> &'static str {
    ""
}

#[rate_limit(namespace = "quiet-part", per_day = 8)]
#[rate_limit(namespace = "loud-part", per_second = 5, remaining_header = true)]
#[get("/mixed")]
async fn mixed() -> &'static str {
    ""
}

async fn the_window_with_the_least_left_is_shown(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, (windows, stacked, mixed)).await;
    for (requests, pause) in [(5, 1100), (2, 0)] {
        for path in ["/windows", "/stacked", "/mixed"] {
            assert_eq!(app.admitted(path, requests).await, requests);
        }
        fixture.pass_ms(pause).await;
    }
    let reply = app.get("/windows").await;
    assert_eq!(
        (standing(&reply), &*reply.body),
        ((Some(8), Some(0)), "Admitted { limit: 8, remaining: 0 }")
    );
    assert_eq!(standing(&app.get("/stacked").await), (Some(8), Some(0)));
    assert_eq!(standing(&app.get("/mixed").await), (Some(8), None));
}

async fn a_refusal_says_what_remains(fixture: impl Fixture) {
    for (namespace, block, remaining) in
        [("open", None, 3), ("blocked", Some(Duration::from_secs(9)), 0)]
    {
        let limiter = fixture.limiter(60).await.namespace(namespace).rate(per_minute(10));
        let limiter =
            limiter.remaining_header(true).cost_fn(|it| header_number(it, "cost").unwrap());
        let limiter = block.into_iter().fold(limiter, |limiter, block| limiter.block_for(block));
        let app = TestApp::behind(&limiter.build().unwrap()).await;
        let spend = |cost: u64| app.send(get("/").insert_header(("cost", cost)));
        assert_eq!(spend(7).await.status, 200);
        let refusal = spend(4).await;
        assert_eq!((refusal.status, standing(&refusal)), (429, (Some(10), Some(remaining))));
        assert_eq!(spend(3).await.status == 200, remaining == 3);
    }
}

#[rate_limit(namespace = "given-back", per_minute = 3, count = failures, remaining_header = true)]
#[get("/attribute/{status}")]
async fn given_back(status: web::Path<u16>) -> actix_web::HttpResponse {
    answer(status).await
}

async fn answer(status: web::Path<u16>) -> actix_web::HttpResponse {
    actix_web::HttpResponse::new((*status).try_into().unwrap())
}

async fn what_remains_is_told_after_a_success_is_given_back(fixture: impl Fixture) {
    let limiter = fixture.limiter(60).await.rate(per_minute(3)).count(Count::Failures);
    let wrapped =
        web::resource("/middleware/{status}").wrap(limiter.remaining_header(true).build().unwrap());
    let app = TestApp::with(&fixture.registry().await, (given_back, wrapped.to(answer))).await;
    for entry in ["attribute", "middleware"] {
        for (status, remaining) in [(200, 3), (401, 2), (200, 2)] {
            assert_eq!(
                standing(&app.get(&format!("/{entry}/{status}")).await),
                (Some(3), Some(remaining))
            );
        }
    }
}

#[actix_web::test]
async fn a_retry_hint_of_zero_sends_no_header() {
    let limiter = OnLocal.limiter(60).await.rate(per_minute(1)).strategy(Strategy::Suppressed);
    let app = App::new().wrap(limiter.suppressed_retry_hint(Duration::ZERO).build().unwrap());
    let app = TestApp::new(app).await;
    app.get("/").await;
    let reply = app.get("/").await;
    assert_eq!((reply.status, reply.retry_after()), (429, None));
}
