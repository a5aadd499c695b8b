//! Every failure policy, against every way in which Redis fails.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use actix_trypema::{
    BackendErrorPolicy, BackendFailure, ErrorAction, Local, RateLimitInfo, Redis, Registry,
    TrypemaLimiter, extract::PeerIp, rate_limit,
};
use actix_trypema_suite::{
    Fixture, OnRedis, RedisServer, Reply, TestApp, from, get, on_redis, per_minute, sleep_ms,
};
use actix_web::{HttpResponse, get, http::StatusCode, web};
use futures_util::{FutureExt, future::join_all};

use crate::Shared;

on_redis!(
    paused,
    killed_and_restarted_empty,
    down_at_start,
    out_of_memory,
    an_open_breaker_answers_at_once_for_every_clone,
    a_stall_queues_only_the_calls_that_opened_the_breaker,
    a_short_timeout_does_not_open_the_breaker_for_a_longer_one,
    the_registrys_policy_is_a_default_and_shadow_mode_admits,
    lost_scripts_charge_nothing_twice,
);
#[cfg(feature = "postgres")]
actix_trypema_suite::tests_on!(postgres, OnOwnPostgres: paused, killed_and_restarted_empty, down_at_start, an_open_breaker_answers_at_once_for_every_clone);

fn by_kind(failure: &BackendFailure) -> ErrorAction {
    ErrorAction::Reject {
        status: match failure {
            BackendFailure::Timeout(_) => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::BAD_GATEWAY,
        },
    }
}

macro_rules! attributes {
    ($($name:ident: $path:literal, $namespace:literal, $policy:expr;)*) => {$(
        #[rate_limit(namespace = $namespace, per_minute = 2, on_error = $policy)]
        #[get($path)]
        async fn $name() -> &'static str {
            ""
        }
    )*};
}

attributes! {
    open: "/attribute/open", "a-open", fail_open;
    closed: "/attribute/closed", "a-closed", fail_closed;
    fallback: "/attribute/fallback", "a-fallback", fallback;
    custom: "/attribute/custom", "a-custom", custom(by_kind);
}

async fn every_policy(fixture: &impl actix_trypema_suite::Stoppable) -> TestApp {
    let backend = fixture.backend(60).await;
    let wrapped = |name: &str, policy| {
        let limiter = TrypemaLimiter::builder(backend.clone()).namespace(name).rate(per_minute(2));
        let limiter =
            limiter.extractor(PeerIp::default()).on_backend_error(policy).build().unwrap();
        web::resource(format!("/middleware/{name}")).wrap(limiter).to(HttpResponse::Ok)
    };
    let wrapped = (
        wrapped("open", BackendErrorPolicy::FailOpen),
        wrapped("closed", BackendErrorPolicy::FailClosed),
        wrapped("fallback", BackendErrorPolicy::Fallback(Local::default())),
        wrapped("custom", BackendErrorPolicy::Custom(Arc::new(by_kind))),
    );
    let registry = Registry::builder().backend("default", backend).build().unwrap();
    TestApp::with(&registry, (open, closed, fallback, custom, wrapped)).await
}

/// Sends each route three requests from `peer`, and checks them by policy: open, closed, fallback
/// and custom.
async fn expect(app: &TestApp, peer: &str, expected: [[u16; 3]; 4]) {
    for entry in ["attribute", "middleware"] {
        for (policy, statuses) in ["open", "closed", "fallback", "custom"].iter().zip(expected) {
            for status in statuses {
                let reply = app.send(from(peer, &format!("/{entry}/{policy}"))).await;
                assert_eq!(reply.status, status, "{entry} {policy}");
                assert!(status != 503 || reply.retry_after() == Some(1));
            }
        }
    }
}

async fn policies_apply(app: &TestApp, custom_status: u16) {
    expect(app, "192.0.2.1", [[200; 3], [503; 3], [200, 200, 429], [custom_status; 3]]).await;
}

async fn limiting_resumes_within_a_second(app: &TestApp) {
    sleep_ms(1000).await;
    expect(app, "192.0.2.2", [[200, 200, 429]; 4]).await;
    // Neither a 503 nor what the fallback counted has spent anything in Redis.
    for path in ["/attribute/closed", "/attribute/fallback"] {
        for status in [200, 200, 429] {
            assert_eq!(app.send(from("192.0.2.1", path)).await.status, status);
        }
    }
}

async fn paused(fixture: impl actix_trypema_suite::Stoppable) {
    let app = every_policy(&fixture).await;
    fixture.pause();
    assert_eq!(app.send(from("192.0.2.1", "/attribute/closed")).await.status, 503);
    policies_apply(&app, 504).await;
    fixture.resume();
    limiting_resumes_within_a_second(&app).await;
}

async fn killed_and_restarted_empty(fixture: impl actix_trypema_suite::Stoppable) {
    let app = every_policy(&fixture).await;
    expect(&app, "192.0.2.2", [[200, 200, 429]; 4]).await;
    fixture.kill();
    policies_apply(&app, 502).await;
    fixture.start();
    limiting_resumes_within_a_second(&app).await;
}

async fn down_at_start(fixture: impl actix_trypema_suite::Stoppable) {
    fixture.kill();
    let app = every_policy(&fixture).await;
    policies_apply(&app, 502).await;
    fixture.start();
    limiting_resumes_within_a_second(&app).await;
}

async fn out_of_memory(fixture: impl Shared) {
    let app = every_policy(&fixture).await;
    fixture.run::<()>("CONFIG SET maxmemory 1");
    // Here `fail_open` counts in process, as a fallback does.
    expect(&app, "192.0.2.1", [[200, 200, 429], [503; 3], [200, 200, 429], [502; 3]]).await;
    fixture.run::<()>("CONFIG SET maxmemory 0");
    limiting_resumes_within_a_second(&app).await;
}

async fn an_open_breaker_answers_at_once_for_every_clone(
    fixture: impl actix_trypema_suite::Stoppable,
) {
    let app = every_policy(&fixture).await;
    fixture.pause();
    assert_eq!(app.statuses("/attribute/closed", 3).await, [503; 3]);
    let unawaited = |path| app.send(get(path)).now_or_never().map(|reply: Reply| reply.status);
    assert_eq!(unawaited("/middleware/custom"), Some(504));

    sleep_ms(250).await;
    assert_eq!(unawaited("/attribute/closed"), None, "the probe waits for Redis");
    sleep_ms(600).await;
    assert_eq!(unawaited("/attribute/closed"), Some(503), "and no other is sent meanwhile");
}

async fn a_stall_queues_only_the_calls_that_opened_the_breaker(fixture: impl Shared) {
    let app = every_policy(&fixture).await;
    let before = fixture.script_calls();
    fixture.pause();
    for round in 0..20 {
        for client in 0..100 {
            let reply =
                app.send(from(&format!("198.18.{round}.{client}"), "/attribute/closed")).await;
            assert_eq!(reply.status, 503);
        }
        sleep_ms(50).await;
    }
    fixture.resume();
    sleep_ms(300).await;
    // The two calls that were out, their undoing, and the new connection's test for a proxy.
    assert!(fixture.script_calls() - before <= 5, "{}", fixture.script_calls() - before);
}

async fn a_short_timeout_does_not_open_the_breaker_for_a_longer_one(fixture: impl Shared) {
    let backend = fixture.backend(60).await;
    let app = async |milliseconds| {
        let limiter = TrypemaLimiter::builder(backend.clone())
            .namespace(format!("within-{milliseconds}"))
            .extractor(PeerIp::default())
            .rate(per_minute(9))
            .backend_timeout(Duration::from_millis(milliseconds))
            .on_backend_error(BackendErrorPolicy::FailClosed);
        TestApp::behind(&limiter.build().unwrap()).await
    };
    let (hasty, patient) = (app(10).await, app(5000).await);
    fixture.run::<()>("CLIENT PAUSE 700");
    assert_eq!(hasty.statuses("/", 10).await, [503; 10]);
    assert_eq!(patient.get("/").await.status, 200);
}

#[rate_limit(namespace = "inherits", per_hour = 1)]
#[get("/inherits")]
async fn inherits() -> &'static str {
    ""
}

#[rate_limit(namespace = "shadow", per_hour = 1, on_error = fail_closed, permissive = true)]
#[get("/shadow")]
async fn shadow(info: RateLimitInfo) -> String {
    format!("{:?}", info.outcome())
}

#[rate_limit(namespace = "guesses", per_hour = 1, count = failures)]
#[get("/guesses")]
async fn guesses() -> &'static str {
    ""
}

async fn the_registrys_policy_is_a_default_and_shadow_mode_admits(fixture: impl Shared) {
    let registry = Registry::builder().backend("default", fixture.backend(60).await);
    let registry = registry.on_backend_error(BackendErrorPolicy::Fallback(Local::default()));
    let app = TestApp::with(&registry.build().unwrap(), (inherits, closed, shadow, guesses)).await;
    fixture.kill();
    assert_eq!(app.statuses("/inherits", 2).await, [200, 429]);
    assert_eq!(app.statuses("/guesses", 3).await, [200; 3]);
    assert_eq!(app.get("/attribute/closed").await.status, 503);
    assert_eq!(app.get("/shadow").await.body, "BackendError");
}

async fn lost_scripts_charge_nothing_twice(fixture: impl Shared) {
    let limiter = fixture.limiter(60).await.rate(per_minute(20));
    let app =
        TestApp::behind(&limiter.on_backend_error(BackendErrorPolicy::FailClosed).build().unwrap())
            .await;
    for _ in 0..5 {
        fixture.run::<()>("SCRIPT FLUSH");
        assert_eq!(app.at_once("/", 4).await, [200; 4]);
    }
    assert_eq!(app.get("/").await.status, 429);
}

/// A relay to `server`. Once the flag is set, it hangs up in place of the reply to the next script.
pub fn lossy_relay(server: &RedisServer) -> (String, Arc<AtomicBool>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, port) = (format!("redis://{}/", listener.local_addr().unwrap()), server.port);
    let flag = Arc::new(AtomicBool::new(false));
    let armed = Arc::clone(&flag);
    std::thread::spawn(move || {
        for mut client in listener.incoming().take(8).flatten() {
            let Ok(mut redis) = TcpStream::connect(("127.0.0.1", port)) else { return };
            let (mut replies, mut back) = (redis.try_clone().unwrap(), client.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut replies, &mut back));
            let armed = Arc::clone(&armed);
            std::thread::spawn(move || {
                let mut buffer = [0; 16_384];
                while let Ok(length @ 1..) = client.read(&mut buffer) {
                    let has_script = buffer[..length].windows(7).any(|word| word == b"EVALSHA");
                    if has_script && armed.swap(false, SeqCst) {
                        client.shutdown(Shutdown::Both).unwrap();
                    }
                    let _ = redis.write_all(&buffer[..length]);
                }
            });
        }
    });
    (url, flag)
}

#[actix_web::test]
async fn a_lost_reply_is_not_charged_twice() {
    let server = RedisServer::default();
    let (url, lose) = lossy_relay(&server);
    let failures = Arc::new(AtomicU64::new(0));
    let seen = Arc::clone(&failures);
    let limiter = TrypemaLimiter::builder(Redis::connect(url).await.unwrap())
        .namespace("lossy")
        .extractor(PeerIp::default())
        .rate(per_minute(4))
        .on_backend_error(BackendErrorPolicy::Custom(Arc::new(move |_| {
            seen.fetch_add(1, SeqCst);
            ErrorAction::Admit
        })));
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    assert_eq!(app.get("/").await.status, 200);
    lose.store(true, SeqCst);
    assert_eq!(app.get("/").await.status, 200);
    sleep_ms(300).await;
    assert_eq!((app.admitted("/", 5).await, failures.load(SeqCst)), (2, 1));
}

#[actix_web::test]
async fn requests_that_timed_out_together_spend_nothing() {
    let fixture = OnRedis::default();
    let app = every_policy(&fixture).await;
    fixture.pause();
    let replies = join_all((0..10).map(|_| app.get("/attribute/closed"))).await;
    assert!(replies.iter().all(|reply| reply.status == 503));
    fixture.resume();
    sleep_ms(1000).await;
    assert_eq!(app.admitted("/attribute/closed", 3).await, 2);
}

#[actix_web::test]
async fn managing_a_client_reports_an_outage() {
    let fixture = OnRedis::default();
    let limiter = fixture.limiter(60).await.rate(per_minute(1)).build().unwrap();
    fixture.kill();
    let error = limiter.client("192.0.2.1").unwrap().reset().await.unwrap_err();
    assert!(matches!(error, actix_trypema::ClientError::Backend(BackendFailure::Error(_))));
}

/// The redis crate's `ConnectionManager` never tries again after a refused handshake.
#[actix_web::test]
async fn limiting_resumes_after_a_refused_handshake() {
    let server = RedisServer::default();
    server.run::<()>("ACL SETUSER app on >secret ~* +@all");
    let backend = Redis::connect(format!("redis://app:secret@127.0.0.1:{}/", server.port));
    let registry = Registry::builder().backend("default", backend.await.unwrap());
    let app = TestApp::with(&registry.build().unwrap(), closed).await;

    server.kill();
    server.start();
    sleep_ms(800).await;
    assert_eq!(app.get("/attribute/closed").await.status, 503);
    server.run::<()>("ACL SETUSER app on >secret ~* +@all");
    sleep_ms(1000).await;
    assert_eq!(app.admitted("/attribute/closed", 3).await, 2);
}
