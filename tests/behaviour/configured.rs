//! Limits from the registry.

use actix_trypema::{
    ConfigError, HeaderMode, Limit, Local, Registry, RegistryBuilder,
    extract::{Header, RealIp, TrustedProxies},
    rate_limit,
};
use actix_trypema_suite::{Fixture, OnLocal, TestApp, from, get, on_every_backend, used};
use actix_web::{App, HttpResponse, get, web};

on_every_backend!(
    a_configured_limit_is_checked_before_the_body_and_changes_while_running,
    it_replaces_constants_and_leaves_arguments,
    a_namespace_needs_no_attribute,
    the_middlewares_builder_takes_a_limit,
);

async fn builder(fixture: &impl Fixture) -> RegistryBuilder {
    Registry::builder().backend("default", fixture.backend(60).await)
}

fn limit(text: &str) -> Limit {
    text.parse().unwrap()
}

#[rate_limit(namespace = "tuned", limit = configured, headers = ietf, on_error = fallback)]
#[get("/tuned")]
async fn tuned(_body: web::Json<u8>) -> &'static str {
    ""
}

async fn a_configured_limit_is_checked_before_the_body_and_changes_while_running(
    fixture: impl Fixture,
) {
    let registry = builder(&fixture).await.limit("tuned", limit("2/minute")).build().unwrap();
    let app = TestApp::with(&registry, tuned).await;
    assert_eq!(app.statuses("/tuned", 3).await, [415, 415, 429]);

    registry.set_limit("tuned", limit("4/minute, 50/hour")).unwrap();
    let policy = r#""tuned.60s";q=4;w=60, "tuned.3600s";q=50;w=3600"#;
    assert_eq!(app.get("/tuned").await.header("ratelimit-policy"), Some(policy));
    assert_eq!(app.statuses("/tuned", 2).await, [415, 429]);
    registry.set_limit("tuned", limit("3/hour")).unwrap();
    assert_eq!(app.statuses("/tuned", 2).await, [415, 429]);

    let policies = registry.policies();
    let shown = policies.iter().find(|policy| policy.namespace == "tuned").unwrap();
    assert_eq!(shown.limits[0].to_string(), "3/1h");
}

#[actix_web::test]
async fn without_its_limit_a_configured_attribute_gives_500_until_one_is_set() {
    let registry = OnLocal.registry().await;
    let app = TestApp::with(&registry, tuned).await;
    assert_eq!(app.get("/tuned").await.status, 500);
    assert!(registry.verify().unwrap_err().to_string().contains(r#"add `.limit("tuned", ..)`"#));
    registry.set_limit("tuned", Limit::per_day(1)).unwrap();
    assert_eq!(app.statuses("/tuned", 2).await, [415, 429]);
}

#[rate_limit(namespace = "mixed", per_second = 2, per_day = arg(*quota), cost = 2)]
#[get("/mixed/{quota}")]
async fn mixed(quota: web::Path<u64>) -> &'static str {
    ""
}

async fn it_replaces_constants_and_leaves_arguments(fixture: impl Fixture) {
    let builder = Registry::builder().backend("named", fixture.backend(60).await);
    let registry = builder.limit_on("named", "mixed", limit("8/hour, 99/month")).build().unwrap();
    let app = TestApp::with(&registry, mixed).await;
    assert_eq!((app.admitted("/mixed/4", 9).await, app.admitted("/mixed/99", 9).await), (2, 2));

    assert!(matches!(
        registry.set_limit("mixed", limit("9/day")),
        Err(ConfigError::WindowConflict(_))
    ));
    assert!(matches!(
        registry.set_limit("mixed", limit("1/hour")),
        Err(ConfigError::CostAboveLimit)
    ));
    assert!(matches!(
        registry.set_limit("mixd", limit("1/hour")),
        Err(ConfigError::UnknownNamespace(_))
    ));
    assert_eq!(app.get("/mixed/99").await.limit(), Some(8));
}

async fn a_namespace_needs_no_attribute(fixture: impl Fixture) {
    let registry = (builder(&fixture).await.limit("whole-site", limit("2/m")))
        .client_ip(RealIp::xff(TrustedProxies::new(["10.0.0.1"]).unwrap()))
        .headers(HeaderMode::GitHub)
        .build()
        .unwrap();
    let app = TestApp::behind(&registry.middleware("whole-site").unwrap()).await;
    let forwarded = || from("10.0.0.1", "/").insert_header(("x-forwarded-for", "2001:db8::1"));
    assert_eq!(app.send(forwarded()).await.number("x-ratelimit-remaining"), Some(1));
    assert_eq!(used(&registry.client("whole-site", "2001:db8::2").unwrap()).await, 1);

    let user = registry.client("whole-site", "alice").unwrap();
    registry.set_limit("whole-site", limit("9/m")).unwrap();
    assert_eq!(app.send(forwarded()).await.number("x-ratelimit-remaining"), Some(7));
    assert_eq!(user.spend(4).await.unwrap().remaining(), Some(5));
    assert!(
        registry
            .policies()
            .iter()
            .any(|it| it.namespace == "whole-site" && it.location.file == file!())
    );
}

async fn the_middlewares_builder_takes_a_limit(fixture: impl Fixture) {
    let limiter = fixture
        .limiter(60)
        .await
        .limit(limit("50/s, 3/month"))
        .allow_keys(["192.0.2.0/24", "2001:db8::/32"]);
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    assert_eq!(app.admitted("/", 5).await, 3);
    for (peer, limit) in [("192.0.2.9", None), ("2001:db8:5::1", None), ("192.0.3.1", Some(3))] {
        assert_eq!(app.send(from(peer, "/")).await.limit(), limit);
    }
}

#[rate_limit(namespace = "by-token", per_minute = 9, key = header("token"))]
#[get("/token")]
async fn by_token() -> &'static str {
    ""
}

#[actix_web::test]
async fn the_allow_list_and_enabled_govern_attributes_middleware_and_clients() {
    let proxied = || RealIp::xff(TrustedProxies::new(["10.0.0.1"]).unwrap());
    let direct = || from("10.0.0.7", "/token");
    let forwarded = |client| from("10.0.0.1", "/token").insert_header(("x-forwarded-for", client));
    let office = || Registry::builder().allow(["10.0.0.0/8", " 198.51.100.4\n", ""]);
    for (builder, request, is_counted) in [
        (office(), direct(), false),
        (office(), get("/token"), true),
        (office(), forwarded("203.0.113.7"), true),
        (office(), from("2002:a00:7::", "/token"), true),
        (office().client_ip(proxied()), forwarded("203.0.113.7"), true),
        (office().client_ip(proxied()), forwarded("198.51.100.4"), false),
        (Registry::builder().enabled(false), get("/token"), false),
    ] {
        let registry = builder
            .backend("default", Local::default())
            .limit("app-wide", limit("5/m"))
            .build()
            .unwrap();
        let app =
            App::new().app_data(registry.clone()).wrap(registry.middleware("app-wide").unwrap());
        // A key that spells an allowed address is not one.
        let request = request.insert_header(("token", "10.0.0.7"));
        let reply = TestApp::new(app.service(by_token)).await.send(request).await;
        assert_eq!(reply.limit(), is_counted.then_some(5));
        assert_eq!(
            used(&registry.client("by-token", "10.0.0.7").unwrap()).await,
            u64::from(is_counted)
        );
    }
    let registry = office().limit("jobs", limit("1/m")).build().unwrap();
    assert_eq!(
        registry.client("jobs", "10.1.2.3").unwrap().spend(9).await.unwrap().remaining(),
        None
    );
}

#[actix_web::test]
async fn mistakes_show_at_start_up() {
    let one = || Limit::per_minute(1);
    let error = |builder: RegistryBuilder| builder.build().unwrap_err();
    let new = Registry::builder;
    assert!(matches!(
        error(new().limit("a", one()).limit("a", one())),
        ConfigError::DuplicateLimit(_)
    ));
    assert!(matches!(error(new().limit("A b", one())), ConfigError::InvalidNamespace(_)));
    assert!(matches!(error(new().limit("a", Limit::per_day(0))), ConfigError::InvalidLimit(_)));
    assert!(matches!(
        error(new().limit_on("lost", "tuned", one())),
        ConfigError::UnknownBackend(_)
    ));
    assert!(matches!(error(new().allow(["office"])), ConfigError::InvalidAllowedAddress(_)));
    assert!(matches!(
        Registry::default().middleware("nowhere"),
        Err(ConfigError::UnknownNamespace(_))
    ));

    let elsewhere = new().backend("named", Local::default()).backend("b", Local::default());
    let faults = elsewhere.limit_on("b", "named", one()).build().unwrap().verify().unwrap_err();
    assert!(faults.to_string().contains(r#"`limit_on` puts the namespace on the backend "b""#));
    let shed = OnLocal
        .limiter(60)
        .await
        .limit(Limit::per_month(5))
        .strategy(actix_trypema::Strategy::Suppressed);
    assert!(matches!(shed.build(), Err(ConfigError::SuppressedCalendar)));

    let by_header = OnLocal.limiter(60).await.extractor(Header::new("token").unwrap());
    let app = App::new().wrap(by_header.limit(one()).allow_keys(["10.0.0.0/8"]).build().unwrap());
    let app = TestApp::new(app.default_service(web::to(HttpResponse::Ok))).await;
    assert_eq!(app.send(get("/").insert_header(("token", "10.0.0.7"))).await.limit(), Some(1));
}
