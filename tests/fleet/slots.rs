//! `concurrent` across a fleet.

use std::{future::poll_fn, pin::Pin, time::Duration};

use actix_trypema::{BackendErrorPolicy, Local, Redis, TrypemaLimiter, extract::PeerIp};
use actix_trypema_suite::{
    Fixture, OnRedis, RedisServer, TestApp, address, from, get, sleep_ms, within,
};
use actix_web::{
    App, Error, HttpRequest, HttpResponse,
    body::{BodySize, MessageBody, SizedStream},
    web::{self, Bytes},
};
use futures_util::{future::join_all, stream};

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

async fn streaming(limiter: &TrypemaLimiter) -> TestApp {
    let endless = async || HttpResponse::Ok().streaming(stream::pending::<Result<Bytes, Error>>());
    TestApp::new(App::new().wrap(limiter.clone()).default_service(web::to(endless))).await
}

async fn open_streams(app: &TestApp, peers: impl Iterator<Item = String>) -> Vec<HttpResponse> {
    let mut streams = Vec::new();
    for peers in peers.collect::<Vec<_>>().chunks(500) {
        streams.extend(join_all(peers.iter().map(|peer| app.open(from(peer, "/")))).await);
    }
    assert!(streams.iter().all(|stream| stream.status() == 200));
    streams
}

#[actix_web::test]
async fn twelve_thousand_streams_of_one_client_are_one_small_record_and_one_renewal() {
    let fixture = OnRedis::default();
    let app = streaming(&fixture.limiter(60).await.concurrent(12_000).build().unwrap()).await;
    let _streams = open_streams(&app, std::iter::repeat_n("203.0.113.7".into(), 12_000)).await;
    let before = fixture.script_calls();
    sleep_ms(6500).await;
    assert!((1..=2).contains(&(fixture.script_calls() - before)));
    assert!(fixture.run::<u64>("STRLEN actix-trypema.v2:test_203.0.113.7") < 64);
    assert_eq!(app.open(get("/")).await.status(), 429);
}

#[actix_web::test]
async fn renewals_do_not_fill_the_queue_while_redis_stalls() {
    let fixture = OnRedis::default();
    let limiter = fixture.limiter(60).await.concurrent(1).backend_timeout(Duration::from_secs(1));
    let app = streaming(&limiter.build().unwrap()).await;
    let _streams = open_streams(&app, (0..15_000).map(address)).await;
    fixture.pause();
    sleep_ms(7000).await;
    assert_eq!(app.open(get("/")).await.status(), 200);
    fixture.resume();
}

#[actix_web::test]
async fn a_client_that_has_read_a_response_has_its_slot_back_on_every_instance() {
    let server = RedisServer::default();
    let respond = async |request: HttpRequest| match request.path() {
        "/empty" => HttpResponse::NoContent().finish(),
        "/small" => HttpResponse::Ok().body("row"),
        "/large" => HttpResponse::Ok().body(vec![0; 1_000_000]),
        "/sized" => {
            let rows = stream::iter([Ok::<_, Error>(Bytes::from("row")), Ok("row".into())]);
            HttpResponse::Ok().body(SizedStream::new(6, rows))
        }
        _ => HttpResponse::Ok().streaming(stream::iter([Ok::<_, Error>(Bytes::from("row"))])),
    };
    let backend = Redis::connect(server.url()).await.unwrap();
    let limiter = TrypemaLimiter::builder(backend).namespace("test").extractor(PeerIp::default());
    let limiter = limiter.concurrent(1).backend_timeout(Duration::from_secs(5)).build().unwrap();
    let app = TestApp::new(App::new().wrap(limiter).default_service(web::to(respond))).await;
    for path in ["/empty", "/small", "/large", "/sized", "/chunked"].repeat(10) {
        // As a client does, this stops at the length that it was told, and the body stays alive.
        let mut body = app.open(get(path)).await.into_body();
        let mut left = if let BodySize::Sized(length) = body.size() { length } else { u64::MAX };
        while left > 0 {
            let chunk = poll_fn(|cx| Pin::new(&mut body).poll_next(cx)).await;
            left = chunk.map_or(0, |chunk| left - chunk.unwrap().len() as u64);
        }
        let record: u64 = server.run("STRLEN actix-trypema.v2:test_203.0.113.7");
        assert!(record <= 12, "Redis still has the slot of {path}");
    }
}
