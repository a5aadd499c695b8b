//! A real Redis Cluster.

use std::time::Duration;

use actix_trypema::{Backend, BackendErrorPolicy, Hybrid, Redis, TrypemaLimiter, extract::PeerIp};
use actix_trypema_suite::{
    Cluster, RedisServer, TestApp, address, cluster_node, from, per_minute, sleep_ms, used, within,
};
use futures_util::future::{join, join_all};

pub fn limiter(backend: impl Backend, limit: u64, timeout: u64) -> TrypemaLimiter {
    let limiter = TrypemaLimiter::builder(backend).namespace("test").extractor(PeerIp::default());
    let limiter = limiter.rate(per_minute(limit)).backend_timeout(Duration::from_millis(timeout));
    limiter.on_backend_error(BackendErrorPolicy::FailClosed).build().unwrap()
}

/// One request of each client, at once.
async fn round(app: &TestApp, clients: &[String]) -> Vec<u16> {
    join_all(clients.iter().map(async |client| app.send(from(client, "/")).await.status)).await
}

fn clients(count: u32) -> Vec<String> {
    (0..count).map(address).collect()
}

fn clients_on(node: &RedisServer) -> Vec<String> {
    node.keys().iter().filter_map(|key| Some(key.split_once("test_")?.1.to_owned())).collect()
}

#[actix_web::test]
async fn clients_spread_over_the_shards_and_keep_their_limits_while_slots_move() {
    let cluster = Cluster::start().await;
    let redis =
        TestApp::behind(&limiter(Redis::connect(cluster.url()).await.unwrap(), 12, 5000)).await;
    // A plain URL of any node will do.
    let hybrid = Hybrid::connect(cluster.replicas[2].url()).await.unwrap();
    let hybrid = TestApp::behind(&limiter(hybrid, 12, 5000)).await;
    let all = clients(60);
    assert_eq!(round(&redis, &all).await, [200; 60]);
    assert!(cluster.primaries.iter().all(|node| clients_on(node).len() >= 10));

    let [from, to, other] = &cluster.primaries[..] else { unreachable!() };
    let (from_id, to_id): (String, String) = (from.run("CLUSTER MYID"), to.run("CLUSTER MYID"));
    let keys = from.keys();
    let slots: Vec<u16> =
        keys.iter().map(|key| from.run(&format!("CLUSTER KEYSLOT {key}"))).collect();
    let set_slots = |node: &RedisServer, state: &str| {
        slots.iter().for_each(|slot| node.run::<()>(&format!("CLUSTER SETSLOT {slot} {state}")));
    };
    let both = async || {
        let (first, second) = join(round(&redis, &all), round(&hybrid, &all)).await;
        assert_eq!([first, second], [[200; 60]; 2]);
    };
    set_slots(to, &format!("IMPORTING {from_id}"));
    set_slots(from, &format!("MIGRATING {to_id}"));
    both().await;
    let migrate = async {
        for key in &keys {
            from.run::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", to.port));
            actix_web::rt::task::yield_now().await;
        }
    };
    join(both(), migrate).await;
    to.run::<()>("SCRIPT FLUSH");
    both().await;
    [to, from, other].iter().for_each(|node| set_slots(node, &format!("NODE {to_id}")));
    both().await;
    both().await;
    assert_eq!([round(&hybrid, &all).await, round(&redis, &all).await], [[200; 60], [429; 60]]);
    assert_eq!(clients_on(from), [""; 0]);
}

async fn a_shard_fails_alone_and_then_fails_over(fail: fn(&RedisServer)) {
    let cluster = Cluster::start().await;
    let limiter = limiter(Redis::connect(cluster.url()).await.unwrap(), 100_000, 700);
    let (app, all) = (TestApp::behind(&limiter).await, clients(30));
    assert_eq!(round(&app, &all).await, [200; 30]);
    // It is the first node of the URL.
    let (primary, replica) = (&cluster.primaries[0], &cluster.replicas[0]);
    let (lost, others): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|it| clients_on(primary).contains(it));
    primary.replicate_to(replica).await;

    fail(primary);
    assert_eq!(round(&app, &lost).await, vec![503; lost.len()]);
    let (mut rounds, mut resumed) = (1, 0);
    let is_promoted = || replica.run::<String>("INFO replication").contains("role:master");
    within(30, "the replica is promoted", async || {
        let (first, second) = join(round(&app, &lost[..1]), round(&app, &others)).await;
        assert_eq!(second, vec![200; others.len()]);
        (rounds, resumed) = (rounds + 1, resumed + u64::from(first == [200]));
        is_promoted()
    })
    .await;
    within(3, "limiting resumes", async || round(&app, &lost[..1]).await == [200]).await;
    for (client, expected) in [(&lost[0], resumed + 2), (&lost[1], 1), (&others[0], rounds)] {
        assert_eq!(used(&limiter.client(client).unwrap()).await, expected);
    }

    let restarted =
        TestApp::behind(&self::limiter(Redis::connect(cluster.url()).await.unwrap(), 2, 5000))
            .await;
    assert_eq!(
        [round(&restarted, &lost[1..2]).await, round(&restarted, &lost[1..2]).await],
        [[200], [429]]
    );
}

#[actix_web::test]
async fn a_killed_primary() {
    a_shard_fails_alone_and_then_fails_over(RedisServer::kill).await;
}

#[actix_web::test]
async fn a_cost_that_waits_for_a_killed_primary_is_settled_on_its_replica() {
    use actix_trypema::{ActualCost, Limit};
    use actix_web::{App, HttpResponse, web};
    let cluster = Cluster::start().await;
    let limiter = TrypemaLimiter::builder(Redis::connect(cluster.url()).await.unwrap());
    let limiter = limiter.namespace("held").extractor(PeerIp::default()).limit(Limit::per_hour(90));
    let limiter =
        limiter.reserve_fn(|_| 50).backend_timeout(Duration::from_secs(5)).build().unwrap();
    let handler = async |cost: ActualCost| {
        cost.set(7);
        // The cost is settled when the response is dropped.
        let mut response = HttpResponse::Ok().finish();
        response.extensions_mut().insert(cost);
        response
    };
    let app =
        TestApp::new(App::new().wrap(limiter.clone()).default_service(web::to(handler))).await;
    let (all, mut responses) = (clients(30), Vec::new());
    for client in &all {
        responses.push(app.open(from(client, "/")).await);
    }
    let primary = &cluster.primaries[0];
    primary.replicate_to(&cluster.replicas[0]).await;
    primary.kill();
    sleep_ms(600).await;
    drop(responses);
    for client in &all {
        let client = limiter.client(client).unwrap();
        let is_settled = async || client.usage().await.is_ok_and(|it| it.windows[0].used == 7);
        within(30, "the cost is settled", is_settled).await;
    }
}

#[actix_web::test]
async fn a_stopped_primary() {
    a_shard_fails_alone_and_then_fails_over(RedisServer::pause).await;
}

/// A node that has every slot is, like such a proxy, one address that answers `CROSSSLOT`.
#[actix_web::test]
async fn a_sharding_proxy_that_refuses_batches_works() {
    let node = cluster_node();
    node.run::<()>("CLUSTER ADDSLOTSRANGE 0 16383");
    within(9, "it is up", async || node.run::<String>("CLUSTER INFO").contains("state:ok")).await;
    let app = TestApp::behind(&limiter(Redis::connect(node.url()).await.unwrap(), 2, 5000)).await;
    node.pause();
    let resume = async {
        sleep_ms(100).await;
        node.resume();
    };
    let all = clients(50);
    assert_eq!(join(round(&app, &all), resume).await.0, [200; 50]);
    assert_eq!([round(&app, &all).await, round(&app, &all).await], [[200; 50], [429; 50]]);
    let stats: String = node.run("INFO commandstats");
    let evals = stats.lines().find(|line| line.starts_with("cmdstat_eval:")).unwrap();
    assert!(evals.ends_with("failed_calls=0"), "a script has failed: {evals}");
}

#[actix_web::test]
async fn the_documented_rights_are_enough() {
    let cluster = Cluster::start().await;
    cluster.nodes().for_each(|node| node.run(&crate::setup::documented_acl("limiter")));
    let url = cluster.url().replace("://", "://limiter:secret@");
    let app = TestApp::behind(&limiter(Redis::connect(url).await.unwrap(), 1, 5000)).await;
    let all = clients(50);
    assert_eq!([round(&app, &all).await, round(&app, &all).await], [[200; 50], [429; 50]]);
    assert!(
        cluster
            .nodes()
            .all(|node| node.run::<Vec<actix_trypema::redis::Value>>("ACL LOG").is_empty())
    );
}

#[actix_web::test]
async fn buckets_periods_and_queues_work_across_shards() {
    let cluster = Cluster::start().await;
    let limiter = limiter(Hybrid::connect(cluster.url()).await.unwrap(), 1, 5000);
    let plan = "2/s burst 1, 2/month from 2027-01-31".parse::<actix_trypema::Limit>().unwrap();
    join_all(clients(30).iter().map(async |key| {
        let client = limiter.client(key).unwrap().with_limit(plan.clone());
        assert!(join_all([client.wait(1), client.wait(1)]).await.iter().all(Result::is_ok));
        assert_eq!(client.usage().await.unwrap().windows[1].used, 2);
        assert!(client.spend(1).await.unwrap_err().is_limited());
    }))
    .await;
    assert!(cluster.primaries.iter().all(|node| !node.keys().is_empty()));
}
