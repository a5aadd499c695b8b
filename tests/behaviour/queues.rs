//! `max_delay` and `Client::wait`.

use std::{cell::RefCell, time::Duration};

use actix_trypema::{Client, Limit, Local, Registry, TestClock, rate_limit};
use actix_trypema_suite::{Fixture, TestApp, from, get, on_every_backend, sleep_ms, used};
use actix_web::{get, rt::time::timeout};
use futures_util::{
    FutureExt, StreamExt,
    future::{join, join_all},
    stream::FuturesUnordered,
};

on_every_backend!(
    requests_wait_their_turn_and_those_that_would_be_late_are_refused_at_once,
    a_large_cost_is_not_starved_by_small_ones,
    a_request_waits_for_a_slot,
    a_waiter_that_is_dropped_has_spent_nothing_and_holds_nobody_up,
    a_stack_is_charged_once_and_does_not_wait_for_another_limit,
    one_user_cannot_fill_a_shared_queue,
    a_raised_limit_reaches_those_who_wait,
    a_lowered_limit_or_a_ban_reaches_those_who_wait,
);

#[rate_limit(
    namespace = "queue-bucket",
    per_second = 2,
    burst = 2,
    max_delay = "1200ms",
    backend_timeout = "5s"
)]
#[get("/")]
async fn delayed() -> &'static str {
    ""
}

async fn requests_wait_their_turn_and_those_that_would_be_late_are_refused_at_once(
    fixture: impl Fixture,
) {
    let app = TestApp::with(&fixture.registry().await, delayed).await;
    let ended = RefCell::new(Vec::new());
    join_all((0..7).map(async |index| {
        let reply = app.get("/").await;
        assert_eq!(reply.retry_after(), (index > 3).then_some(2));
        ended.borrow_mut().push((index, reply.status));
    }))
    .await;
    assert_eq!(
        *ended.borrow(),
        [(0, 200), (1, 200), (4, 429), (5, 429), (6, 429), (2, 200), (3, 200)]
    );
}

async fn client(fixture: &impl Fixture, limit: &str) -> Client {
    fixture
        .limiter(60)
        .await
        .limit(limit.parse().unwrap())
        .build()
        .unwrap()
        .client("192.0.2.1")
        .unwrap()
}

async fn a_large_cost_is_not_starved_by_small_ones(fixture: impl Fixture) {
    let client = client(&fixture, "100/s").await;
    let small = async {
        loop {
            client.wait(1).await.unwrap();
            sleep_ms(10).await;
        }
    };
    let large = async {
        sleep_ms(1200).await;
        timeout(Duration::from_secs(5), client.wait(50)).await.unwrap().unwrap();
    };
    futures_util::future::select(small.boxed_local(), large.boxed_local()).await;
}

async fn a_request_waits_for_a_slot(fixture: impl Fixture) {
    let limiter = fixture.limiter(60).await.concurrent(1).max_delay(Duration::from_millis(900));
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    let first = app.open(get("/")).await;
    let (second, ()) = join(app.open(get("/")), async {
        sleep_ms(100).await;
        drop(first);
    })
    .await;
    assert_eq!((second.status().as_u16(), app.get("/").await.status), (200, 429));
}

async fn a_waiter_that_is_dropped_has_spent_nothing_and_holds_nobody_up(fixture: impl Fixture) {
    let client = client(&fixture, "10/hour").await;
    client.spend(5).await.unwrap();
    let (large, small) =
        join(timeout(Duration::from_millis(300), client.wait(9)), client.wait(1)).await;
    assert!(large.is_err());
    assert_eq!((small.unwrap().remaining(), used(&client).await), (Some(4), 6));

    // A cost above the limit fails at once, even behind others.
    let (_, hopeless) = join(timeout(Duration::from_millis(900), client.wait(9)), async {
        timeout(Duration::from_millis(800), client.wait(11)).await
    })
    .await;
    assert_eq!(hopeless.unwrap().unwrap_err().retry_after(), None);
}

#[rate_limit(namespace = "queue-other", per_hour = 3, backend_timeout = "5s")]
#[rate_limit(namespace = "queue-stacked", per_second = 5, burst = 1, max_delay = "1h")]
#[get("/")]
async fn stacked() -> &'static str {
    ""
}

async fn a_stack_is_charged_once_and_does_not_wait_for_another_limit(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, stacked).await;
    assert_eq!(app.at_once("/", 5).await, [200, 200, 200, 429, 429]);
}

fn on(clock: &TestClock) -> Registry {
    Registry::builder().backend("default", Local::with_clock(clock.clone())).build().unwrap()
}

#[rate_limit(namespace = "queue-window", per_minute = 2, max_delay = "2m")]
#[get("/")]
async fn windowed() -> &'static str {
    ""
}

#[actix_web::test]
async fn requests_and_code_share_one_queue_that_follows_the_test_clock() {
    let clock = TestClock::new();
    let registry = on(&clock);
    let (app, client) = (
        TestApp::with(&registry, windowed).await,
        registry.client("queue-window", "203.0.113.7").unwrap(),
    );
    let (app, client) = (&app, &client);
    let mut waiters: FuturesUnordered<_> = (0..8)
        .map(async |index| match index {
            2 => (index, client.wait(2).await.is_ok()),
            _ => (index, app.get("/").await.status == 200),
        })
        .collect();
    for expected in [
        &[(0, true), (1, true), (5, false), (6, false), (7, false)][..],
        &[(2, true)],
        &[(3, true), (4, true)],
    ] {
        let mut ended = Vec::new();
        while let Ok(Some(waiter)) = timeout(Duration::from_millis(50), waiters.next()).await {
            ended.push(waiter);
        }
        assert_eq!(ended, expected);
        clock.advance(Duration::from_secs(60));
    }
}

#[actix_web::test]
async fn the_queue_is_bounded_and_a_reset_wakes_it() {
    let client = on(&TestClock::new())
        .client("queue-window", "192.0.2.1")
        .unwrap()
        .with_limit(Limit::per_hour(20_000));
    client.spend(20_000).await.unwrap();
    let mut waiters: Vec<_> = (0..20_000).map(|_| Box::pin(client.wait(1))).collect();
    assert!(waiters.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
    assert!(client.wait(1).now_or_never().unwrap().unwrap_err().is_limited());
    client.reset().await.unwrap();
    assert!(join_all(waiters).await.iter().all(Result::is_ok));
}

#[rate_limit(namespace = "queue-user", per_minute = 5, backend_timeout = "5s")]
#[rate_limit(namespace = "queue-shared", key = global, per_second = 10, burst = 10, max_delay = "2s", backend_timeout = "5s")]
#[get("/")]
async fn shared() -> &'static str {
    ""
}

async fn one_user_cannot_fill_a_shared_queue(fixture: impl Fixture) {
    // The user has used all of its own limit, or all but one request.
    for used_before in [5, 4] {
        let registry = fixture.registry().await;
        let app = TestApp::with(&registry, shared).await;
        let flooder = format!("198.51.100.{used_before}");
        registry.client("queue-user", &flooder).unwrap().spend(used_before).await.unwrap();
        let everyone = registry.client("queue-shared", "").unwrap();
        everyone.reset().await.unwrap();
        everyone.spend(10).await.unwrap();
        let served = async |users: Vec<String>, after| {
            sleep_ms(after).await;
            let replies = join_all(users.iter().map(|user| app.send(from(user, "/")))).await;
            replies.iter().filter(|reply| reply.status == 200).count()
        };
        let users =
            |count, network| (0..count).map(|it| format!("{network}.{used_before}.{it}")).collect();
        let groups = [
            served(users(5, "198.18"), 0),
            served(vec![flooder.clone(); 20], 20),
            served(users(10, "198.19"), 50),
        ];
        assert_eq!(join_all(groups).await, [5, 5 - used_before as usize, 10]);
        assert_eq!(used(&registry.client("queue-user", &flooder).unwrap()).await, 5);
        assert_eq!(
            used(&registry.client("queue-user", &format!("198.19.{used_before}.9")).unwrap()).await,
            1
        );
    }
}

#[rate_limit(namespace = "queue-raised", per_minute = 2, max_delay = "70s", backend_timeout = "5s")]
#[get("/")]
async fn raised() -> &'static str {
    ""
}

async fn a_raised_limit_reaches_those_who_wait(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, raised).await;
    assert_eq!(app.admitted("/", 2).await, 2);
    let later = async {
        sleep_ms(200).await;
        registry.publish_limit("queue-raised", Limit::per_minute(1000)).await.unwrap();
        app.at_once("/", 5).await
    };
    let (first, later) = timeout(Duration::from_secs(3), join(app.get("/"), later)).await.unwrap();
    assert_eq!((first.status, first.limit(), later), (200, Some(1000), vec![200; 5]));
}

#[rate_limit(
    namespace = "queue-lowered",
    per_second = 10,
    burst = 1,
    max_delay = "20s",
    backend_timeout = "5s"
)]
#[get("/")]
async fn lowered() -> &'static str {
    ""
}

async fn a_lowered_limit_or_a_ban_reaches_those_who_wait(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, lowered).await;
    let operator = async {
        sleep_ms(250).await;
        registry.publish_limit("queue-lowered", "1/s burst 1".parse().unwrap()).await.unwrap();
        sleep_ms(2000).await;
        registry.ban("203.0.113.7", Duration::from_hours(1)).await.unwrap();
    };
    let client = registry.client("queue-lowered", "203.0.113.7").unwrap();
    let caller = async {
        sleep_ms(100).await;
        client.wait(1).await
    };
    let ((statuses, waited), ()) = join(join(app.at_once("/", 100), caller), operator).await;
    let count = |status| statuses.iter().filter(|&&it| it == status).count();
    // At the old rate, over 20 would be served.
    assert!((2..=15).contains(&count(200)) && count(200) + count(403) == 100, "{statuses:?}");
    assert_eq!(actix_web::ResponseError::status_code(&waited.unwrap_err()), 403);
}
