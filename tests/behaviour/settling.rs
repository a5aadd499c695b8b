//! Only a settled failure punishes.

use std::time::Duration;

use actix_trypema::{Count, rate_limit, trypema::RateLimit};
use actix_trypema_suite::{Fixture, TestApp, on_every_backend, per_minute, sleep_ms};
use actix_web::{App, HttpResponse, error, get, middleware::from_fn, web};
use futures_util::future::{join, join_all};

use crate::login::answer;

on_every_backend!(
    running_requests_start_no_block_and_lengthen_no_wait,
    an_outage_behind_the_handler_is_not_a_failed_login,
    a_success_takes_back_its_own_cost_and_not_a_later_failures,
    another_limiters_refusal_is_not_a_failure,
);

#[rate_limit(namespace = "recipe", limit = 5, window = "15m", count = failures, block_for = "30m", backend_timeout = "5s")]
#[get("/attribute/{status}/{delay}")]
async fn recipe(path: web::Path<(u16, u64)>) -> HttpResponse {
    answer(path).await
}

const ENTRY_POINTS: [&str; 2] = ["/attribute", "/middleware"];

async fn app(fixture: &impl Fixture) -> TestApp {
    let limiter = (fixture.limiter(900).await.rate(RateLimit::per_hour_or_panic(20.0)))
        .count(Count::Failures)
        .block_for(Duration::from_secs(1800));
    let wrapped = web::resource("/middleware/{status}/{delay}").wrap(limiter.build().unwrap());
    TestApp::with(&fixture.registry().await, (recipe, wrapped.to(answer))).await
}

async fn running_requests_start_no_block_and_lengthen_no_wait(fixture: impl Fixture) {
    let app = app(&fixture).await;
    for entry in ENTRY_POINTS {
        let (correct, typo) = (format!("{entry}/200/300"), format!("{entry}/401/0"));
        for (typos, at_once) in [(0, 6), (4, 2)] {
            assert_eq!(app.statuses(&typo, typos).await, vec![401; typos]);
            let replies = join_all((0..at_once).map(|_| app.get(&correct))).await;
            let waits: Vec<_> = replies.iter().filter_map(|reply| reply.retry_after()).collect();
            assert_eq!(waits, [1], "{entry}");
            assert_eq!(app.get(&correct).await.status, 200);
        }
        assert_eq!(app.get(&typo).await.status, 401);
        assert_eq!(app.get(&correct).await.retry_after(), Some(1800));
    }
}

async fn an_outage_behind_the_handler_is_not_a_failed_login(fixture: impl Fixture) {
    let app = app(&fixture).await;
    for entry in ENTRY_POINTS {
        for status in [502, 503, 504] {
            assert_eq!(app.statuses(&format!("{entry}/{status}/0"), 6).await, [status; 6]);
        }
        assert_eq!(
            app.statuses(&format!("{entry}/500/0"), 6).await,
            [500, 500, 500, 500, 500, 429]
        );
    }

    // An inner middleware fails with an error, and not a response.
    async fn fail(
        request: actix_web::dev::ServiceRequest,
        _: actix_web::middleware::Next<actix_web::body::BoxBody>,
    ) -> actix_web::Result<actix_web::dev::ServiceResponse> {
        Err(error::InternalError::new("", request.path()[1..].parse().unwrap()).into())
    }
    let limiter = fixture.limiter(60).await.rate(per_minute(1)).count(Count::Failures);
    let app = TestApp::new(App::new().wrap(from_fn(fail)).wrap(limiter.build().unwrap())).await;
    assert_eq!(
        (app.statuses("/503", 2).await, app.statuses("/401", 2).await),
        (vec![503; 2], vec![401, 429])
    );
}

async fn a_success_takes_back_its_own_cost_and_not_a_later_failures(fixture: impl Fixture) {
    let limiter = fixture.limiter(3).await.rate(per_minute(100)).count(Count::Failures);
    let app = App::new().wrap(limiter.build().unwrap());
    let app = TestApp::new(app.route("/{status}/{delay}", web::get().to(answer))).await;
    let failures = async {
        sleep_ms(1300).await;
        app.statuses("/401/0", 4).await
    };
    assert_eq!(join(app.get("/200/1500"), failures).await.1, [401; 4]);
    assert_eq!(app.get("/401/0").await.status, 401);
    // The success has left the window, and the five failures have not.
    sleep_ms(1600).await;
    assert_eq!(app.get("/401/0").await.status, 429);
}

#[rate_limit(namespace = "above", per_minute = 2, count = failures, block_for = "1h", backend_timeout = "5s")]
#[rate_limit(namespace = "below", per_minute = 1, backend_timeout = "5s")]
#[get("/")]
async fn stacked() -> &'static str {
    ""
}

async fn another_limiters_refusal_is_not_a_failure(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, stacked).await;
    assert_eq!(app.get("/").await.status, 200);
    for _ in 0..4 {
        assert_eq!(&*app.get("/").await.rejection.unwrap().namespace, "below");
    }
}
