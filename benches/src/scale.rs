//! Work that is not a request's, at its usual size and at ten times that.

use std::time::{Duration, Instant};

use actix_trypema::{Backend, Limit, Local, Redis, Registry};
use actix_trypema_benches::{load::Load, ours};
use actix_trypema_suite::{RedisServer, TestApp, address};
use futures_util::future::join_all;

pub async fn print() {
    println!("\n| Work | Usual size | Ten times that |\n|---|--:|--:|");
    let local = async |load| ours::registry(load, Local::default()).await;
    let bans = |bans| Load { bans, ..Load::PLAIN };
    let namespaces = |others| Load { others, ..Load::PLAIN };
    row("Building a registry with 1,000 namespaces", 1000, async |size| {
        timed(local(namespaces(size))).await
    })
    .await;
    row("The admin page with 1,000 namespaces", 1000, async |size| {
        page(local(namespaces(size)).await).await
    })
    .await;
    row("The admin page with 10,000 bans", 10_000, async |size| {
        page(local(bans(size)).await).await
    })
    .await;
    row("Making 10,000 bans in process", 10_000, async |size| timed(local(bans(size))).await).await;
    row("Making 1,000 bans on Redis, one by one", 1000, async |size| {
        let redis = RedisServer::default();
        timed(ours::registry(bans(size), Redis::connect(redis.url()).await.unwrap())).await
    })
    .await;
    row("Connecting to a Redis with 10,000 bans", 10_000, async |size| {
        let redis = RedisServer::default();
        let registry =
            ours::registry(Load::PLAIN, Redis::connect(redis.url()).await.unwrap()).await;
        join_all(
            (0..size)
                .map(async |it| registry.ban(&address(it), Duration::from_hours(1)).await.unwrap()),
        )
        .await;
        timed(Redis::connect(redis.url())).await
    })
    .await;
    row("Spending from 10,000 customers' own plans", 10_000, async |size| {
        plans(Local::default(), size).await
    })
    .await;
    row("Queueing and dropping 2,000 waiters", 2000, queue).await;
}

async fn row(name: &str, size: u32, measure: impl AsyncFn(u32) -> Duration) {
    let [usual, large] =
        [measure(size).await, measure(10 * size).await].map(|it| it.as_secs_f64() * 1e3);
    println!("| {name} | {usual:.1} ms | {large:.1} ms |");
}

async fn timed<T>(work: impl Future<Output = T>) -> Duration {
    let start = Instant::now();
    let _result = work.await;
    start.elapsed()
}

async fn page(registry: Registry) -> Duration {
    let app = TestApp::with(&registry, registry.admin("/limits", |_| true)).await;
    timed(async { assert_eq!(app.get("/limits").await.status, 200) }).await
}

async fn plans(backend: impl Backend, customers: u32) -> Duration {
    let registry = ours::registry(Load::PLAIN, backend).await;
    timed(async {
        for number in 0..customers {
            let start =
                std::time::UNIX_EPOCH + Duration::from_secs(1_700_000_000 + u64::from(number) * 61);
            let plan = Limit::per_minute(100 + u64::from(number))
                .and(Limit::per_month(1000).starting(start));
            registry
                .client("wrapped", &address(number))
                .unwrap()
                .with_limit(plan)
                .spend(1)
                .await
                .unwrap();
        }
    })
    .await
}

async fn queue(waiters: u32) -> Duration {
    let registry = ours::registry(Load::PLAIN, Local::default()).await;
    let client = registry.client("wrapped", "one").unwrap().with_limit(Limit::per_hour(1));
    client.spend(1).await.unwrap();
    timed(async {
        let mut waiting: Vec<_> = (0..waiters).map(|_| Box::pin(client.wait(1))).collect();
        for waiter in &mut waiting {
            assert!(futures_util::FutureExt::now_or_never(waiter).is_none());
        }
    })
    .await
}
