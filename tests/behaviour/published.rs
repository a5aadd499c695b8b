//! Published limits, on one instance.

use actix_trypema::{
    ConfigError, FleetError, Limit, LimitSource, Local, Registry, Strategy, rate_limit,
};
use actix_trypema_suite::{Fixture, TestApp, on_every_backend};
use actix_web::get;

on_every_backend!(a_published_limit_is_over_the_configured_and_the_written_one);

#[rate_limit(namespace = "pub-api", per_hour = 2, cost = 2, concurrent = 3, backend_timeout = "9s")]
#[get("/")]
async fn api() -> &'static str {
    ""
}

fn shown(registry: &Registry) -> (String, LimitSource) {
    let policy = registry.policies().into_iter().find(|it| it.namespace == "pub-api").unwrap();
    (policy.limits.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "), policy.source)
}

async fn a_published_limit_is_over_the_configured_and_the_written_one(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, api).await;
    assert_eq!(app.admitted("/", 2).await, 1);
    registry.publish_limit("PUB_API", Limit::per_hour(6)).await.unwrap();
    assert_eq!(app.admitted("/", 4).await, 2);
    assert!(registry.withdraw_limit("pub-api").await.unwrap());
    assert_eq!(shown(&registry), ("2/1h, 3 at once".into(), LimitSource::Written));
    assert_eq!(app.get("/").await.limit(), Some(2));

    registry.publish_limit("pub-api", Limit::per_hour(50)).await.unwrap();
    registry.set_limit("pub-api", "20/hour, 1 at once".parse().unwrap()).unwrap();
    assert_eq!(shown(&registry), ("50/1h, 1 at once".into(), LimitSource::Published));
    assert_eq!(app.get("/").await.limit(), Some(50));
    registry.withdraw_limit("pub-api").await.unwrap();
    assert_eq!(shown(&registry), ("20/1h, 1 at once".into(), LimitSource::Configured));
    assert_eq!(app.get("/").await.limit(), Some(20));
    assert!(!registry.withdraw_limit("pub-api").await.unwrap());
}

#[actix_web::test]
async fn what_this_instance_cannot_enforce_is_not_published() {
    let registry = Registry::builder().backend("default", Local::default()).build().unwrap();
    let publish = async |namespace, limit| match registry.publish_limit(namespace, limit).await {
        Err(FleetError::Invalid(error)) => error,
        other => panic!("{other:?}"),
    };
    assert!(matches!(
        publish("pub-apl", Limit::per_hour(9)).await,
        ConfigError::UnknownNamespace(_)
    ));
    assert!(matches!(publish("pub-api", Limit::per_hour(1)).await, ConfigError::CostAboveLimit));
    assert!(matches!(publish("pub-api", Limit::per_hour(0)).await, ConfigError::InvalidLimit(_)));
    assert!(
        registry.withdraw_limit("pub-apl").await.is_err() && registry.published_limits().is_empty()
    );
}

#[actix_web::test]
async fn a_limiter_that_is_built_later_follows_or_keeps_its_own() {
    let backend = Local::default();
    let build = || {
        Registry::builder().backend("default", backend.clone()).limit("site", Limit::per_hour(3))
    };
    let first = build().build().unwrap();
    first.publish_limit("site", Limit::per_month(70)).await.unwrap();

    let later = build().build().unwrap();
    let app = TestApp::behind(&later.middleware("site").unwrap()).await;
    assert_eq!(app.get("/").await.limit(), Some(70));
    // Shedding cannot serve a calendar window.
    let shedding = later.middleware_builder("site").unwrap().strategy(Strategy::Suppressed).build();
    let shedding = TestApp::behind(&shedding.unwrap()).await;
    assert_eq!([app.get("/").await.limit(), shedding.get("/").await.limit()], [Some(3); 2]);
    assert!(later.published_limits()[0].fault.as_ref().unwrap().contains("calendar"));

    first.publish_limit("site", Limit::per_hour(80)).await.unwrap();
    assert_eq!([app.get("/").await.limit(), shedding.get("/").await.limit()], [Some(80); 2]);
}
