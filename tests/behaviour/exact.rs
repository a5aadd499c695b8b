//! The limit written is the limit enforced and advertised: both entry points, both strategies.

use std::{sync::Barrier, time::Duration};

use actix_trypema::{
    Registry, Strategy, TrypemaLimiter,
    extract::PeerIp,
    rate_limit,
    trypema::{BucketSize, HardLimitFactor, RateLimit, RateLimiterBuilder},
};
use actix_trypema_suite::{
    Fixture, Reply, TestApp, from, header_number, on_every_backend, per_minute, sleep_ms,
};
use actix_web::{App, HttpResponse, get, web};

on_every_backend!(
    written_limits_admit_exactly_that_many,
    middleware_rates_admit_exactly_that_many,
    any_limit_admits_its_last_unit_and_no_more,
    racing_threads_never_overshoot,
    a_cost_is_admitted_only_if_it_fits_whole,
    a_cost_above_the_limit_gets_no_wait_and_spends_nothing,
    huge_costs_do_not_wrap_the_count,
    a_changed_limit_applies_at_once_with_usage_kept,
    a_count_outlives_an_idle_client,
    a_refused_request_spends_no_window,
    a_backends_settings_serve_every_window,
    suppression_sheds_between_the_limit_and_the_hard_limit,
);

#[rate_limit(namespace = "abs", per_minute = arg(path.0), cost = arg(path.1), remaining_header = true, backend_timeout = "5s")]
#[get("/attribute/absolute")]
async fn absolute(path: Claim) -> HttpResponse {
    HttpResponse::Ok().finish()
}

#[rate_limit(namespace = "sup", per_minute = arg(path.0), cost = arg(path.1), strategy = suppressed, remaining_header = true, backend_timeout = "5s")]
#[get("/attribute/suppressed")]
async fn suppressed(path: Claim) -> HttpResponse {
    HttpResponse::Ok().finish()
}

/// The limit and the cost that a request asks for in its headers.
struct Claim(u64, u64);

impl actix_web::FromRequest for Claim {
    type Error = actix_web::Error;
    type Future = std::future::Ready<Result<Self, Self::Error>>;

    fn from_request(req: &actix_web::HttpRequest, _: &mut actix_web::dev::Payload) -> Self::Future {
        let request = actix_web::dev::ServiceRequest::from_request(req.clone());
        let number = |name| header_number(&request, name).unwrap();
        std::future::ready(Ok(Self(number("limit"), number("cost"))))
    }
}

pub const ENTRY_POINTS: [&str; 4] = [
    "/attribute/absolute",
    "/attribute/suppressed",
    "/middleware/absolute",
    "/middleware/suppressed",
];

/// Each of [`ENTRY_POINTS`], on one backend.
#[derive(Clone)]
pub struct EntryPoints(Registry, [TrypemaLimiter; 2]);

impl EntryPoints {
    pub async fn on(fixture: &impl Fixture) -> Self {
        let backend = fixture.backend(60).await;
        let limiter = |strategy: Strategy| {
            TrypemaLimiter::builder(backend.clone())
                .namespace(strategy.as_str())
                .extractor(PeerIp::default())
                .strategy(strategy)
                .rate_fn(|request, _| per_minute(header_number(request, "limit").unwrap()))
                .cost_fn(|request| header_number(request, "cost").unwrap())
                .backend_timeout(Duration::from_secs(5))
                .build()
                .unwrap()
        };
        let limiters = [Strategy::Absolute, Strategy::Suppressed].map(limiter);
        Self(Registry::builder().backend("default", backend).build().unwrap(), limiters)
    }

    pub async fn app(&self) -> TestApp {
        let wrapped = |index: usize| {
            web::resource(ENTRY_POINTS[2 + index]).wrap(self.1[index].clone()).to(HttpResponse::Ok)
        };
        TestApp::with(&self.0, (absolute, suppressed, wrapped(0), wrapped(1))).await
    }
}

pub async fn spend(app: &TestApp, entry: &str, client: usize, limit: u64, cost: u64) -> Reply {
    let request = from(&format!("198.18.{}.{}", client / 256, client % 256), entry);
    app.send(request.insert_header(("limit", limit)).insert_header(("cost", cost))).await
}

macro_rules! written {
    ($($name:ident: $namespace:literal, $($option:ident = $value:expr),*;)*) => {
        fn written(config: &mut web::ServiceConfig) {$(
            mod $name {
                #[actix_trypema::rate_limit(namespace = $namespace, $($option = $value,)* backend_timeout = "5s")]
                pub async fn absolute() -> &'static str { "" }

                #[actix_trypema::rate_limit(namespace = $namespace, $($option = $value,)* backend_timeout = "5s", strategy = suppressed)]
                pub async fn suppressed() -> &'static str { "" }
            }
            config.route(concat!("/absolute/", $namespace), web::get().to($name::absolute));
            config.route(concat!("/suppressed/", $namespace), web::get().to($name::suppressed));
        )*}
    };
}

// Each of these is a limit that plain float arithmetic gets wrong, or the only one of its unit.
written! {
    second: "second", per_second = 3;
    minute: "minute", per_minute = 123;
    hour: "hour", per_hour = 2 * 3 + 1;
    day: "day", per_day = 11;
    month: "month", limit = 1, window = "30d";
}

async fn written_limits_admit_exactly_that_many(fixture: impl Fixture) {
    let app = App::new().app_data(fixture.registry().await).configure(written);
    let app = TestApp::new(app).await;
    for strategy in ["absolute", "suppressed"] {
        for (unit, limit) in
            [("second", 3), ("minute", 123), ("hour", 7), ("day", 11), ("month", 1)]
        {
            let path = format!("/{strategy}/{unit}");
            for request in 1..=limit + 1 {
                let reply = app.get(&path).await;
                let status = if request <= limit { 200 } else { 429 };
                assert_eq!(
                    (reply.status, reply.limit()),
                    (status, Some(limit)),
                    "{path} {request}"
                );
            }
        }
    }
}

async fn middleware_rates_admit_exactly_that_many(fixture: impl Fixture) {
    let rates = [
        (60, RateLimit::per_minute_or_panic(123.0), 123),
        (86_400, RateLimit::per_day_or_panic(11.0), 11),
        (2_592_000, RateLimit::per_month_or_panic(1.0), 1),
        (90, RateLimit::per_minute_or_panic(5.0), 7),
    ];
    for strategy in [Strategy::Absolute, Strategy::Suppressed] {
        for (window, rate, limit) in rates {
            let limiter = fixture.limiter(window).await.rate(rate).strategy(strategy);
            let app = TestApp::behind(&limiter.build().unwrap()).await;
            assert_eq!(app.admitted("/", limit + 2).await, limit);
            assert_eq!(app.get("/").await.limit(), Some(limit as u64));
        }
    }
}

async fn any_limit_admits_its_last_unit_and_no_more(fixture: impl Fixture) {
    let app = EntryPoints::on(&fixture).await.app().await;
    let large = crate::samples((1..999_999_999_999_999_u64, 0..40_u32), 100);
    let large = large.into_iter().map(|(number, shift)| (number >> shift).max(1));
    let limits: Vec<_> = (1..=130).chain(large).chain([999_999_999_999_999]).collect();
    for entry in ENTRY_POINTS {
        for (client, &limit) in limits.iter().enumerate() {
            for (cost, status) in [(limit - 1, 200), (1, 200), (1, 429)] {
                let reply = spend(&app, entry, client, limit, cost).await;
                assert_eq!(reply.status, status, "{entry}: {cost} of {limit}");
                assert_eq!(reply.limit(), (cost > 0).then_some(limit));
            }
        }
    }
}

async fn racing_threads_never_overshoot(fixture: impl Fixture) {
    const THREADS: usize = 4;
    const CLIENTS: usize = 100;
    let entry_points = EntryPoints::on(&fixture).await;
    let barrier = Barrier::new(THREADS);
    let race = || {
        actix_web::rt::System::new().block_on(async {
            let app = entry_points.app().await;
            let mut admitted = Vec::new();
            for (entry, client) in
                ENTRY_POINTS.iter().flat_map(|entry| (0..CLIENTS).map(move |c| (entry, c)))
            {
                barrier.wait();
                let mut count = 0;
                for _ in 0..3 {
                    count += u64::from(spend(&app, entry, client, 5, 1).await.status == 200);
                }
                admitted.push(count);
            }
            admitted
        })
    };
    let counts = std::thread::scope(|scope| {
        [(); THREADS].map(|()| scope.spawn(race)).map(|thread| thread.join().unwrap())
    });
    for round in 0..ENTRY_POINTS.len() * CLIENTS {
        assert_eq!(counts.iter().map(|thread| thread[round]).sum::<u64>(), 5, "round {round}");
    }
}

async fn a_cost_is_admitted_only_if_it_fits_whole(fixture: impl Fixture) {
    let app = EntryPoints::on(&fixture).await.app().await;
    for entry in ENTRY_POINTS {
        for (cost, status) in [(7, 200), (4, 429), (3, 200), (1, 429), (0, 200)] {
            assert_eq!(spend(&app, entry, 0, 10, cost).await.status, status, "{entry} cost {cost}");
        }
    }
}

async fn a_cost_above_the_limit_gets_no_wait_and_spends_nothing(fixture: impl Fixture) {
    let app = EntryPoints::on(&fixture).await.app().await;
    for entry in ENTRY_POINTS {
        assert_eq!(spend(&app, entry, 0, 10, 5).await.status, 200);
        for cost in [100, u64::MAX] {
            let reply = spend(&app, entry, 0, 10, cost).await;
            assert_eq!((reply.status, reply.retry_after()), (429, None));
            assert_eq!(reply.body, "Too many requests");
        }
        assert_eq!(spend(&app, entry, 0, 10, 5).await.status, 200);
    }
}

async fn huge_costs_do_not_wrap_the_count(fixture: impl Fixture) {
    let app = EntryPoints::on(&fixture).await.app().await;
    for entry in &ENTRY_POINTS[..2] {
        let reply = spend(&app, entry, 0, u64::MAX, u64::MAX).await;
        assert_eq!((reply.status, reply.limit()), (200, Some(u64::MAX)));
        for _ in 0..19_000 {
            assert_eq!(spend(&app, entry, 0, u64::MAX, u64::MAX).await.status, 429);
        }
        assert_eq!(spend(&app, entry, 0, u64::MAX, 1).await.status, 429);
    }
}

async fn a_changed_limit_applies_at_once_with_usage_kept(fixture: impl Fixture) {
    let app = EntryPoints::on(&fixture).await.app().await;
    for entry in ENTRY_POINTS {
        for _ in 0..50 {
            assert_eq!(spend(&app, entry, 0, 100, 1).await.status, 200);
        }
        for (limit, status) in [(10, 429), (51, 200), (51, 429), (100, 200)] {
            let reply = spend(&app, entry, 0, limit, 1).await;
            assert_eq!((reply.status, reply.limit()), (status, Some(limit)), "{entry}");
        }
    }
}

async fn a_count_outlives_an_idle_client(fixture: impl Fixture) {
    let eager = Duration::from_millis(10);
    let backend = fixture.configured(1, |b| b.stale_after(eager).cleanup_interval(eager)).await;
    let registry = Registry::builder().backend("default", backend).build().unwrap();
    let app = TestApp::new(App::new().app_data(registry).configure(written)).await;
    let backend = fixture.configured(3600, |b| b.stale_after(eager).cleanup_interval(eager)).await;
    let limiter = TrypemaLimiter::builder(backend).namespace("idle").extractor(PeerIp::default());
    let wrapped =
        TestApp::behind(&limiter.rate(RateLimit::per_hour_or_panic(5.0)).build().unwrap()).await;

    let paths = ["/absolute/hour", "/suppressed/hour", "/absolute/day", "/suppressed/day"];
    for path in paths {
        assert_eq!(app.admitted(path, 5).await, 5);
    }
    assert_eq!(wrapped.admitted("/", 5).await, 5);
    // Past the first backend's own window, which must not be what the others are cleaned by.
    sleep_ms(3200).await;
    for (path, left) in paths.into_iter().zip([2, 2, 6, 6]) {
        assert_eq!(app.admitted(path, 10).await, left, "{path}");
    }
    assert_eq!(wrapped.admitted("/", 5).await, 0);
}

#[rate_limit(namespace = "burst", per_hour = 30, per_minute = 10)]
#[get("/burst")]
async fn burst() -> &'static str {
    ""
}

#[rate_limit(namespace = "daily", per_minute = 10, per_day = 3)]
#[get("/daily")]
async fn daily() -> &'static str {
    ""
}

async fn a_refused_request_spends_no_window(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, (burst, daily)).await;
    for (namespace, admitted) in [("burst", 10), ("daily", 3)] {
        let path = format!("/{namespace}");
        assert_eq!(app.admitted(&path, 31).await as u64, admitted);
        assert_eq!(app.get(&path).await.limit(), Some(admitted));
        let usage = registry.client(namespace, "203.0.113.7").unwrap().usage().await.unwrap();
        assert_eq!(usage.windows.iter().map(|w| w.used).collect::<Vec<_>>(), [admitted; 2]);
    }
}

async fn a_backends_settings_serve_every_window(fixture: impl Fixture) {
    let backend = fixture.configured(3600, |builder| {
        builder
            .bucket_size(BucketSize::seconds_or_panic(5))
            .hard_limit_factor(HardLimitFactor::new_or_panic(2.0))
    });
    let registry = Registry::builder().backend("default", backend.await).build().unwrap();
    let app = TestApp::new(App::new().app_data(registry).configure(written)).await;
    assert_eq!(app.admitted("/absolute/second", 4).await, 3);
    // The request that reaches the hard limit is always admitted.
    assert_eq!(app.admitted("/suppressed/month", 5).await, 2);
}

async fn suppression_sheds_between_the_limit_and_the_hard_limit(fixture: impl Fixture) {
    let factor = HardLimitFactor::new_or_panic(3.0);
    let backend = fixture.configured(60, |builder| builder.hard_limit_factor(factor)).await;
    let limiter = TrypemaLimiter::builder(backend)
        .namespace("shed")
        .extractor(PeerIp::default())
        .strategy(Strategy::Suppressed)
        // Reading what remains must not change what is shed.
        .remaining_header(true)
        .suppressed_retry_hint(Duration::from_millis(2500))
        .rate(per_minute(100));
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    for _ in 0..100 {
        let reply = app.get("/").await;
        assert_eq!((reply.status, reply.header("x-ratelimit-suppression")), (200, Some("0.000")));
    }
    let mut shed = Vec::new();
    for _ in 0..400 {
        let reply = app.get("/").await;
        if let Some(info) = &reply.rejection {
            let factor = info.suppression_factor.unwrap();
            assert_eq!(reply.header("x-ratelimit-suppression"), Some(&*format!("{factor:.3}")));
            assert_eq!(reply.retry_after(), Some(3));
            shed.push(factor);
        }
    }
    assert!(shed.len() >= 200, "{} shed", shed.len());
    assert!(shed[0] > 0.0 && shed[0] < 1.0, "{}", shed[0]);
}
