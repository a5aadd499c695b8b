//! `headers = openai` and `key = bearer`.

use actix_trypema::{Local, Registry, TestClock, derived_key, rate_limit};
use actix_trypema_suite::{Fixture, Reply, TestApp, get, on_every_backend};
use actix_web::{get, web};

on_every_backend!(a_refusal_has_both_sets_however_often_it_is_repeated);

#[rate_limit(namespace = "ai-requests", per_hour = 10, burst = 3, key = arg("a"), headers = openai, backend_timeout = "5s")]
#[rate_limit(namespace = "ai-tokens", per_day = 1000, key = arg("a"), cost = arg(*cost), headers = openai)]
#[get("/{cost}")]
async fn complete(cost: web::Path<u64>) -> &'static str {
    ""
}

fn set<'a>(reply: &'a Reply, unit: &str) -> [&'a str; 3] {
    ["limit", "remaining", "reset"]
        .map(|name| reply.header(&format!("x-ratelimit-{name}-{unit}")).unwrap())
}

#[actix_web::test]
async fn the_values_are_as_openai_writes_them() {
    let clock = TestClock::new();
    let registry = Registry::builder().backend("default", Local::with_clock(clock.clone()));
    let app = TestApp::with(&registry.build().unwrap(), complete).await;
    let reply = app.get("/100").await;
    assert_eq!(
        [set(&reply, "requests"), set(&reply, "tokens")],
        [["3", "2", "6m0s"], ["1000", "900", "24h0m0s"]]
    );
    for (milliseconds, reset) in [(0, "18m0s"), (358_500, "12m1.5s")] {
        app.statuses("/100", 2).await;
        clock.advance(std::time::Duration::from_millis(milliseconds));
        let reply = app.get("/100").await;
        assert_eq!(set(&reply, "requests"), ["3", "0", reset]);
        assert_eq!(reply.number("retry-after-ms"), Some(360_000 - milliseconds));
    }
}

async fn a_refusal_has_both_sets_however_often_it_is_repeated(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, complete).await;
    assert_eq!(app.get("/600").await.status, 200);
    for _ in 0..3 {
        let reply = app.get("/600").await;
        assert_eq!(
            [&set(&reply, "requests")[..2], &set(&reply, "tokens")[..2]],
            [["3", "2"], ["1000", "400"]]
        );
        assert_eq!(reply.number("retry-after-ms").map(|it| it.div_ceil(1000)), reply.retry_after());
    }
}

#[rate_limit(namespace = "ai-bearer", per_minute = 1, key = bearer)]
#[get("/bearer")]
async fn by_token() -> &'static str {
    ""
}

#[rate_limit(namespace = "ai-header", per_minute = 1, key = header("Authorization"))]
#[get("/header")]
async fn by_header() -> &'static str {
    ""
}

#[actix_web::test]
async fn every_spelling_of_a_bearer_token_is_one_client() {
    let app = TestApp::fresh((by_token, by_header)).await;
    let send = |path, value| app.send(get(path).insert_header(("authorization", value)));
    for (path, stored) in [
        ("/bearer", derived_key("ai-bearer", "t")),
        ("/header", derived_key("ai-header", "Bearer t")),
    ] {
        assert_eq!(send(path, "Bearer t").await.status, 200);
        for spelling in ["bearer t", "Bearer  t", " BEARER\tt "] {
            assert_eq!(*send(path, spelling).await.rejection.unwrap().key, *stored);
        }
        assert_eq!(send(path, "Bearer T").await.status, 200);
    }
    for value in ["Basic dDp0", "Bearer", "t"] {
        let reply = send("/bearer", value).await;
        assert_eq!(
            (reply.status, &*reply.body),
            (400, "the authorization header has no bearer token")
        );
    }
}
