//! What reaches Redis.

use std::time::Duration;

use actix_trypema::{Count, Strategy, rate_limit, trypema::RateLimit};
use actix_trypema_suite::{
    Fixture, OnRedis, TestApp, get, header_number, on_redis, per_minute, sleep_ms,
};
use actix_web::{App, HttpResponse, get, web};

use crate::Shared;

on_redis!(
    a_refused_flood_stays_off_redis,
    a_flood_refused_by_the_longer_window_stays_off_redis,
    a_remembered_refusal_counts_down_and_yields_to_what_fits,
    expired_buckets_do_not_pile_up_below_the_limit,
);

#[actix_web::test]
async fn an_admission_is_one_script_call_in_one_round_trip() {
    let fixture = OnRedis::default();
    let limiter = fixture.limiter(60).await.rate(per_minute(200)).build().unwrap();
    let app = TestApp::behind(&limiter).await;
    app.get("/").await;
    let reads = || fixture.stat("total_reads_processed");
    let (calls, reads_before) = (fixture.script_calls(), reads());
    assert_eq!(app.admitted("/", 100).await, 100);
    // The rest are this test's own commands, and heartbeats.
    assert!(reads() - reads_before < 130);
    assert_eq!(fixture.script_calls() - calls, 100);
}

async fn a_refused_flood_stays_off_redis(fixture: impl Shared) {
    let limiter =
        async |namespace| fixture.limiter(60).await.namespace(namespace).rate(per_minute(5));
    for limiter in [
        limiter("absolute").await,
        limiter("suppressed").await.strategy(Strategy::Suppressed),
        limiter("blocked").await.block_for(Duration::from_secs(60)),
        limiter("failures").await.count(Count::Failures),
    ] {
        let app = App::new().wrap(limiter.build().unwrap());
        let app = TestApp::new(app.default_service(web::to(HttpResponse::Unauthorized))).await;
        assert_eq!(app.statuses("/", 5).await, [401; 5]);
        let calls = fixture.script_calls();
        assert!(app.statuses("/", 20_000).await.iter().all(|&status| status == 429));
        assert!(fixture.script_calls() - calls <= 200, "{}", fixture.script_calls() - calls);
    }
}

#[rate_limit(namespace = "windows", per_second = 100, per_hour = 5)]
#[get("/")]
async fn windows() -> &'static str {
    ""
}

async fn a_flood_refused_by_the_longer_window_stays_off_redis(fixture: impl Shared) {
    let app = TestApp::with(&fixture.registry().await, windows).await;
    assert_eq!(app.admitted("/", 20_000).await, 5);
    assert!(fixture.script_calls() <= 200);
}

async fn a_remembered_refusal_counts_down_and_yields_to_what_fits(fixture: impl Shared) {
    let limiter = (fixture.limiter(60).await)
        .rate_fn(|request, _| per_minute(header_number(request, "limit").unwrap()))
        .cost_fn(|request| header_number(request, "cost").unwrap());
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    let spend = async |limit: u64, cost: u64| {
        let reply =
            app.send(get("/").insert_header(("limit", limit)).insert_header(("cost", cost)));
        reply.await.rejection.map(|info| info.retry_after.unwrap())
    };
    assert_eq!(spend(10, 7).await, None);
    let (first, calls) = (spend(10, 5).await.unwrap(), fixture.script_calls());
    sleep_ms(200).await;
    assert!(spend(10, 5).await.unwrap() <= first - Duration::from_millis(200));
    assert_eq!(fixture.script_calls(), calls);
    assert_eq!(spend(10, 3).await, None);
    assert_eq!(spend(15, 5).await, None);
}

async fn expired_buckets_do_not_pile_up_below_the_limit(fixture: impl Shared) {
    let limiter = fixture.limiter(1).await.rate(RateLimit::per_second_or_panic(1e6));
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    for _ in 0..200 {
        app.statuses("/", 10).await;
        sleep_ms(11).await;
    }
    // 100 buckets of 14 bytes, and the headers.
    let bytes: u64 = fixture.run("STRLEN actix-trypema.v2:test_203.0.113.7");
    assert!((100..1460).contains(&bytes), "{bytes}");
}
