//! `count` and `block_for`.

use std::{panic::AssertUnwindSafe, time::Duration};

use actix_trypema::{Count, Strategy, rate_limit, trypema::RateLimit};
use actix_trypema_suite::{
    Fixture, TestApp, from, on_every_backend, on_every_clock, per_minute, sleep_ms,
};
use actix_web::{App, HttpResponse, get, http::StatusCode, rt::time::timeout, web};
use futures_util::{FutureExt, future::join};

on_every_backend!(
    parallel_guesses_cannot_pass_the_limit,
    good_logins_cost_nothing,
    a_success_gives_back_only_its_own_cost,
    a_success_that_outlives_the_window_gives_nothing_back,
    a_panic_or_a_dropped_request_stays_counted,
    when_decides_by_the_response,
    a_block_outlasts_the_window_and_retries_do_not_lengthen_it,
);
on_every_clock!(a_short_block_tells_the_true_wait);

/// Answers with the status in the path, after the milliseconds in the path.
pub async fn answer(path: web::Path<(u16, u64)>) -> HttpResponse {
    sleep_ms(path.1).await;
    HttpResponse::new(StatusCode::from_u16(path.0).expect("the test asks for a panic"))
}

#[rate_limit(namespace = "guesses", per_minute = 5, per_hour = 50, count = failures, backend_timeout = "5s")]
#[get("/attribute/{status}/{delay}")]
async fn guesses(path: web::Path<(u16, u64)>) -> HttpResponse {
    answer(path).await
}

const ENTRY_POINTS: [&str; 2] = ["/attribute", "/middleware"];

async fn app(fixture: &impl Fixture) -> TestApp {
    let limiter = fixture.limiter(60).await.rate(per_minute(5)).count(Count::Failures);
    let wrapped = web::resource("/middleware/{status}/{delay}").wrap(limiter.build().unwrap());
    TestApp::with(&fixture.registry().await, (guesses, wrapped.to(answer))).await
}

fn count(statuses: &[u16], wanted: u16) -> usize {
    statuses.iter().filter(|&&status| status == wanted).count()
}

async fn parallel_guesses_cannot_pass_the_limit(fixture: impl Fixture) {
    let app = app(&fixture).await;
    for entry in ENTRY_POINTS {
        let statuses = app.at_once(&format!("{entry}/401/50"), 50).await;
        assert_eq!((count(&statuses, 401), count(&statuses, 429)), (5, 45));
        assert_eq!(app.get(&format!("{entry}/200/0")).await.status, 429);
    }
}

async fn good_logins_cost_nothing(fixture: impl Fixture) {
    let app = app(&fixture).await;
    for entry in ENTRY_POINTS {
        assert_eq!(app.statuses(&format!("{entry}/302/0"), 60).await, [302; 60]);
        assert_eq!(count(&app.at_once(&format!("{entry}/200/300"), 20).await, 200), 5);
        assert_eq!(count(&app.statuses(&format!("{entry}/400/0"), 7).await, 400), 5);
    }
}

async fn a_success_gives_back_only_its_own_cost(fixture: impl Fixture) {
    let app = app(&fixture).await;
    for entry in ENTRY_POINTS {
        let (slow, wrong) = (format!("{entry}/200/300"), format!("{entry}/401/0"));
        let (success, failures) = join(app.get(&slow), app.statuses(&wrong, 3)).await;
        assert_eq!((success.status, failures), (200, vec![401; 3]));
        assert_eq!(app.statuses(&wrong, 3).await, [401, 401, 429]);
    }
}

async fn a_success_that_outlives_the_window_gives_nothing_back(fixture: impl Fixture) {
    let limiter = fixture.limiter(1).await.rate(RateLimit::per_second_or_panic(2.0));
    let limiter = limiter.count(Count::Failures).build().unwrap();
    let app =
        TestApp::new(App::new().wrap(limiter).route("/{status}/{delay}", web::get().to(answer)))
            .await;
    let failures = async {
        sleep_ms(1200).await;
        app.statuses("/401/0", 2).await
    };
    assert_eq!(join(app.get("/200/1400"), failures).await.1, [401, 401]);
    assert_eq!(app.get("/401/0").await.status, 429);
}

async fn a_panic_or_a_dropped_request_stays_counted(fixture: impl Fixture) {
    let app = app(&fixture).await;
    for entry in ENTRY_POINTS {
        assert!(AssertUnwindSafe(app.get(&format!("{entry}/0/0"))).catch_unwind().await.is_err());
        let slow = format!("{entry}/200/5000");
        assert!(timeout(Duration::from_millis(200), app.get(&slow)).await.is_err());
        assert_eq!(app.statuses(&format!("{entry}/401/0"), 4).await, [401, 401, 401, 429]);
    }
}

fn is_redirect(response: &HttpResponse) -> bool {
    response.status().is_redirection()
}

#[rate_limit(namespace = "redirects", per_minute = 2, count = when(is_redirect))]
#[get("/attribute/{status}/{delay}")]
async fn redirects(path: web::Path<(u16, u64)>) -> HttpResponse {
    answer(path).await
}

async fn when_decides_by_the_response(fixture: impl Fixture) {
    let limiter = fixture.limiter(60).await.rate(per_minute(2)).count(Count::When(is_redirect));
    let wrapped = web::resource("/middleware/{status}/{delay}").wrap(limiter.build().unwrap());
    let app = TestApp::with(&fixture.registry().await, (redirects, wrapped.to(answer))).await;
    for entry in ENTRY_POINTS {
        assert_eq!(app.statuses(&format!("{entry}/500/0"), 3).await, [500; 3]);
        assert_eq!(app.statuses(&format!("{entry}/303/0"), 3).await, [303, 303, 429]);
    }
}

#[rate_limit(namespace = "blocked", per_second = 1, block_for = "3s")]
#[get("/attribute")]
async fn blocked() -> &'static str {
    ""
}

async fn a_block_outlasts_the_window_and_retries_do_not_lengthen_it(fixture: impl Fixture) {
    let wrapped = async |path: &str, strategy| {
        let limiter = fixture.limiter(1).await.rate(RateLimit::per_second_or_panic(1.0));
        let limiter =
            limiter.namespace(&path[1..]).strategy(strategy).block_for(Duration::from_secs(3));
        web::resource(path).wrap(limiter.build().unwrap()).to(HttpResponse::Ok)
    };
    let services = (
        blocked,
        wrapped("/absolute", Strategy::Absolute).await,
        wrapped("/suppressed", Strategy::Suppressed).await,
    );
    let app = TestApp::with(&fixture.registry().await, services).await;
    let paths = ["/attribute", "/absolute", "/suppressed"];
    for path in paths {
        assert_eq!(app.get(path).await.status, 200);
        assert_eq!(app.send(from("192.0.2.1", path)).await.status, 200);
    }
    for wait in [Some(3), Some(2), Some(1), None] {
        for path in paths {
            let reply = app.get(path).await;
            let status = if wait.is_some() { 429 } else { 200 };
            assert_eq!((reply.status, reply.retry_after()), (status, wait), "{path}");
        }
        sleep_ms(1100).await;
        assert_eq!(app.send(from("192.0.2.1", paths[0])).await.status, 200);
    }
}

async fn a_short_block_tells_the_true_wait(fixture: impl Fixture) {
    let limiter = fixture.limiter(2).await.rate(RateLimit::per_second_or_panic(0.5));
    let app = TestApp::behind(&limiter.block_for(Duration::from_secs(1)).build().unwrap()).await;
    assert_eq!(app.get("/").await.status, 200);
    assert_eq!(app.get("/").await.retry_after(), Some(2));
    // The block is over and the window is still full. This refusal must not start another.
    fixture.pass_ms(1600).await;
    assert_eq!(app.get("/").await.status, 429);
    fixture.pass_ms(450).await;
    assert_eq!(app.get("/").await.status, 200);
}
