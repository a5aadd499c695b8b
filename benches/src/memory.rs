//! Measures memory in a process of its own, whose counting allocator would distort timings.
//!
//! `memory SUBJECT CLIENTS window|bucket` prints heap bytes a client.

use std::alloc::System;

use actix_trypema_benches::{
    load::{Load, Options},
    subject::Subject,
};
use actix_web::{App, test};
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
    let subject =
        Subject::LIMITERS.into_iter().find(|it| format!("{it:?}") == arguments[1]).unwrap();
    let options = if arguments[3] == "bucket" { Options::Bucket } else { Options::HeadersOff };
    let load = Load { clients: arguments[2].parse().unwrap(), options, ..Load::PLAIN };
    let setup = subject.setup(load, "").await.unwrap();
    let app = test::init_service(App::new().configure(|app| setup(app))).await;
    let before = heap();
    load.send(&app, (0..load.clients).map(|turn| load.request(turn.into()))).await;
    println!("{:.0}", (heap() - before) / f64::from(load.clients));
}
