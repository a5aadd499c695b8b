//! The middleware's builder.

use std::time::Duration;

use actix_trypema::{
    BackendErrorPolicy, ConfigError, Count, KeyErrorPolicy, Local, Strategy, TrypemaLimiter,
    extract::{Header, PeerIp},
    trypema::{BucketSize, RateLimiterBuilder, WindowSize},
};
use actix_trypema_suite::{Fixture, OnLocal, TestApp, from, get, per_minute};
use actix_web::{App, HttpResponse, web};

#[test]
fn build_says_what_is_wrong() {
    let empty = || TrypemaLimiter::builder(Local::default());
    let valid = || empty().namespace("ok").extractor(PeerIp::default()).rate(per_minute(5));
    let hourly = Local::new(WindowSize::hours_or_panic(1)).unwrap();
    macro_rules! refused {
        ($($builder:expr => $error:pat, $fix:literal;)*) => {$(
            let error = $builder.build().unwrap_err();
            assert!(matches!(error, $error) && error.to_string().contains($fix), "{error}");
        )*};
    }
    refused! {
        empty() => ConfigError::MissingNamespace, ".namespace(";
        empty().namespace("ok") => ConfigError::MissingExtractor, ".extractor(";
        empty().namespace("ok").extractor(PeerIp::default()) => ConfigError::MissingRate, ".rate(";
        valid().namespace("Log_in") => ConfigError::InvalidNamespace(_), "a-z";
        valid().namespace("n".repeat(99)) => ConfigError::InvalidNamespace(_), "1 to 32";
        valid().rate(actix_trypema::trypema::RateLimit::per_hour_or_panic(59.0)) => ConfigError::ZeroCapacity, "longer window";
        valid().backend_timeout(Duration::ZERO) => ConfigError::InvalidDuration("backend_timeout"), "1 millisecond";
        valid().block_for(Duration::MAX) => ConfigError::InvalidDuration("block_for"), "3650 days";
        valid().allow_keys(["192.0.2.1", "10.0.0.0/33"]) => ConfigError::InvalidAllowedKey(1), "never match";
        valid().count(Count::Failures).strategy(Strategy::Suppressed) => ConfigError::SuppressedCannotGiveBack, "Count::All";
        valid().on_backend_error(BackendErrorPolicy::Fallback(hourly)) => ConfigError::FallbackWindowMismatch { .. }, "is 1h and the backend's 1m";
    }
}

#[test]
fn backends_refuse_impossible_settings() {
    let second = WindowSize::seconds_or_panic(1);
    let coarse = Local::configured(second, |b| b.bucket_size(BucketSize::seconds_or_panic(2)));
    assert!(matches!(coarse, Err(ConfigError::Trypema(_))));
    let endless = Local::new(WindowSize::seconds_or_panic(u64::MAX));
    assert!(matches!(endless, Err(ConfigError::InvalidDuration("window"))));
}

#[actix_web::test]
async fn the_constructors_window_is_applied_last() {
    let backend = OnLocal.configured(120, |b| b.window_size(WindowSize::seconds_or_panic(1))).await;
    let limiter = TrypemaLimiter::builder(backend).namespace("w").extractor(PeerIp::default());
    let app = TestApp::behind(&limiter.rate(per_minute(5)).build().unwrap()).await;
    assert_eq!(app.get("/").await.limit(), Some(10));
}

#[actix_web::test]
async fn exclusions_and_allowed_keys_add_up() {
    let limiter = (OnLocal.limiter(60).await.rate(per_minute(1)))
        .exclude(|request| request.path() == "/health")
        .exclude(|request| request.path() == "/ready")
        .allow_keys(["::ffff:192.0.2.1"])
        .allow_keys([String::from("2001:DB8::1")]);
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    for _ in 0..2 {
        for request in
            [get("/health"), get("/ready"), from("192.0.2.1", "/"), from("2001:db8::2", "/")]
        {
            let reply = app.send(request).await;
            assert_eq!((reply.status, reply.limiter_headers()), (200, vec![]));
        }
    }
    assert_eq!(app.admitted("/", 2).await, 1);
}

#[actix_web::test]
async fn rate_fn_sees_the_plain_key() {
    let limiter = (OnLocal.limiter(60).await)
        .extractor_fn(|request| Ok(request.query_string().to_owned()))
        .rate_fn(|_, key| per_minute(if key == "gold" { 3 } else { 1 }));
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    assert_eq!((app.admitted("/?gold", 5).await, app.admitted("/?tin", 5).await), (3, 1));
}

#[actix_web::test]
async fn each_key_error_policy() {
    for (policy, statuses) in [
        (KeyErrorPolicy::Reject, [400, 400]),
        (KeyErrorPolicy::Bypass, [200, 200]),
        (KeyErrorPolicy::UseGlobalKey, [200, 429]),
    ] {
        let limiter = OnLocal.limiter(60).await.rate(per_minute(1)).on_key_error(policy);
        let limiter = limiter.extractor(Header::new("absent").unwrap()).build().unwrap();
        assert_eq!(TestApp::behind(&limiter).await.statuses("/", 2).await, statuses);
    }
}

#[actix_web::test]
async fn clones_share_counts_and_only_their_scope_is_limited() {
    let limiter = OnLocal.limiter(60).await.rate(per_minute(2)).build().unwrap();
    let app = App::new()
        .service(
            web::scope("/scope")
                .wrap(limiter.clone())
                .route("/{id}", web::get().to(HttpResponse::Ok)),
        )
        .service(web::resource("/resource").wrap(limiter).to(HttpResponse::Ok))
        .route("/open", web::get().to(HttpResponse::Ok));
    let app = TestApp::new(app).await;
    for (path, status) in [("/scope/1", 200), ("/resource", 200), ("/scope/2", 429), ("/open", 200)]
    {
        assert_eq!(app.get(path).await.status, status, "{path}");
    }
}
