//! Millions of invented keys, under default settings. Memory is read for the whole process, so each
//! flood runs in a process of its own.
#![cfg(target_os = "linux")]

use std::{process::Command, time::Duration};

use actix_trypema::{Count, Local, TestClock, TrypemaLimiter, extract::Header};
use actix_trypema_suite::used;

fn megabytes(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024 / 1_000_000
}

/// Runs the calling test again in a new process, and there runs the flood.
async fn in_450_mb(flood: impl Future<Output = ()>) {
    if std::env::var_os("FLOODING").is_some() {
        let before = megabytes("VmRSS:");
        flood.await;
        let growth = megabytes("VmHWM:") - before;
        println!("{growth} MB");
        assert!(growth <= 450, "{growth} MB");
        return;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut process = Command::new(std::env::current_exe().unwrap());
    let output = process.args(["--exact", &test, "--nocapture"]).env("FLOODING", "").output();
    let output = output.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    println!("{text}");
    assert!(text.contains("1 passed"));
}

fn limiter(backend: &Local, namespace: &str, limit: &str) -> TrypemaLimiter {
    TrypemaLimiter::builder(backend.clone())
        .namespace(format!("a-namespace-of-the-longest-{namespace}"))
        .extractor(Header::new("key").unwrap())
        .limit(limit.parse().unwrap())
        .count(Count::Failures)
        .block_for(Duration::from_mins(30))
        .build()
        .unwrap()
}

async fn spends(limiter: &TrypemaLimiter, key: &str, cost: u64) -> bool {
    limiter.client(key).unwrap().spend(cost).await.is_ok()
}

async fn newcomers_and_an_attack(limit: &str) {
    let (limiter, mut guesses) = (limiter(&Local::default(), "kind", limit), 0);
    for key in 0..3_000_000 {
        assert!(spends(&limiter, &format!("newcomer {key}"), 1).await);
        // The attack starts when the table is full.
        if key > 1_500_000 && key % 10_000 == 0 {
            guesses += u32::from(spends(&limiter, "victim", 1).await);
        }
    }
    assert_eq!(guesses, 5);
}

#[actix_web::test]
async fn a_flood_shuts_nobody_out_and_hides_no_attack() {
    in_450_mb(newcomers_and_an_attack("5/day")).await;
}

#[actix_web::test]
async fn nor_does_one_on_eight_windows() {
    let limit = "5/1h, 9/2h, 9/3h, 9/4h, 9/5h, 9/6h, 9/day, 9/month";
    in_450_mb(newcomers_and_an_attack(limit)).await;
}

#[actix_web::test]
async fn a_flood_of_failed_logins_frees_no_account_that_came_before_it() {
    in_450_mb(async {
        let limiter = limiter(&Local::default(), "kind", "5/15m");
        for account in 0..300 {
            assert!(spends(&limiter, &format!("blocked {account}"), 5).await);
            assert!(!spends(&limiter, &format!("blocked {account}"), 1).await);
            assert!(spends(&limiter, &format!("guessed {account}"), 3).await);
        }
        for account in 0..3_000_000 {
            assert!(spends(&limiter, &format!("invented {account}"), 5).await);
        }
        for account in 0..300 {
            let blocked = limiter.client(&format!("blocked {account}")).unwrap();
            assert!(blocked.usage().await.unwrap().blocked_for.is_some());
            assert_eq!(used(&limiter.client(&format!("guessed {account}")).unwrap()).await, 3);
        }
    })
    .await;
}

#[actix_web::test]
async fn a_flood_that_spends_more_erases_no_customers_month() {
    in_450_mb(async {
        let limiter = limiter(&Local::default(), "kind", "1000/month");
        for customer in 0..50_000 {
            assert!(spends(&limiter, &format!("customer {customer}"), 40).await);
        }
        for key in 0..2_000_000 {
            assert!(spends(&limiter, &format!("invented {key}"), 900).await);
        }
        for customer in 0..50_000 {
            assert_eq!(used(&limiter.client(&format!("customer {customer}")).unwrap()).await, 40);
        }
    })
    .await;
}

/// Each round is in a later time bucket of every window.
async fn a_million_keys_come_back(backend: Local, between_rounds: impl Fn()) {
    let limiter = limiter(&backend, "kind", "100/2m, 200/3m, 300/5m");
    for _ in 0..10 {
        for key in 0..1_000_000 {
            assert!(spends(&limiter, &format!("regular {key}"), 1).await);
        }
        between_rounds();
    }
}

#[actix_web::test]
async fn keys_that_come_back_stay_within_the_bound() {
    in_450_mb(a_million_keys_come_back(Local::default(), || ())).await;
}

#[actix_web::test]
async fn they_do_without_trypema_too() {
    let clock = TestClock::new();
    let backend = Local::with_clock(clock.clone());
    in_450_mb(a_million_keys_come_back(backend, || clock.advance(Duration::from_secs(4)))).await;
}

#[actix_web::test]
async fn four_flooded_namespaces_share_the_bound_and_spare_a_small_one() {
    in_450_mb(async {
        let backend = Local::default();
        let small = limiter(&backend, "small", "9/hour");
        let flooded =
            ["a", "b", "c", "d"].map(|it| limiter(&backend, it, "5/hour, 9/day, 9/7days"));
        for key in 0..1_000_000 {
            for limiter in &flooded {
                assert!(spends(limiter, &format!("invented {key}"), 1).await);
            }
            if key % 1000 == 0 {
                assert!(spends(&small, &format!("customer {key}"), 1).await);
            }
        }
        for key in (0..1_000_000).step_by(1000) {
            assert_eq!(used(&small.client(&format!("customer {key}")).unwrap()).await, 1);
        }
    })
    .await;
}
