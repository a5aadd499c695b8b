//! A whole `Limit` that comes with each request, or from configuration.

use actix_trypema::{
    ConfigError, Limit, RateLimitInfo, Registry, Strategy, TrypemaLimiter, rate_limit,
    trypema::WindowSize,
};
use actix_trypema_suite::{Fixture, OnLocal, TestApp, get, on_every_backend, used};
use actix_web::{
    App, HttpRequest, HttpResponse, ResponseError, error::ErrorUnauthorized, get, web,
};

on_every_backend!(
    an_upgrade_applies_at_once_and_keeps_the_usage_of_shared_windows,
    a_job_spends_from_the_same_plan_and_must_name_it,
    configuration_tunes_slots_and_switches_a_limit_off,
    a_middleware_looks_up_who_is_calling,
    each_route_has_a_budget_of_its_own,
);

fn plan(name: &str) -> Limit {
    match name {
        "free" => "2/minute, 5/month".parse().unwrap(),
        "pro" => "9/hour, 50/month, 1 at once".parse().unwrap(),
        "metered" => "unlimited/month".parse().unwrap(),
        "suspended" => Limit::per_month(0),
        "faulty" => Limit::per_month(5).burst(2),
        _ => Limit::unlimited(),
    }
}

#[rate_limit(namespace = "plan", key = arg("alice"), limit = arg(&plan(&name)), backend_timeout = "5s")]
#[get("/{name}")]
async fn planned(name: web::Path<String>, info: RateLimitInfo) -> String {
    let windows =
        info.usage("plan").map(|usage| usage.windows.iter().map(|it| (it.used, it.limit)));
    format!("{:?}", windows.map(Vec::from_iter))
}

async fn an_upgrade_applies_at_once_and_keeps_the_usage_of_shared_windows(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, planned).await;
    assert_eq!(app.admitted("/free", 5).await, 2);
    for (name, usage) in [
        ("/pro", "Some([(1, Some(9)), (3, Some(50))])"),
        ("/unlimited", "None"),
        ("/metered", "Some([(4, None)])"),
    ] {
        assert_eq!(app.get(name).await.body, usage);
    }
    for (name, status) in [("/free", 429), ("/suspended", 429), ("/faulty", 500)] {
        assert_eq!(app.get(name).await.status, status, "{name}");
    }
    let running = app.open(get("/pro")).await;
    assert_eq!((running.status().as_u16(), app.get("/pro").await.status), (200, 429));

    let client = registry.client("plan", "alice").unwrap();
    client.set_limit(WindowSize::minutes_or_panic(1), 0).await.unwrap();
    assert_eq!(app.get("/metered").await.status, 429);
    assert!(matches!(registry.set_limit("plan", plan("free")), Err(ConfigError::Incompatible(_))));
    assert!(registry.policies().iter().any(|it| it.namespace == "plan" && it.has_plan));
}

#[rate_limit(namespace = "plan-rate", key = arg("alice"), per_day = arg(5_u8))]
async fn _by_argument() -> &'static str {
    ""
}

async fn a_job_spends_from_the_same_plan_and_must_name_it(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    for namespace in ["plan", "plan-rate"] {
        let client = registry.client(namespace, "alice").unwrap();
        for refused in
            [client.spend(1_000_000_000).await.unwrap_err(), client.wait(1).await.unwrap_err()]
        {
            assert!(refused.to_string().contains("with_limit") && !refused.is_limited());
            assert_eq!(refused.error_response().status(), 500);
        }
    }
    let client = registry.client("plan", "alice").unwrap();
    assert_eq!(client.with_limit(plan("free")).wait(1).await.unwrap().remaining(), Some(1));
    assert_eq!(TestApp::with(&registry, planned).await.admitted("/free", 3).await, 1);
    assert_eq!(used(&client.with_limit(plan("metered"))).await, 2);
    assert_eq!(client.with_limit(Limit::unlimited()).spend(99).await.unwrap().remaining(), None);
    assert!(client.with_limit(plan("faulty")).usage().await.is_err());
    let stored = client.usage().await.unwrap().windows;
    assert_eq!(Vec::from_iter(stored.iter().map(|it| (it.used, it.limit))), [(2, None); 2]);
}

#[rate_limit(namespace = "plan-tuned", per_hour = 4, concurrent = 1, key = header("key"), block_for = "1ms", backend_timeout = "5s")]
#[get("/")]
async fn tuned() -> &'static str {
    ""
}

async fn configuration_tunes_slots_and_switches_a_limit_off(fixture: impl Fixture) {
    let registry = Registry::builder().backend("default", fixture.backend(60).await);
    let registry = registry.limit("PLAN_TUNED", " OFF\n".parse().unwrap()).build().unwrap();
    let app = TestApp::with(&registry, tuned).await;
    assert_eq!(app.admitted("/", 9).await, 9);
    assert!(
        registry
            .policies()
            .to_string()
            .lines()
            .any(|it| it.contains("plan-tuned") && it.contains("unlimited"))
    );

    registry.set_limit("PLAN_TUNED", Limit::at_once(2)).unwrap();
    let open = || app.open(get("/").insert_header(("key", "a")));
    let running = [open().await, open().await, open().await];
    assert_eq!(running.map(|response| response.status()), [200, 200, 429]);
    assert_eq!([open().await.status(), open().await.status()], [200, 200]);
    assert_eq!(open().await.status(), 429, "the written window is back");
}

async fn a_middleware_looks_up_who_is_calling(fixture: impl Fixture) {
    let limiter = TrypemaLimiter::builder(fixture.backend(60).await).namespace("looked-up");
    let limiter =
        limiter.exclude(|it| it.path() == "/health").lookup(|request: HttpRequest| async move {
            actix_web::rt::task::yield_now().await;
            let (user, name) =
                request.query_string().split_once(',').ok_or(ErrorUnauthorized("Who?"))?;
            Ok((user.to_owned(), plan(name)))
        });
    let limiter = limiter.backend_timeout(std::time::Duration::from_secs(5)).build().unwrap();
    let app = App::new().wrap(limiter.clone()).route("/{page}", web::to(HttpResponse::Ok));
    let app = TestApp::new(app).await;
    for (path, admitted) in
        [("/a?alice,free", 2), ("/a?bob,free", 2), ("/a?alice,pro", 9), ("/health", 12)]
    {
        assert_eq!(app.admitted(path, 12).await, admitted, "{path}");
    }
    let unknown = app.get("/a").await;
    assert_eq!((unknown.status, &*unknown.body), (401, "Who?"));
    assert_eq!(used(&limiter.client("alice").unwrap().with_limit(plan("metered"))).await, 11);
}

async fn each_route_has_a_budget_of_its_own(fixture: impl Fixture) {
    let limiter =
        fixture.limiter(60).await.limit(Limit::per_hour(2)).per_route(true).build().unwrap();
    let items = web::scope("/items")
        .route("", web::to(HttpResponse::Ok))
        .route("/{id}", web::to(HttpResponse::Ok));
    let app = TestApp::new(App::new().wrap(limiter.clone()).service(items)).await;
    for (method, path, status) in [
        ("GET", "/items/1", 200),
        ("GET", "/%69tems/2", 200),
        ("GET", "/items/3", 429),
        ("POST", "/items/3", 200),
        ("GET", "/items", 200),
        ("GET", "/nowhere", 404),
        ("INVENTED", "/items/1", 200),
        ("POST", "/elsewhere", 429),
    ] {
        assert_eq!(
            app.send(get(path).method(method.parse().unwrap())).await.status,
            status,
            "{method} {path}"
        );
    }
    assert_eq!(used(&limiter.client("GET /items/{id}|::ffff:203.0.113.7").unwrap()).await, 2);
    assert!(limiter.client("203.0.113.7").is_err());
}

#[actix_web::test]
async fn a_registrys_builder_spares_a_health_probe_and_follows_the_limit() {
    let registry = Registry::builder().backend("default", OnLocal.backend(60).await);
    let registry = registry.limit("plan-site", Limit::per_hour(2)).build().unwrap();
    let builder = || registry.middleware_builder("plan-site").unwrap();
    let app =
        TestApp::behind(&builder().exclude(|it| it.path() == "/health").build().unwrap()).await;
    let own = TestApp::behind(&builder().limit(Limit::per_minute(1)).build().unwrap()).await;
    assert_eq!([app.admitted("/health", 9).await, app.admitted("/", 9).await], [9, 2]);
    registry.set_limit("plan-site", Limit::per_hour(5)).unwrap();
    assert_eq!([app.admitted("/", 9).await, own.admitted("/", 9).await], [3, 1]);
}

#[actix_web::test]
async fn options_that_cannot_work_together_are_refused() {
    let builder = async || OnLocal.limiter(60).await;
    let lookup = |_| async { Ok(("alice", Limit::unlimited())) };
    for builder in [
        builder().await.lookup(lookup),
        builder().await.limit(Limit::per_second(5).burst(9)).strategy(Strategy::Suppressed),
    ] {
        assert!(matches!(builder.build(), Err(ConfigError::Incompatible(_))));
    }
}
