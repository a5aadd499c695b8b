//! Constructors.

use actix_trypema::{
    BackendErrorPolicy, ConfigError, Hybrid, Redis, Registry, TrypemaLimiter,
    extract::PeerIp,
    rate_limit,
    redis::{Client, aio::ConnectionManager},
    trypema::{WindowSize, redis::RedisKey},
};
use actix_trypema_suite::{Fixture, OnHybrid, OnRedis, RedisServer, TestApp, per_minute};
use actix_web::{get, rt::System};

#[actix_web::test]
async fn a_malformed_url_is_an_error_without_its_password() {
    for url in ["redis://user:hunter2@127.0.0.1:port/", "http://:hunter2@127.0.0.1/", "hunter2"] {
        for error in
            [Redis::connect(url).await.unwrap_err(), Hybrid::connect(url).await.unwrap_err()]
        {
            assert!(matches!(error, ConfigError::InvalidRedisUrl));
            assert!(!format!("{error} {error:?}").contains("hunter2"));
        }
    }
}

#[actix_web::test]
async fn wrong_credentials_show_at_start_up() {
    let server = RedisServer::with_options(&["--requirepass", "hunter2"]);
    let connect =
        |credentials| Redis::connect(format!("redis://{credentials}127.0.0.1:{}", server.port));
    for credentials in ["", ":wrong@"] {
        assert!(matches!(connect(credentials).await, Err(ConfigError::RedisCredentials)));
    }
    assert!(!format!("{:?}", connect(":hunter2@").await.unwrap()).contains("hunter2"));
}

#[actix_web::test]
async fn constructors_work_outside_a_runtime_and_refuse_a_long_prefix() {
    let server = RedisServer::default();
    let connection = ConnectionManager::new(Client::open(server.url()).unwrap()).await.unwrap();
    let window = WindowSize::minutes_or_panic(1);
    let build = move || {
        let prefix = RedisKey::new_or_panic("p".repeat(255));
        let long = Redis::configured(connection.clone(), window, |builder| builder.prefix(prefix));
        assert!(matches!(long, Err(ConfigError::PrefixTooLong)));
        (Redis::new(connection.clone(), window).unwrap(), Hybrid::new(connection, window).unwrap())
    };
    let (redis, hybrid) = std::thread::spawn(build).join().unwrap();

    let redis = TrypemaLimiter::builder(redis).namespace("a").extractor(PeerIp::default());
    let hybrid = TrypemaLimiter::builder(hybrid).namespace("b").extractor(PeerIp::default());
    for limiter in [redis.rate(per_minute(2)).build(), hybrid.rate(per_minute(2)).build()] {
        assert_eq!(TestApp::behind(&limiter.unwrap()).await.admitted("/", 3).await, 2);
    }
}

#[test]
fn a_backend_outlives_the_runtimes_that_built_and_used_it() {
    fn check(fixture: impl Fixture) {
        let limiter = System::new().block_on(fixture.limiter(60)).rate(per_minute(100));
        let limiter = limiter.on_backend_error(BackendErrorPolicy::FailClosed).build().unwrap();
        let worker = || {
            System::new()
                .block_on(async { TestApp::behind(&limiter).await.admitted("/", 40).await })
        };
        assert_eq!([worker(), worker(), worker()], [40, 40, 20]);
    }
    check(OnRedis::default());
    check(OnHybrid::default());
}

#[rate_limit(namespace = "moved", per_minute = 3)]
#[get("/")]
async fn moved() -> &'static str {
    ""
}

#[actix_web::test]
async fn redis_and_hybrid_share_their_counts() {
    let server = RedisServer::default();
    let redis = Registry::builder().backend("default", Redis::connect(server.url()).await.unwrap());
    let hybrid =
        Registry::builder().backend("default", Hybrid::connect(server.url()).await.unwrap());
    assert_eq!(TestApp::with(&redis.build().unwrap(), moved).await.admitted("/", 2).await, 2);
    assert_eq!(TestApp::with(&hybrid.build().unwrap(), moved).await.admitted("/", 2).await, 1);
}

#[cfg(feature = "redis-tls")]
#[test]
fn rediss_urls_connect_over_tls() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, text: String| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name).to_str().unwrap().to_owned()
    };
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let certificate = file("certificate.pem", identity.cert.pem());
    let key = file("key.pem", identity.signing_key.serialize_pem());
    let port = actix_trypema_suite::free_port().to_string();
    let files = ["--tls-cert-file", &certificate, "--tls-key-file", &key];
    let _server = RedisServer::with_options(
        &[files, ["--tls-port", &port, "--tls-auth-clients", "no"]].concat(),
    );

    let url = format!("rediss://127.0.0.1:{port}/");
    let env = [("REDIS_URL", &*url), ("SSL_CERT_FILE", &certificate)];
    let node = actix_trypema_suite::Server::start(env!("CARGO_BIN_EXE_node"), &env);
    assert_eq!(node.get("/closed", &[("client", "a")]).status(), 200);
}
