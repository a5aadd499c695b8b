//! What the shared backends cost that is not time.

use std::time::{Duration, Instant};

use actix_trypema_benches::{
    load::{Load, Store},
    subject::Subject,
};
use actix_trypema_suite::{Fixture, OnHybrid, RedisServer, TestApp, per_minute};
use actix_web::{App, rt::time::sleep_until, test};
use futures_util::future::join_all;

/// For clients that made one request each.
pub async fn bytes_in_redis() -> f64 {
    let redis = RedisServer::default();
    let used = || -> f64 {
        let info: String = redis.run("INFO memory");
        info.lines().find_map(|line| line.strip_prefix("used_memory:")).unwrap().parse().unwrap()
    };
    let load = Load { store: Store::Redis, clients: 100_000, in_flight: 64, ..Load::PLAIN };
    let setup = Subject::Middleware.setup(load, &redis.url()).await.unwrap();
    let app = test::init_service(App::new().configure(|app| setup(app))).await;
    let before = used();
    load.send(&app, (0..load.clients).map(|turn| load.request(turn.into()))).await;
    (used() - before) / f64::from(load.clients)
}

/// What `instances` admit together of one client's requests: a burst on each, and then a paced stream.
pub async fn hybrid_admits(instances: usize) -> (usize, usize) {
    let fixture = OnHybrid::default();
    let fleet = |namespace| {
        let fixture = &fixture;
        join_all((0..instances).map(move |_| async move {
            let limiter = fixture.limiter(60).await.namespace(namespace).rate(per_minute(1000));
            TestApp::behind(&limiter.build().unwrap()).await
        }))
    };

    // The worst case: each instance has just learnt that nearly all of the limit is left.
    let apps = fleet("burst").await;
    let mut burst = 0;
    for requests in [1, 2000] {
        burst += join_all(apps.iter().map(|app| app.admitted("/", requests)))
            .await
            .iter()
            .sum::<usize>();
    }

    let (apps, start, mut paced) = (fleet("paced").await, Instant::now(), 0);
    for (turn, app) in (0..2000).zip(apps.iter().cycle()) {
        sleep_until((start + Duration::from_millis(2 * turn)).into()).await;
        paced += app.admitted("/", 1).await;
    }
    (burst, paced)
}
