//! Three million invented keys, at the default ceiling. Memory is read for the whole process, so each
//! case runs in a process of its own.
#![cfg(target_os = "linux")]

use std::{process::Command, time::Duration};

use actix_trypema::{Local, TrypemaLimiter, extract::Header};

fn kilobytes(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

async fn flood(limit: &str) {
    let limiter = TrypemaLimiter::builder(Local::default())
        .namespace("a-namespace-of-the-longest-kind")
        .extractor(Header::new("key").unwrap())
        .limit(limit.parse().unwrap())
        .block_for(Duration::from_hours(1))
        .build()
        .unwrap();
    let is_admitted = async |key: String| limiter.client(&key).unwrap().spend(1).await.is_ok();
    let (before, mut guesses) = (kilobytes("VmRSS:"), 0);
    for key in 0..3_000_000 {
        assert!(is_admitted(format!("newcomer {key}")).await);
        // The attack starts when the table is full.
        if key > 1_500_000 && key % 10_000 == 0 {
            guesses += u32::from(is_admitted("victim".into()).await);
        }
    }
    let megabytes = (kilobytes("VmHWM:") - before) * 1024 / 1_000_000;
    println!("{limit}: {megabytes} MB");
    assert!(megabytes <= 450, "{megabytes} MB");
    assert_eq!(guesses, 5);
}

#[actix_web::test]
async fn a_flood_takes_at_most_450_mb_shuts_nobody_out_and_hides_no_attack() {
    if let Ok(limit) = std::env::var("FLOODED_LIMIT") {
        return flood(&limit).await;
    }
    let limits =
        ["5/day", "5/hour, 9/day, 9/7days", "5/1h, 9/2h, 9/3h, 9/4h, 9/5h, 9/6h, 9/day, 9/month"];
    let floods = limits.map(|limit| {
        let mut flood = Command::new(std::env::current_exe().unwrap());
        flood.arg("--nocapture").env("FLOODED_LIMIT", limit).spawn().unwrap()
    });
    assert_eq!(floods.map(|mut flood| flood.wait().unwrap().success()), [true; 3]);
}
