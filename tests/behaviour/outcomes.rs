//! Shadow mode, and decisions as a handler reads them.

use actix_trypema::{RateLimitInfo as Info, Registry, Strategy, rate_limit};
use actix_trypema_suite::{Fixture, OnLocal, TestApp, get, on_every_backend, per_minute};
use actix_web::{App, get, test::TestRequest, web};

on_every_backend!(
    shadow_mode_counts_and_records_but_admits,
    a_handler_under_the_attribute_needs_no_option,
    the_middleware_records_suppression,
);

async fn show(info: Info) -> String {
    format!("{:?}", info.outcome())
}

#[rate_limit(namespace = "shadow", per_minute = 1, permissive = true)]
#[get("/attribute")]
async fn shadow(info: Info) -> String {
    show(info).await
}

async fn shadow_mode_counts_and_records_but_admits(fixture: impl Fixture) {
    let limiter = fixture.limiter(60).await.rate(per_minute(1)).permissive(true).build().unwrap();
    let wrapped = web::resource("/middleware").wrap(limiter).to(show);
    let app = TestApp::with(&fixture.registry().await, (shadow, wrapped)).await;
    for path in ["/attribute", "/middleware"] {
        for (request, outcome) in [
            (get(path), "Admitted { limit: 1, remaining: 0 }"),
            (get(path), "Limited { retry_after: Some("),
            (TestRequest::get().uri(path), "Bypassed"),
        ] {
            let reply = app.send(request).await;
            assert!(reply.status == 200 && reply.body.starts_with(outcome), "{reply:?}");
            assert_eq!(reply.limiter_headers(), [""; 0]);
        }
    }
}

#[rate_limit(namespace = "early", per_minute = 9)]
#[rate_limit(namespace = "late", per_minute = 5, cost = arg(*cost))]
#[get("/{cost}")]
async fn layered(cost: web::Path<u8>, info: Option<Info>) -> String {
    let info = info.unwrap();
    let outer = ["test", "early", "absent"].map(|name| info.for_namespace(name));
    format!("{outer:?} {:?}", info.outcome())
}

async fn a_handler_under_the_attribute_needs_no_option(fixture: impl Fixture) {
    let limiter = fixture.limiter(60).await.rate(per_minute(20)).record_outcome(true);
    let app = App::new().app_data(fixture.registry().await).wrap(limiter.build().unwrap());
    let app = TestApp::new(app.service(layered)).await;
    assert_eq!(
        app.get("/2").await.body,
        "[Some(Admitted { limit: 20, remaining: 19 }), Some(Admitted { limit: 9, remaining: 8 }), \
         None] Admitted { limit: 5, remaining: 3 }"
    );
    assert!(app.get("/0").await.body.ends_with("] Bypassed"));
}

async fn the_middleware_records_suppression(fixture: impl Fixture) {
    let limiter = fixture.limiter(60).await.rate(per_minute(1)).strategy(Strategy::Suppressed);
    let app = App::new().wrap(limiter.permissive(true).build().unwrap());
    let app = TestApp::new(app.default_service(web::to(show))).await;
    assert_eq!(app.get("/").await.body, "Admitted { limit: 1, remaining: 0 }");
    assert_eq!(app.get("/").await.body, "Suppressed { factor: 1.0, admitted: false }");
}

#[rate_limit(namespace = "recorded", per_minute = 3, cost = arg(1_u8), record_outcome = true)]
#[get("/")]
async fn nested(parts: (Info, actix_web::http::Method)) -> String {
    show(parts.0).await
}

#[actix_web::test]
async fn record_outcome_reaches_an_extractor_inside_another() {
    let app = TestApp::with(&OnLocal.registry().await, nested).await;
    assert_eq!(app.get("/").await.body, "Admitted { limit: 3, remaining: 2 }");
}

#[actix_web::test]
async fn a_disabled_registry_records_a_bypass() {
    let app = TestApp::with(&Registry::builder().enabled(false).build().unwrap(), shadow).await;
    assert_eq!(app.get("/attribute").await.body, "Bypassed");
}
