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
    for url in [
        "redis://user:hunter2@127.0.0.1:port/",
        "http://:hunter2@127.0.0.1/",
        "hunter2",
        "redis+cluster://:hunter2@",
        "redis+cluster://:hunter2@127.0.0.1:1,127.0.0.1:x",
        "redis+sentinel://:hunter2@127.0.0.1:1",
        "redis+sentinel://127.0.0.1:1/service?password=hunter2",
    ] {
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

/// The rights in the manual's `ACL SETUSER` line.
fn documented_rights() -> &'static str {
    let manual = include_str!("../../docs/redis.md");
    manual.lines().find_map(|line| line.strip_prefix("ACL SETUSER limiter on >secret ")).unwrap()
}

#[actix_web::test]
async fn the_documented_rights_are_enough_and_a_missing_one_is_named() {
    let server = RedisServer::default();
    let connect = async |change: &str| {
        let rights = documented_rights();
        server.run::<()>(format!("ACL SETUSER limiter reset on >secret {rights} {change}").trim());
        Hybrid::connect(format!("redis://limiter:secret@127.0.0.1:{}", server.port)).await
    };
    for (change, cause) in [
        ("-time", "TIME"),
        ("-set", "SET"),
        ("-evalsha", "run scripts"),
        ("resetkeys ~other:*", "keys under this prefix"),
    ] {
        let message = connect(change).await.unwrap_err().to_string();
        assert!(
            message.contains(cause) && message.contains("~actix-trypema.v2:* +evalsha"),
            "{message}"
        );
    }

    let limiter = crate::cluster::limiter(connect("").await.unwrap(), 500, 5000);
    let (app, client) = (TestApp::behind(&limiter).await, limiter.client("203.0.113.7").unwrap());
    assert_eq!(app.admitted("/", 510).await, 500);
    client.set_limit(WindowSize::minutes_or_panic(1), 3).await.unwrap();
    client.reset().await.unwrap();
    assert_eq!(app.admitted("/", 9).await, 3);
}

#[actix_web::test]
async fn a_replica_or_a_missing_database_shows_at_start_up_and_a_full_server_does_not() {
    let server = RedisServer::default();
    let replica = server.replica().await;
    assert!(matches!(Redis::connect(replica.url()).await, Err(ConfigError::RedisReplica)));
    assert!(matches!(
        Redis::connect(server.url() + "99").await,
        Err(ConfigError::RedisUnusable(_))
    ));
    server.run::<()>("CONFIG SET maxmemory 1");
    Redis::connect(server.url()).await.unwrap();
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
