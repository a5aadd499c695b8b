//! Measures memory in a process of its own, whose counting allocator would distort timings.
//!
//! `memory SUBJECT CLIENTS` prints heap bytes a client. `memory Hybrid URL` prints the heap's growth
//! at its peak under a million one-off clients, and once they have expired.

use std::{alloc::System, time::Duration};

use actix_trypema::{
    Hybrid, TrypemaLimiter,
    extract::PeerIp,
    trypema::{RateLimit, WindowSize},
};
use actix_trypema_benches::{load::Load, subject::Subject};
use actix_web::{App, HttpResponse, test, web};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn heap() -> f64 {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated as f64 - stats.bytes_deallocated as f64
}

#[actix_web::main]
async fn main() {
    let arguments: Vec<_> = std::env::args().collect();
    match Subject::LIMITERS.into_iter().find(|subject| format!("{subject:?}") == arguments[1]) {
        Some(subject) => per_client(subject, arguments[2].parse().unwrap()).await,
        None => one_off_clients(&arguments[2]).await,
    }
}

async fn per_client(subject: Subject, clients: u32) {
    let load = Load { clients, ..Load::PLAIN };
    let setup = subject.setup(load, "").await.unwrap();
    let app = test::init_service(App::new().configure(|app| setup(app))).await;
    let before = heap();
    load.send(&app, (0..clients).map(|turn| load.request(turn.into()))).await;
    println!("{}", (heap() - before) / f64::from(clients));
}

async fn one_off_clients(url: &str) {
    let backend = Hybrid::connect_with(url, WindowSize::seconds_or_panic(1), |builder| builder);
    let limiter = TrypemaLimiter::builder(backend.await.unwrap())
        .namespace("once")
        .extractor(PeerIp::default())
        .rate(RateLimit::per_second_or_panic(10.0))
        .build();
    let resource = web::resource("/").wrap(limiter.unwrap()).to(HttpResponse::Ok);
    let app = test::init_service(App::new().service(resource)).await;
    let load = Load { clients: 1_000_000, in_flight: 64, ..Load::PLAIN };

    // Fills actix's pools, and lets those clients expire too.
    load.send(&app, (0..1000).map(|turn| load.request(turn))).await;
    let expiry = || actix_web::rt::time::sleep(Duration::from_secs(3));
    expiry().await;
    let (before, mut peak) = (heap(), 0.0);
    for batch in 0..100 {
        load.send(&app, (0..10_000).map(|turn| load.request(batch * 10_000 + turn))).await;
        peak = heap().max(peak);
    }
    expiry().await;
    println!("{} {}", peak - before, heap() - before);
}
