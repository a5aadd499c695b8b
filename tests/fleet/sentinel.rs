//! Real Sentinels over a primary and a replica.

use actix_trypema::{ConfigError, Hybrid, Redis};
use actix_trypema_suite::{RedisServer, TestApp, sleep_ms, within};

use crate::{cluster::limiter, setup::documented_acl};

pub fn hosts(sentinels: &[RedisServer]) -> String {
    sentinels.iter().map(|it| format!("127.0.0.1:{}", it.port)).collect::<Vec<_>>().join(",")
}

async fn limiting_resumes_with_the_replicated_counts(fail: fn(&RedisServer)) {
    let primary = RedisServer::default();
    let replica = primary.replica().await;
    let sentinels = primary.sentinels().await;
    let url = format!("redis+sentinel://{}/service/3", hosts(&sentinels));
    let redis = TestApp::behind(&limiter(Redis::connect(&url).await.unwrap(), 9, 700)).await;
    let hybrid = TestApp::behind(&limiter(Hybrid::connect(&url).await.unwrap(), 9, 700)).await;
    assert_eq!(redis.admitted("/", 2).await + hybrid.admitted("/", 2).await, 4);
    assert!(primary.run::<String>("INFO keyspace").contains("db3:"));
    primary.replicate_to(&replica).await;

    fail(&primary);
    assert_eq!(redis.get("/").await.status, 503);
    let names_replica = |it: &RedisServer| {
        it.run::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME service").1 == replica.port
    };
    within(40, "the replica is promoted", async || sentinels.iter().all(names_replica)).await;
    fail(&sentinels[0]);
    within(3, "limiting resumes", async || redis.get("/").await.status == 200).await;
    within(3, "on Hybrid too", async || hybrid.get("/").await.status == 200).await;
    assert_eq!(redis.admitted("/", 9).await, 3);
}

#[actix_web::test]
async fn a_killed_primary() {
    limiting_resumes_with_the_replicated_counts(RedisServer::kill).await;
}

#[actix_web::test]
async fn a_stopped_primary() {
    limiting_resumes_with_the_replicated_counts(RedisServer::pause).await;
}

#[actix_web::test]
async fn sentinels_may_have_no_password_their_own_or_the_primarys() {
    let primary = RedisServer::default();
    primary.run::<()>("ACL SETUSER app on >p@ss ~* +@all");
    let sentinel = RedisServer::with_options(&["--sentinel"]);
    sentinel.run::<()>(&format!("SENTINEL MONITOR service 127.0.0.1 {} 1", primary.port));
    let host = format!("127.0.0.1:{}", sentinel.port);
    let works = async |tail: &str| {
        let backend =
            Redis::connect(format!(" REDIS+Sentinel://app:p%40ss@{host}, /service{tail}\n"))
                .await?;
        assert_eq!(TestApp::behind(&limiter(backend, 9, 5000)).await.get("/").await.status, 200);
        Ok::<_, ConfigError>(())
    };
    works("").await.unwrap();
    let unknown = works("s").await.unwrap_err();
    assert!(unknown.to_string().contains("do not know this service"), "{unknown}");
    assert!(matches!(Redis::connect(sentinel.url()).await, Err(ConfigError::RedisWithoutScripts)));

    sentinel.run::<()>("ACL SETUSER app on >p@ss +@all");
    sentinel.run::<()>("ACL SETUSER default on >own");
    works("/").await.unwrap();
    works("?sentinel_password=own").await.unwrap();
    assert!(matches!(works("?sentinel_password=wrong").await, Err(ConfigError::RedisCredentials)));
}

#[actix_web::test]
async fn a_planned_failover_is_followed_while_the_old_primary_still_takes_writes() {
    let primary = RedisServer::default();
    let replica = primary.replica().await;
    let sentinels = primary.sentinels().await;
    let url = format!("redis+sentinel://{}/service", hosts(&sentinels));
    let limiter = limiter(Redis::connect(&url).await.unwrap(), 100_000, 5000);
    let app = TestApp::behind(&limiter).await;
    assert_eq!(app.admitted("/", 20).await, 20);

    let fails_over = async || sentinels[2].try_run::<()>("SENTINEL FAILOVER service").is_ok();
    within(20, "the failover starts", fails_over).await;
    within(20, "the replica is promoted", async || {
        app.get("/").await;
        sentinels[2].run::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME service").1
            == replica.port
    })
    .await;
    sleep_ms(1000).await;
    let (old, new) = (primary.script_calls(), replica.script_calls());
    assert_eq!(app.admitted("/", 20).await, 20);
    assert!(primary.run::<String>("INFO replication").contains("role:master"));
    assert_eq!((primary.script_calls() - old, replica.script_calls() - new), (0, 20));
}

#[actix_web::test]
async fn the_documented_rights_are_enough_and_a_missing_one_is_named() {
    let primary = RedisServer::default();
    primary.run::<()>(&documented_acl("limiter"));
    let sentinel = RedisServer::with_options(&["--sentinel"]);
    sentinel.run::<()>(&format!("SENTINEL MONITOR service 127.0.0.1 {} 1", primary.port));
    sentinel.run::<()>(&documented_acl("watcher").replace(">secret", ">a+b"));
    let url = format!(
        "redis+sentinel://limiter:secret@{}/service/2?sentinel_username=watcher&sentinel_password=a+b",
        hosts(std::slice::from_ref(&sentinel))
    );
    let app = TestApp::behind(&limiter(Redis::connect(&url).await.unwrap(), 2, 5000)).await;
    assert_eq!(app.admitted("/", 3).await, 2);

    sentinel.run::<()>("ACL SETUSER watcher -sentinel|masters");
    let message = Redis::connect(&url).await.unwrap_err().to_string();
    let rights = documented_acl("watcher").split_once(">secret ").unwrap().1.to_owned();
    assert!(message.contains("SENTINEL MASTERS") && message.contains(&rights), "{message}");
}
