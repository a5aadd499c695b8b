//! Constructors.

use std::sync::{Arc, Mutex};

use actix_trypema::{
    BackendErrorPolicy, ConfigError, Hybrid, Redis, Registry, TrypemaLimiter,
    extract::PeerIp,
    rate_limit,
    redis::{BasicAuth, Client, aio::ConnectionManager},
    trypema::{WindowSize, redis::RedisKey},
};
use actix_trypema_suite::{Fixture, OnHybrid, OnRedis, RedisServer, TestApp, per_minute, within};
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

#[actix_web::test]
async fn a_part_of_a_url_that_would_be_ignored_is_an_error_with_its_fix() {
    for (url, fix) in [
        ("redis://:hunter2@127.0.0.1:1?ssl=true", "rediss://"),
        ("redis://:hunter2@127.0.0.1:1/?TLS=1", "rediss://"),
        ("redis://:hunter2@127.0.0.1:1?db=3", "/3"),
        ("redis+cluster://:hunter2@127.0.0.1:1?timeout=5", "parameter"),
        ("redis://:hunter2@127.0.0.1:1#insecure", "rediss://"),
        ("redis://:p@ss#hunter2@127.0.0.1:1", "percent-encode"),
        ("redis://:p@ss?hunter2@127.0.0.1:1", "percent-encode"),
        ("redis://user:123#hunter2@127.0.0.1:1", "percent-encode"),
        ("redis+sentinel://:p@ss/hunter2@127.0.0.1:1/service", "percent-encode"),
        ("redis+sentinel://127.0.0.1:1/service?sentinel_password=a#hunter2", "percent-encode"),
        ("unix:///no/such/socket?pass=hunter2&ssl=true", "rediss://"),
    ] {
        let message = Redis::connect(url).await.expect_err(url).to_string();
        assert!(message.contains(fix) && !message.contains("hunter2"), "{url}: {message}");
    }
    let server = RedisServer::with_options(&["--requirepass", "p@ss+"]);
    let url = format!("redis://:p@ss+@127.0.0.1:{}/3?protocol=resp3", server.port);
    let limiter = crate::cluster::limiter(Redis::connect(url).await.unwrap(), 1, 5000);
    assert_eq!(TestApp::behind(&limiter).await.statuses("/", 2).await, [200, 429]);
}

#[actix_web::test]
async fn a_backend_that_nothing_uses_fails_the_build_if_counts_would_stay_in_process() {
    let server = RedisServer::default();
    let redis = Redis::connect(server.url()).await.unwrap();
    let unused = || Registry::builder().backend("redis", redis.clone());
    for registry in [unused(), unused().backend("default", actix_trypema::Local::default())] {
        let message = registry.build().unwrap_err().to_string();
        assert!(message.contains("\"redis\"") && message.contains("\"default\""), "{message}");
    }
    unused().limit_on("redis", "mail", "1/s".parse().unwrap()).build().unwrap();
    unused().backend("default", redis.clone()).build().unwrap();
}

/// The manual's `ACL SETUSER` command for that user, whose password is `secret`.
pub fn documented_acl(user: &str) -> String {
    let mut manual = include_str!("../../docs/redis.md").lines();
    manual.find(|line| line.starts_with(&format!("ACL SETUSER {user} on >secret"))).unwrap().into()
}

#[actix_web::test]
async fn the_documented_rights_are_enough_and_a_missing_one_is_named() {
    let server = RedisServer::default();
    let rights = documented_acl("limiter").split_once(">secret ").unwrap().1.to_owned();
    let connect = async |change: &str| {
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
        assert!(message.contains(cause) && message.contains(&rights), "{message}");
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

#[actix_web::test]
async fn a_password_that_rotates_is_asked_for_again() {
    let server = RedisServer::default();
    let rotate = |password: &str| {
        server.run::<()>(&format!("ACL SETUSER app on resetpass >{password} ~* +@all"));
        server.run::<()>("CLIENT KILL USER app");
    };
    let password = Arc::new(Mutex::new(None::<&str>));
    let connect = || {
        let password = Arc::clone(&password);
        let callback = move || {
            let password = password.lock().unwrap().ok_or("the vault is sealed");
            async move { Ok(BasicAuth::new("app".into(), password?.into())) }
        };
        Redis::connect_with(server.url(), WindowSize::minutes_or_panic(1), |it| {
            it.credentials(callback)
        })
    };
    rotate("first");
    assert!(connect().await.unwrap_err().to_string().contains("the vault is sealed"));
    *password.lock().unwrap() = Some("wrong");
    assert!(matches!(connect().await, Err(ConfigError::RedisCredentials)));

    *password.lock().unwrap() = Some("first");
    let app = TestApp::behind(&crate::cluster::limiter(connect().await.unwrap(), 3, 5000)).await;
    assert_eq!(app.get("/").await.status, 200);
    rotate("second");
    *password.lock().unwrap() = Some("second");
    within(3, "limiting resumes", async || app.get("/").await.status == 200).await;
    assert_eq!(app.admitted("/", 3).await, 1);
    assert!(server.run::<String>("CLIENT LIST").contains("user=app"));
}
