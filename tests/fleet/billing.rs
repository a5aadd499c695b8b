//! Credit, totals and charges on a real Redis: over a month's turn, an outage and a rolling deploy.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use actix_trypema::{ActualCost, Client, Limit, Redis, Registry, rate_limit};
use actix_trypema_suite::{
    Fixture, OnRedis, RedisServer, Server, Stoppable, TestApp, on_redis, sleep_ms, used, within,
};
use actix_web::{get, web};
use futures_util::future::{join, join_all};

use crate::calendar::{self, Clock};

on_redis!(the_charges_add_up_to_what_was_served_through_an_outage);

const KEY: &str = "actix-trypema.v2:plan_203.0.113.7";
const DAY: u64 = 86_400;

async fn client(server: &RedisServer, limit: &str) -> Client {
    let registry =
        Registry::builder().backend("default", Redis::connect(server.url()).await.unwrap());
    let registry = registry.limit("plan", limit.parse().unwrap()).build().unwrap();
    registry.client("plan", "203.0.113.7").unwrap()
}

#[test]
fn a_job_reads_the_total_after_the_month_has_turned() {
    // 2028-02-01.
    let turn = 21_215 * DAY;
    let clock = Clock::at(turn - 600);
    let (node, redis) = calendar::start(&clock, &clock);
    let usage = |node: &Server| node.get("/usage/monthly-redis/a", &[]).into_body();
    for _ in 0..2 {
        assert_eq!(node.get("/monthly/redis", &[("client", "a")]).status(), 200);
    }
    for (time, expected) in [
        (turn - 5, "2 Some(0)"),
        (turn + 1, "0 Some(2)"),
        (turn + 29 * DAY - 60, "0 Some(2)"),
        (turn + 29 * DAY, "0 Some(0)"),
    ] {
        clock.set(time);
        assert_eq!(usage(&node), expected, "at {time}");
    }
    clock.set(turn + 33 * DAY);
    assert!(redis.keys().iter().all(|key| !key.contains("monthly")));
}

#[rate_limit(namespace = "overage", limit = configured, cost = reserve(10), key = global)]
#[get("/{cost}")]
async fn metered(path: web::Path<u64>, cost: ActualCost) -> &'static str {
    sleep_ms(*path).await;
    cost.set(*path);
    ""
}

async fn the_charges_add_up_to_what_was_served_through_an_outage(fixture: impl Stoppable) {
    let (billed, served) = (Arc::new(AtomicU64::new(0)), AtomicU64::new(0));
    let sum = Arc::clone(&billed);
    let registry = Registry::builder()
        .backend("default", fixture.backend(60).await)
        .limit("overage", "unlimited/month".parse().unwrap())
        .on_charge(move |charge| _ = sum.fetch_add(charge.cost(), Relaxed));
    let app = TestApp::with(&registry.build().unwrap(), metered).await;
    let caller = async |cost: u64| {
        for _ in 0..3000 / cost {
            assert_eq!(app.get(&format!("/{cost}")).await.status, 200);
            served.fetch_add(cost, Relaxed);
        }
    };
    let outages = async {
        for step in [Stoppable::pause, Stoppable::resume, Stoppable::kill, Stoppable::start] {
            sleep_ms(500).await;
            step(&fixture);
        }
    };
    join(join_all((5..25).map(caller)), outages).await;
    within(10, "all is reported", async || billed.load(Relaxed) >= served.load(Relaxed)).await;
    assert_eq!(billed.load(Relaxed), served.load(Relaxed));
}

#[actix_web::test]
async fn a_prepaid_client_is_not_told_that_its_credit_is_gone_while_redis_is_down() {
    use actix_trypema::BackendErrorPolicy::{FailOpen, Fallback};
    let fixture = OnRedis::default();
    let mut apps = Vec::new();
    for (policy, status) in [(FailOpen, 200), (Fallback(actix_trypema::Local::default()), 503)] {
        let limiter = fixture.limiter(60).await.limit(Limit::per_month(0)).on_backend_error(policy);
        apps.push((TestApp::behind(&limiter.build().unwrap()).await, status));
    }
    Stoppable::kill(&fixture);
    for (app, status) in apps {
        assert_eq!(app.get("/").await.status, status);
    }
}

#[actix_web::test]
async fn credit_takes_no_further_round_trip_and_its_key_never_expires() {
    let server = RedisServer::default();
    let client = client(&server, "5/month").await;
    client.grant("top-up", 100, None).await.unwrap();
    client.spend(5).await.unwrap();
    let before = server.script_calls();
    for _ in 0..20 {
        client.spend(1).await.unwrap();
    }
    assert_eq!(server.script_calls() - before, 20);
    assert_eq!(server.run::<i64>(&format!("PTTL {KEY}")), -1);
    client.spend(80).await.unwrap();
    assert!(server.run::<i64>(&format!("PTTL {KEY}")) > 0);
}

#[actix_web::test]
async fn a_decision_by_commit_ebe0233_keeps_credit_ids_and_totals_and_misreads_none() {
    let server = RedisServer::default();
    let client = client(&server, "10/month").await;
    let tomorrow = SystemTime::now() + Duration::from_secs(DAY);
    for (id, expires) in [("a", None), ("b", Some(tomorrow))] {
        client.grant(id, 50, expires).await.unwrap();
    }
    client.spend(12).await.unwrap();

    let decision = "
        open(redis.call('GET', KEYS[1]))
        local month = 2592000 * 256 + CALENDAR
        local used = total(month)
        put(month, record[month][EXPIRES], used + 1)
        save(KEYS[1])
        return { used, has_zero_override and 1 or 0, redis.call('PTTL', KEYS[1]) }";
    let script = [include_str!("v2/record_ebe0233.lua"), decision].concat();
    let mut connection =
        actix_trypema::redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    let seen: [i64; 3] = actix_trypema::redis::cmd("EVAL")
        .arg(script)
        .arg(1)
        .arg(KEY)
        .query(&mut connection)
        .unwrap();
    assert_eq!(seen, [12, 0, -1]);

    assert!(!client.grant("b", 50, None).await.unwrap());
    assert_eq!(client.spend(1).await.unwrap().remaining(), Some(97));
    assert_eq!(used(&client).await, 14);
}
