//! A busy client on `Local` is counted exactly, and every change reaches its next request.

use std::sync::Barrier;

use actix_trypema::{
    Client, Limit, Local, Registry, TrypemaLimiter, derived_key, extract::PeerIp, rate_limit,
    trypema::WindowSize,
};
use actix_trypema_suite::{TestApp, per_minute, used};
use actix_web::get;

fn client(limit: Limit) -> (Registry, Client) {
    let registry = Registry::builder().backend("default", Local::default()).limit("jobs", limit);
    let registry = registry.build().unwrap();
    let client = registry.client("jobs", "203.0.113.7").unwrap();
    (registry, client)
}

#[actix_web::test]
async fn racing_threads_get_exactly_the_limit_whatever_their_costs() {
    let (_, client) = client(Limit::per_day(200_003));
    let start = Barrier::new(4);
    let spend = |cost: u64| {
        start.wait();
        actix_web::rt::System::new().block_on(async {
            let mut spent = 0;
            while client.spend(cost).await.is_ok() {
                spent += cost;
            }
            spent
        })
    };
    let spent: u64 = std::thread::scope(|scope| {
        let threads = [1, 1, 3, 7].map(|cost| scope.spawn(move || spend(cost)));
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert_eq!((spent, used(&client).await), (200_003, 200_003));
}

#[rate_limit(namespace = "leased", per_minute = 3000, per_day = 5000, remaining_header = true)]
#[get("/a")]
async fn first() -> &'static str {
    ""
}

#[rate_limit(namespace = "leased", per_minute = 3000, per_day = 5000, headers = github)]
#[get("/b")]
async fn second() -> &'static str {
    ""
}

#[actix_web::test]
async fn remaining_falls_by_one_on_every_handler_of_the_namespace() {
    let app = TestApp::fresh((first, second)).await;
    for sent in 1..=3000 {
        let reply = app.get(if sent % 100 < 80 { "/a" } else { "/b" }).await;
        assert_eq!(reply.number("x-ratelimit-remaining"), Some(3000 - sent));
    }
    assert_eq!(app.get("/a").await.status, 429);
}

#[actix_web::test]
async fn a_change_to_a_busy_client_applies_to_its_next_request() {
    let (registry, client) = client(Limit::per_day(1_000_000));
    let spend = async |times| {
        for _ in 0..times {
            client.spend(1).await.unwrap();
        }
    };
    spend(1000).await;
    assert_eq!(used(&client).await, 1000);
    spend(1000).await;
    client.reset().await.unwrap();
    spend(1000).await;
    registry.set_limit("jobs", Limit::per_day(1001)).unwrap();
    spend(1).await;
    assert!(client.spend(1).await.is_err());
    registry.set_limit("jobs", Limit::per_day(1_000_000)).unwrap();
    spend(1000).await;
    client.set_limit(WindowSize::days(1).unwrap(), 2002).await.unwrap();
    spend(1).await;
    assert!(client.spend(1).await.is_err());
}

#[actix_web::test]
async fn the_provider_shows_only_what_was_spent() {
    let backend = Local::default();
    let limiter = TrypemaLimiter::builder(backend.clone()).namespace("seen");
    let limiter = limiter.extractor(PeerIp::default()).rate(per_minute(100_000));
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    let key = derived_key("seen", "203.0.113.7");
    for sent in [500, 1000] {
        assert_eq!(app.admitted("/", 500).await, 500);
        assert_eq!(backend.provider().absolute().get(&key), sent);
    }
}
