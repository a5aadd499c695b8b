//! `concurrent`.

use std::{future::poll_fn, io, pin::Pin, time::Duration};

use actix_trypema::{Strategy, rate_limit};
use actix_trypema_suite::{Fixture, TestApp, from, get, on_every_backend, per_minute, used};
use actix_web::{HttpResponse, body::MessageBody, get, rt::time::timeout, web};
use futures_util::{FutureExt, future::join_all, stream};

on_every_backend!(
    a_slot_is_held_until_the_body_ends_fails_or_is_dropped,
    a_request_without_a_slot_spends_no_rate_and_starts_no_block,
    the_number_may_come_from_an_argument,
);

async fn export(how: web::Path<String>) -> HttpResponse {
    let chunk = match how.as_str() {
        "hangs" => std::future::pending().await,
        "panics" => panic!("the test asks for a panic"),
        "fails" => Err(io::Error::other("failed")),
        _ => Ok(web::Bytes::from_static(b"row")),
    };
    HttpResponse::Ok().streaming(stream::iter([chunk]))
}

#[rate_limit(namespace = "exports", concurrent = 2, backend_timeout = "5s")]
#[get("/attribute/{how}")]
async fn alone(how: web::Path<String>) -> HttpResponse {
    export(how).await
}

async fn a_slot_is_held_until_the_body_ends_fails_or_is_dropped(fixture: impl Fixture) {
    let wrapped = web::resource("/middleware/{how}")
        .wrap(fixture.limiter(60).await.concurrent(2).build().unwrap());
    let app = TestApp::with(&fixture.registry().await, (alone, wrapped.to(export))).await;
    for entry in ["attribute", "middleware"] {
        let path = |how| format!("/{entry}/{how}");
        let is_full = async || app.get(&path("ends")).await.status == 429;
        let mut open = join_all((0..9).map(|_| app.open(get(&path("ends"))))).await;
        open.retain(|response| response.status() == 200);
        assert_eq!(open.len(), 2);
        let refusal = app.get(&path("ends")).await;
        assert_eq!(
            (refusal.retry_after(), refusal.limiter_headers()),
            (Some(1), vec!["retry-after"])
        );
        assert_eq!(app.send(from("192.0.2.1", &path("ends"))).await.status, 200);
        open.pop();

        for (how, polls) in [("ends", 2), ("fails", 1)] {
            let mut body = app.open(get(&path(how))).await.into_body();
            for _ in 0..polls {
                assert!(is_full().await);
                poll_fn(|cx| Pin::new(&mut body).poll_next(cx)).await;
            }
            assert!(!is_full().await, "{how}");
        }
        assert!(timeout(Duration::from_millis(200), app.get(&path("hangs"))).await.is_err());
        assert!(
            std::panic::AssertUnwindSafe(app.get(&path("panics"))).catch_unwind().await.is_err()
        );
        assert!(!is_full().await);
    }
}

async fn a_request_without_a_slot_spends_no_rate_and_starts_no_block(fixture: impl Fixture) {
    for strategy in [Strategy::Absolute, Strategy::Suppressed] {
        let limiter = fixture.limiter(60).await.namespace(strategy.as_str()).strategy(strategy);
        let limiter = limiter
            .rate(per_minute(10))
            .cost_fn(|_| 3)
            .concurrent(1)
            .block_for(Duration::from_secs(99));
        let limiter = limiter.remaining_header(true).build().unwrap();
        let (app, client) =
            (TestApp::behind(&limiter).await, limiter.client("203.0.113.7").unwrap());
        let running = app.open(get("/")).await;
        assert_eq!(running.headers().get("x-ratelimit-remaining").unwrap(), "7");
        assert_eq!(app.statuses("/", 5).await, [429; 5]);
        // Code takes no slot, and a reset frees none.
        client.reset().await.unwrap();
        client.spend(1).await.unwrap();
        assert_eq!((used(&client).await, client.usage().await.unwrap().running), (1, Some(1)));
        drop(running);
        assert_eq!(app.admitted("/", 5).await, 3);
        assert_eq!(client.usage().await.unwrap().running, Some(0));
    }
}

#[rate_limit(namespace = "by-plan", per_minute = 99, concurrent = arg(plan.parse::<u8>().ok()))]
#[get("/{plan}")]
async fn by_plan(plan: web::Path<String>) -> &'static str {
    ""
}

async fn the_number_may_come_from_an_argument(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, by_plan).await;
    for (path, admitted) in [("/3", 3), ("/unlimited", 9), ("/0", 0)] {
        let open = join_all((0..9).map(|_| app.open(get(path)))).await;
        assert_eq!(open.iter().filter(|response| response.status() == 200).count(), admitted);
    }
    assert_eq!(app.get("/0").await.retry_after(), None);
    assert!(registry.policies().to_string().contains("99/1m, arg at once"));
}

/// How many slots a quiet stream still holds half a second after its client has left.
async fn slots_after_leaving(allows_half_closed: bool) -> Option<u64> {
    let limiter = actix_trypema_suite::OnLocal.limiter(60).await.concurrent(1).build().unwrap();
    let client = limiter.client("127.0.0.1").unwrap();
    let quiet = async || HttpResponse::Ok().streaming(stream::pending::<io::Result<web::Bytes>>());
    let app = move || actix_web::App::new().wrap(limiter.clone()).default_service(web::to(quiet));
    let server = actix_web::HttpServer::new(app).h1_allow_half_closed(allows_half_closed);
    let server = server.workers(1).disable_signals().bind("127.0.0.1:0").unwrap();
    let mut connection = std::net::TcpStream::connect(server.addrs()[0]).unwrap();
    actix_web::rt::spawn(server.run());
    let leave = move || {
        io::Write::write_all(&mut connection, b"GET / HTTP/1.1\r\nhost: test\r\n\r\n").unwrap();
        assert!(io::Read::read(&mut connection, &mut [0; 1024]).unwrap() > 0);
    };
    web::block(leave).await.unwrap();
    actix_trypema_suite::sleep_ms(500).await;
    client.usage().await.unwrap().running
}

#[actix_web::test]
async fn a_client_that_leaves_a_quiet_stream_frees_its_slot_only_without_half_closed_connections() {
    assert_eq!(
        [slots_after_leaving(true).await, slots_after_leaving(false).await],
        [Some(1), Some(0)]
    );
}
