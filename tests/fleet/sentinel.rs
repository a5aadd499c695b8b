//! Real Sentinels over a primary and a replica.

use actix_trypema::{ConfigError, Hybrid, Redis};
use actix_trypema_suite::{RedisServer, TestApp, within};

use crate::cluster::limiter;

fn hosts(sentinels: &[RedisServer]) -> String {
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
