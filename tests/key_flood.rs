//! The memory of a key flood. It is read for the whole process, so this is one test.
#![cfg(target_os = "linux")]

use actix_trypema::{
    Local, TrypemaLimiter,
    extract::Header,
    trypema::{RateLimit, WindowSize},
};

fn kilobytes(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[actix_web::test]
async fn three_million_invented_keys_take_at_most_450_mb() {
    let limiter = TrypemaLimiter::builder(Local::new(WindowSize::days_or_panic(1)).unwrap())
        .namespace("a-namespace-of-the-longest-kind")
        .extractor(Header::new("key").unwrap())
        .rate(RateLimit::per_day_or_panic(100.0))
        .build()
        .unwrap();
    let before = kilobytes("VmRSS:");
    for key in 0..3_000_000 {
        let _ = limiter.client(&format!("key {key}")).unwrap().spend(1).await;
    }
    let megabytes = (kilobytes("VmHWM:") - before) * 1024 / 1_000_000;
    println!("{megabytes} MB");
    assert!(megabytes <= 450);
}
