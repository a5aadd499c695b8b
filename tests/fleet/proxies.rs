//! A proxy that shards by a script's first key, and never says so.

use actix_trypema::{Hybrid, Redis, Registry, rate_limit};
use actix_trypema_suite::{Relay, TestApp, Twemproxy, address, from, used, within};
use actix_web::{get, web};
use futures_util::future::join_all;

use crate::cluster::limiter;

/// How many are admitted of five requests by each of 40 clients, which all come at once.
async fn admitted(apps: &[TestApp], path: impl Fn(u32) -> String) -> usize {
    let mut admitted = 0;
    for round in 0..5_u32 {
        let send = |client: u32| {
            let client = (client + 7 * round) % 40;
            apps[round as usize % apps.len()].send(from(&address(client), &path(client)))
        };
        let replies = join_all((0..40).map(send)).await;
        assert!(replies.iter().all(|reply| matches!(reply.status, 200 | 429)), "{replies:?}");
        admitted += replies.iter().filter(|reply| reply.status == 200).count();
    }
    admitted
}

fn assert_each_record_is_on_one_shard(proxy: &Twemproxy, records: usize) {
    let [first, second] = proxy
        .shards
        .each_ref()
        .map(|shard| shard.keys().into_iter().filter(|key| key.contains('_')).collect::<Vec<_>>());
    assert!(!first.is_empty() && !second.is_empty());
    assert_eq!(first.len() + second.len(), records, "{first:?} {second:?}");
}

#[actix_web::test]
async fn parallel_clients_get_exactly_their_limit() {
    let proxy = Twemproxy::start();
    let apps = [
        TestApp::behind(&limiter(Redis::connect(&proxy.url).await.unwrap(), 2, 5000)).await,
        TestApp::behind(&limiter(Hybrid::connect(&proxy.url).await.unwrap(), 2, 5000)).await,
    ];
    assert_eq!(admitted(&apps, |_| "/".into()).await, 80);
    assert_each_record_is_on_one_shard(&proxy, 40);
}

#[rate_limit(namespace = "proxy-team", per_hour = 1000, key = arg(*client % 4), on_error = fail_closed, backend_timeout = "5s")]
#[rate_limit(namespace = "proxy-user", per_hour = 2, key = arg(client), on_error = fail_closed, backend_timeout = "5s")]
#[get("/{client}")]
async fn stacked(client: web::Path<u32>) -> &'static str {
    ""
}

async fn registry(url: &str) -> Registry {
    Registry::builder().backend("default", Redis::connect(url).await.unwrap()).build().unwrap()
}

#[actix_web::test]
async fn stacked_limits_are_counted_on_their_own_shards() {
    let proxy = Twemproxy::start();
    let registry = registry(&proxy.url).await;
    let apps = [TestApp::with(&registry, stacked).await];
    assert_eq!(admitted(&apps, |client| format!("/{client}")).await, 80);
    assert_eq!(used(&registry.client("proxy-team", "3").unwrap()).await, 20);
    assert_each_record_is_on_one_shard(&proxy, 44);
}

#[actix_web::test]
async fn an_address_that_becomes_a_proxy_is_noticed() {
    let (server, proxy) = (actix_trypema_suite::RedisServer::default(), Twemproxy::start());
    let relay = Relay::to(server.port, std::time::Duration::ZERO);
    let registry = registry(&relay.url).await;
    let apps = [TestApp::with(&registry, stacked).await];
    assert_eq!(apps[0].statuses("/99", 2).await, [200; 2]);

    relay.lead_to(proxy.url.rsplit(':').next().unwrap().parse().unwrap());
    server.kill();
    let client = registry.client("proxy-user", "99").unwrap();
    within(5, "it reconnects", async || client.usage().await.is_ok()).await;
    assert_eq!(admitted(&apps, |client| format!("/{client}")).await, 80);
    assert_each_record_is_on_one_shard(&proxy, 44);
}

#[actix_web::test]
async fn connect_succeeds_while_the_servers_behind_it_are_down() {
    let proxy = Twemproxy::start();
    proxy.shards.iter().for_each(|shard| shard.kill());
    let app = TestApp::behind(&limiter(Redis::connect(&proxy.url).await.unwrap(), 2, 5000)).await;
    proxy.shards.iter().for_each(|shard| shard.start());
    within(5, "limiting starts", async || app.get("/").await.status == 200).await;
    assert_eq!(admitted(&[app], |_| "/".into()).await, 80);
}
