//! What responses say.

use actix_trypema::{
    HeaderMode, RejectionInfo, Strategy, TrypemaLimiter, derived_key, rate_limit,
    trypema::RateLimit,
};
use actix_trypema_suite::{Fixture, OnLocal, Reply, TestApp, per_minute};
use actix_web::{
    App, HttpResponse, HttpResponseBuilder, error, get, http::StatusCode, middleware::from_fn, web,
};

async fn limiter(namespace: &str, limit: u64, mode: HeaderMode, remaining: bool) -> TrypemaLimiter {
    let limiter = OnLocal.limiter(60).await.namespace(namespace).rate(per_minute(limit));
    limiter.headers(mode).remaining_header(remaining).build().unwrap()
}

fn advertised(reply: &Reply) -> Vec<String> {
    let line = |name: &&str| format!("{name}: {}", reply.header(name).unwrap());
    reply.limiter_headers().iter().map(line).collect()
}

#[actix_web::test]
async fn each_mode_sends_its_headers() {
    let (legacy, policy) = ("x-ratelimit-limit: 2", r#"ratelimit-policy: "ip";q=2;w=60"#);
    let (wait, none_left) = ("retry-after: 60", r#"ratelimit: "ip";r=0;t=60"#);
    for (mode, remaining, admitted, refused) in [
        (HeaderMode::Legacy, false, vec![legacy], vec![wait, legacy]),
        (
            HeaderMode::Legacy,
            true,
            vec![legacy, "x-ratelimit-remaining: 1"],
            vec![wait, legacy, "x-ratelimit-remaining: 0"],
        ),
        (HeaderMode::Ietf, false, vec![policy], vec![none_left, policy, wait]),
        (
            HeaderMode::Ietf,
            true,
            vec![r#"ratelimit: "ip";r=1;t=60"#, policy],
            vec![none_left, policy, wait],
        ),
        (HeaderMode::Off, true, vec![], vec![wait]),
    ] {
        let app = TestApp::behind(&limiter("ip", 2, mode, remaining).await).await;
        assert_eq!(advertised(&app.get("/").await), admitted);
        app.get("/").await;
        let reply = app.get("/").await;
        assert_eq!(advertised(&reply), refused);
        assert_eq!(reply.body, "Too many requests, retry in 60s");
        assert_eq!(reply.header("content-type"), Some("text/plain; charset=utf-8"));

        let info = reply.rejection.unwrap();
        assert_eq!((&*info.namespace, &*info.key), ("ip", &*derived_key("ip", "203.0.113.7")));
        assert_eq!(
            (info.strategy, info.limit, info.suppression_factor),
            (Strategy::Absolute, 2, None)
        );
    }
}

#[rate_limit(namespace = "api", per_minute = 9, per_day = 2, headers = ietf, remaining_header = true)]
#[rate_limit(namespace = "user", per_hour = 7, headers = ietf)]
#[get("/ietf")]
async fn ietf() -> &'static str {
    ""
}

#[actix_web::test]
async fn ietf_lists_every_policy_under_a_name_of_its_own() {
    let outer = limiter("user", 50, HeaderMode::Ietf, true).await;
    let app = App::new().app_data(OnLocal.registry().await).wrap(outer).service(ietf);
    let app = TestApp::new(app).await;
    assert_eq!(
        advertised(&app.get("/ietf").await),
        [
            r#"ratelimit: "user.3";r=49;t=60, "api.60s";r=8;t=60, "api.86400s";r=1;t=86400"#,
            r#"ratelimit-policy: "user.3";q=50;w=60, "api.60s";q=9;w=60, "api.86400s";q=2;w=86400, "user";q=7;w=3600"#,
        ]
    );
    app.get("/ietf").await;
    assert_eq!(
        advertised(&app.get("/ietf").await),
        [
            r#"ratelimit: "api.86400s";r=0;t=86400"#,
            r#"ratelimit-policy: "api.60s";q=9;w=60, "api.86400s";q=2;w=86400"#,
            "retry-after: 86400",
        ]
    );
}

/// The name and the integer parameters of each item of a Structured Field list.
fn items(reply: &Reply, header: &str, parameters: [&str; 2]) -> Vec<(String, [i64; 2])> {
    let list: sfv::List = sfv::Parser::new(reply.header(header).unwrap()).parse().unwrap();
    let item = |entry: &sfv::ListEntry| {
        let sfv::ListEntry::Item(item) = entry else { panic!("an inner list") };
        let number = |name| item.params[sfv::key_ref(name)].as_integer().unwrap().into();
        (item.bare_item.as_string().unwrap().to_string(), parameters.map(number))
    };
    list.iter().map(item).collect()
}

#[actix_web::test]
async fn ietf_headers_parse_back() {
    let cases = ("[a-z0-9-]{1,32}", 1..999_999_999_999_999_u64, 0..50_u32, 1..9_000_000_u64);
    for (namespace, limit, shift, window) in crate::samples(cases, 64) {
        let limit = (limit >> shift).max(1);
        let limiter = (OnLocal.limiter(window).await)
            .namespace(&namespace)
            .rate(RateLimit::per_second_or_panic(limit as f64 / window as f64))
            .cost_fn(move |_| limit)
            .headers(HeaderMode::Ietf)
            .remaining_header(true);
        let app = TestApp::behind(&limiter.build().unwrap()).await;
        for status in [200, 429] {
            let reply = app.get("/").await;
            let reset = reply.retry_after().unwrap_or(window) as i64;
            assert_eq!(reply.status, status);
            let policy = (namespace.clone(), [limit as i64, window as i64]);
            assert_eq!(items(&reply, "ratelimit-policy", ["q", "w"]), [policy]);
            assert_eq!(items(&reply, "ratelimit", ["r", "t"]), [(namespace.clone(), [0, reset])]);
        }
    }
}

#[rate_limit(namespace = "wide", per_minute = 9, per_hour = 5, remaining_header = true)]
#[rate_limit(namespace = "wider", per_minute = 7, strategy = suppressed)]
#[get("/legacy")]
async fn layered() -> &'static str {
    ""
}

#[actix_web::test]
async fn legacy_shows_the_refusing_limit_or_else_the_one_with_least_left() {
    let nested = async |outer| {
        let outer = limiter("outer", outer, HeaderMode::Legacy, false).await;
        TestApp::new(App::new().app_data(OnLocal.registry().await).wrap(outer).service(layered))
            .await
    };
    assert_eq!(advertised(&nested(3).await.get("/legacy").await), ["x-ratelimit-limit: 3"]);

    let app = nested(6).await;
    assert_eq!(
        advertised(&app.get("/legacy").await),
        ["x-ratelimit-limit: 5", "x-ratelimit-remaining: 4"]
    );
    app.statuses("/legacy", 4).await;
    for limit in [5, 6] {
        let reply = app.get("/legacy").await;
        assert_eq!((reply.status, reply.limit()), (429, Some(limit)));
    }
}

#[rate_limit(namespace = "own", per_minute = 5)]
#[rate_limit(namespace = "own-ietf", per_minute = 5, headers = ietf)]
#[get("/")]
async fn own_headers() -> HttpResponse {
    let mut response = HttpResponse::Ok();
    response.insert_header(("x-ratelimit-limit", 999)).insert_header(("ratelimit-policy", "mine"));
    response.finish()
}

#[actix_web::test]
async fn the_handlers_headers_are_never_overwritten() {
    let app = App::new()
        .app_data(OnLocal.registry().await)
        .wrap(limiter("a", 2, HeaderMode::Legacy, false).await)
        .wrap(limiter("b", 2, HeaderMode::Ietf, false).await);
    let reply = TestApp::new(app.service(own_headers)).await.get("/").await;
    assert_eq!(advertised(&reply), ["ratelimit-policy: mine", "x-ratelimit-limit: 999"]);
}

#[actix_web::test]
async fn failures_behind_the_middleware_carry_its_headers() {
    async fn deny(
        _: actix_web::dev::ServiceRequest,
        _: actix_web::middleware::Next<actix_web::body::BoxBody>,
    ) -> actix_web::Result<actix_web::dev::ServiceResponse> {
        Err(error::ErrorForbidden("no"))
    }
    let app = App::new()
        .wrap(limiter("ip", 5, HeaderMode::Legacy, false).await)
        .route("/extractor", web::get().to(async |_: web::Json<u8>| ""))
        .service(web::resource("/inner").wrap(from_fn(deny)).to(HttpResponse::Ok));
    let app = TestApp::new(app).await;
    let reply = app.get("/extractor").await;
    assert_eq!((reply.status, reply.limit(), reply.has_error), (415, Some(5), true));
    let reply = app.get("/inner").await;
    assert_eq!((reply.status, reply.limit()), (403, Some(5)));
}

pub fn teapot(info: &RejectionInfo, mut builder: HttpResponseBuilder) -> HttpResponse {
    builder.status(StatusCode::IM_A_TEAPOT).body(info.namespace.to_string())
}

#[actix_web::test]
async fn a_responder_gets_the_headers_and_may_change_the_status() {
    let inner = OnLocal.limiter(60).await.rate(per_minute(1)).responder(teapot).build().unwrap();
    let app = App::new().wrap(inner).wrap(limiter("outer", 5, HeaderMode::Ietf, true).await);
    let app = TestApp::new(app.default_service(web::to(HttpResponse::Ok))).await;
    app.get("/").await;
    let reply = app.get("/").await;
    assert_eq!((reply.status, &*reply.body), (418, "test"));
    assert_eq!(advertised(&reply), ["retry-after: 60", "x-ratelimit-limit: 1"]);
}

#[cfg(feature = "json")]
#[actix_web::test]
async fn the_json_responder() {
    #[rate_limit(namespace = "ip", per_minute = 1, cost = arg(*cost), responder = actix_trypema::JsonResponder)]
    #[get("/{cost}")]
    async fn handler(cost: web::Path<u8>) -> &'static str {
        ""
    }
    let app = TestApp::fresh(handler).await;
    app.get("/1").await;
    for (path, wait) in [("/1", "60"), ("/2", "null")] {
        let reply = app.get(path).await;
        let body =
            format!(r#"{{"error":"rate_limited","namespace":"ip","retry_after_seconds":{wait}}}"#);
        assert_eq!((reply.header("content-type"), &reply.body), (Some("application/json"), &body));
    }
}

actix_trypema_suite::on_every_backend!(github_headers_are_on_admissions_and_refusals);

#[rate_limit(namespace = "github", per_second = 50, per_hour = 2, headers = github)]
#[get("/attribute")]
async fn github() -> &'static str {
    ""
}

async fn github_headers_are_on_admissions_and_refusals(fixture: impl Fixture) {
    let limiter = fixture.limiter(3600).await.rate(RateLimit::per_hour_or_panic(2.0));
    let wrapped =
        web::resource("/middleware").wrap(limiter.headers(HeaderMode::GitHub).build().unwrap());
    let app =
        TestApp::with(&fixture.registry().await, (github, wrapped.to(HttpResponse::Ok))).await;
    for path in ["/attribute", "/middleware"] {
        let start = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        for (status, remaining, pause) in [(200, 1, 2100), (200, 0, 0), (429, 0, 0)] {
            let reply = app.get(path).await;
            let found = (reply.status, reply.limit(), reply.number("x-ratelimit-remaining"));
            assert_eq!(found, (status, Some(2), Some(remaining)));
            // When the first request leaves the window.
            assert!((3600..=3602).contains(&(reply.number("x-ratelimit-reset").unwrap() - start)));
            actix_trypema_suite::sleep_ms(pause).await;
        }
    }
}

#[cfg(feature = "json")]
#[actix_web::test]
async fn the_problem_responder_names_the_policies_of_the_ietf_headers() {
    #[rate_limit(namespace = "api", per_second = 9, per_minute = 1, per_day = 1, responder = actix_trypema::ProblemResponder)]
    #[get("/")]
    async fn handler() -> &'static str {
        ""
    }
    let app = TestApp::fresh(handler).await;
    app.get("/").await;
    let reply = app.get("/").await;
    assert_eq!(reply.header("content-type"), Some("application/problem+json"));
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&reply.body).unwrap(),
        serde_json::json!({
            "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
            "title": "Quota exceeded",
            "status": 429,
            "detail": "Too many requests, retry in 86400s",
            "violated-policies": ["api.60s", "api.86400s"],
        })
    );
}

#[rate_limit(namespace = "listed", per_minute = 5, concurrent = 1, headers = ietf, remaining_header = true)]
#[get("/")]
async fn listed() -> &'static str {
    ""
}

#[actix_web::test]
async fn ietf_headers_list_slots_and_tell_when_there_is_more_quota() {
    let clock = actix_trypema::TestClock::new();
    let backend = actix_trypema::Local::with_clock(clock.clone());
    let registry = actix_trypema::Registry::builder().backend("default", backend).build().unwrap();
    let app = TestApp::with(&registry, listed).await;
    app.get("/").await;
    clock.advance(std::time::Duration::from_secs(45));
    let admitted = app.get("/").await;
    assert_eq!(admitted.header("ratelimit"), Some(r#""listed";r=3;t=15, "listed.concurrent";r=0"#));

    let _running = app.open(actix_trypema_suite::get("/")).await;
    let refused = app.get("/").await;
    let policies = r#""listed";q=5;w=60, "listed.concurrent";q=1;qu="concurrent-requests""#;
    assert_eq!(
        [admitted.header("ratelimit-policy"), refused.header("ratelimit-policy")],
        [Some(policies); 2]
    );
    assert_eq!(refused.rejection.unwrap().violated_policies(), ["listed.concurrent"]);
}
