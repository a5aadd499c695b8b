//! `concurrent` across a fleet.

use actix_trypema::{BackendErrorPolicy, Local};
use actix_trypema_suite::{Fixture, OnRedis, RedisServer, TestApp, get, within};

use crate::node;

#[actix_web::test]
async fn a_killed_instances_slot_comes_free_and_a_long_export_keeps_its_own() {
    let redis = RedisServer::default();
    let [living, killed] = [node(&redis), node(&redis)];
    let (long, abandoned) = (living.open("/export", &[]), killed.open("/export", &[]));
    assert_eq!(
        [long.0, abandoned.0, living.open("/export", &[]).0, killed.open("/export", &[]).0],
        [200, 200, 429, 429]
    );

    // A client that hangs up frees its slot for another instance's.
    drop(abandoned);
    let mut open = Vec::new();
    let mut starts = async |node: &actix_trypema_suite::Server| {
        open.extend(Some(node.open("/export", &[])).filter(|(status, _)| *status == 200));
        open.len()
    };
    within(2, "the abandoned slot is free", async || starts(&killed).await == 1).await;
    drop(killed);
    within(30, "the killed instance's slot is free", async || starts(&living).await == 2).await;
    // The long export is older than that slot was.
    assert_eq!(living.open("/export", &[]).0, 429);
}

#[actix_web::test]
async fn requests_admitted_in_an_outage_hold_slots_once_redis_is_back() {
    let fixture = OnRedis::default();
    let limiter = fixture.limiter(60).await.concurrent(2);
    let limiter =
        limiter.on_backend_error(BackendErrorPolicy::Fallback(Local::default())).build().unwrap();
    let (app, client) = (TestApp::behind(&limiter).await, limiter.client("203.0.113.7").unwrap());
    fixture.kill();
    let running = [app.open(get("/")).await, app.open(get("/")).await];
    assert_eq!((running[1].status().as_u16(), app.statuses("/", 5).await), (200, vec![429; 5]));

    fixture.start();
    let running_now = async || client.usage().await.ok().and_then(|usage| usage.running);
    within(9, "the slots are stored", async || running_now().await == Some(2)).await;
    drop(running);
    assert_eq!(running_now().await, Some(0));
}
