//! How attributes find their registry, and what they take from it.

use actix_trypema::{
    ConfigError, HeaderMode, Local, Registry, TextResponder, TrypemaLimiter, extract::PeerIp,
    rate_limit,
};
use actix_trypema_suite::{Fixture, OnLocal, TestApp, per_minute};
use actix_web::{App, HttpResponse, get, web};

#[rate_limit(namespace = "found", per_minute = 1)]
async fn found() -> &'static str {
    ""
}

#[actix_web::test]
async fn the_innermost_registry_is_found_in_either_form() {
    macro_rules! check {
        ($wrap:expr) => {
            let fresh = async || $wrap(OnLocal.registry().await);
            let app = App::new()
                .app_data(fresh().await)
                .route("/app", web::get().to(found))
                .service(
                    web::scope("/scope").app_data(fresh().await).route("", web::get().to(found)),
                )
                .service(web::resource("/resource").app_data(fresh().await).to(found));
            let app = TestApp::new(app).await;
            for path in ["/app", "/scope", "/resource"] {
                assert_eq!(app.statuses(path, 2).await, [200, 429], "{path}");
            }
        };
    }
    check!(std::convert::identity);
    check!(web::Data::new);
}

#[rate_limit(namespace = "named", per_minute = 2, backend = "named")]
#[get("/named")]
async fn named() -> &'static str {
    ""
}

#[actix_web::test]
async fn both_entry_points_share_a_namespace_on_a_named_backend() {
    let backend = Local::default();
    let registry = Registry::builder().backend("named", backend.clone()).build().unwrap();
    let limiter = TrypemaLimiter::builder(backend).namespace("named").extractor(PeerIp::default());
    let wrapped = web::resource("/wrapped").wrap(limiter.rate(per_minute(2)).build().unwrap());
    let app = TestApp::with(&registry, (named, wrapped.to(HttpResponse::Ok))).await;
    assert_eq!(app.get("/named").await.status, 200);
    assert_eq!(app.admitted("/wrapped", 3).await, 1);
}

#[actix_web::test]
async fn an_attribute_overrides_the_registrys_defaults() {
    #[rate_limit(namespace = "own", per_minute = 1, headers = legacy, responder = TextResponder)]
    #[get("/own")]
    async fn own() -> &'static str {
        ""
    }
    let registry = Registry::builder().backend("default", Local::default());
    let registry = registry.headers(HeaderMode::Ietf).responder(crate::headers::teapot);
    let app =
        TestApp::with(&registry.build().unwrap(), (own, web::resource("/plain").to(found))).await;
    for (path, header, status) in
        [("/plain", "ratelimit-policy", 418), ("/own", "x-ratelimit-limit", 429)]
    {
        assert_eq!(app.get(path).await.limiter_headers(), [header]);
        assert_eq!(app.get(path).await.status, status);
    }
}

#[actix_web::test]
async fn a_disabled_registry_switches_its_attributes_off() {
    let registry = Registry::builder().enabled(false).build().unwrap();
    let app = TestApp::with(&registry, (named, web::resource("/plain").to(found))).await;
    for path in ["/named", "/plain"] {
        assert_eq!(app.admitted(path, 5).await, 5);
        assert_eq!(app.get(path).await.limiter_headers(), [""; 0]);
    }
}

#[test]
fn a_name_is_registered_once() {
    let twice = Registry::builder().backend("a", Local::default()).backend("a", Local::default());
    assert!(matches!(twice.build(), Err(ConfigError::DuplicateBackend(name)) if name == "a"));
}
