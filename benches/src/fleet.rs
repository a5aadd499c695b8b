//! What a limiter costs Redis, and what a distant Redis costs a request.

use std::time::{Duration, Instant};

use actix_trypema_benches::{load::Load, subject::Subject};
use actix_trypema_suite::{RedisServer, Relay};
use actix_web::{App, test};
use futures_util::future::join_all;

use crate::timing::median;

/// For clients that made one request each.
pub async fn bytes_in_redis(subject: Subject, load: Load) -> f64 {
    let redis = RedisServer::default();
    let setup = subject.setup(load, &redis.url()).await.unwrap();
    let app = test::init_service(App::new().configure(|app| setup(app))).await;
    let before = redis.stat("used_memory");
    load.send(&app, (0..load.clients).map(|turn| load.request(turn.into()))).await;
    (redis.stat("used_memory") - before) as f64 / f64::from(load.clients)
}

/// For each subject, the median nanoseconds of Redis's user and system time a request.
pub async fn cpu_in_redis(subjects: &[Subject], load: Load) -> Vec<f64> {
    let redis = RedisServer::default();
    let seconds = || -> f64 {
        let info: String = redis.run("INFO cpu");
        let times = info.lines().filter_map(|line| {
            line.strip_prefix("used_cpu_sys:").or(line.strip_prefix("used_cpu_user:"))
        });
        times.map(|time| time.parse::<f64>().unwrap()).sum()
    };
    let mut apps = Vec::new();
    for subject in subjects {
        let setup = subject.setup(load, &redis.url()).await.unwrap();
        apps.push((test::init_service(App::new().configure(|app| setup(app))).await, Vec::new()));
    }
    let requests = if load.in_flight > 1 { 25_000 } else { 2500 };
    for round in 0..15 {
        for (app, times) in &mut apps {
            let before = seconds();
            load.send(&*app, (0..requests).map(|turn| load.request(round * requests + turn))).await;
            times.push((seconds() - before) * 1e9 / requests as f64);
        }
    }
    apps.into_iter().map(|(_, times)| median(times)).collect()
}

/// For each subject, the median nanoseconds that a request takes when Redis is `distance` away, and 24
/// callers each pause for up to a millisecond between their requests.
pub async fn latency(subjects: &[Subject], load: Load, distance: Duration) -> Vec<f64> {
    let redis = RedisServer::default();
    let relay = Relay::to(redis.port, distance);
    let mut medians = Vec::new();
    for subject in subjects {
        let setup = subject.setup(load, &relay.url).await.unwrap();
        let app = test::init_service(App::new().configure(|app| setup(app))).await;
        let end = Instant::now() + Duration::from_secs(2);
        let caller = async |_| {
            let mut times = Vec::new();
            while Instant::now() < end {
                actix_web::rt::time::sleep(Duration::from_micros(fastrand::u64(..1000))).await;
                let (request, start) = (load.request(fastrand::u64(..1 << 40)), Instant::now());
                load.send(&app, [request]).await;
                times.push(start.elapsed().as_secs_f64() * 1e9);
            }
            times
        };
        medians.push(median(join_all((0..24).map(caller)).await.concat()));
    }
    medians
}
