//! A set-up that compiles enforces the limit that is written.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    rc::Rc,
    sync::Arc,
};

use actix_trypema::{Local, Registry, TrypemaLimiter, extract::PeerIp, rate_limit};
use actix_trypema_suite::{Fixture, OnLocal, TestApp, on_every_backend, per_minute};
use actix_web::{App, HttpResponse, HttpServer, get, web};

on_every_backend!(a_request_is_charged_to_one_budget_once);

#[rate_limit(namespace = "set-up", per_minute = 5)]
#[get("/attribute")]
async fn five() -> &'static str {
    ""
}

#[actix_web::test]
async fn the_registry_is_found_in_any_wrapper() {
    macro_rules! check {
        ($($wrap:expr),*) => {$(
            let registry = Registry::builder().enabled(false).build().unwrap();
            let app = TestApp::new(App::new().app_data($wrap(registry)).service(five)).await;
            assert_eq!(app.get("/attribute").await.limit(), None, stringify!($wrap));
        )*};
    }
    let leak = |registry| -> &'static Registry { Box::leak(Box::new(registry)) };
    check!(web::ThinData, Arc::new, Rc::new, Box::new, leak);
    check!(|it| web::Data::new(Arc::new(it)), |it| web::ThinData(Arc::new(it)));
}

fn statuses(address: SocketAddr, path: &str) -> Vec<String> {
    let send = |_| {
        let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply[9..12].to_owned()
    };
    (0..24).map(send).collect()
}

/// Starts four workers on two sockets, each of which builds its own backends.
async fn workers_share_what_they_build() {
    let server = HttpServer::new(|| {
        let registry = Registry::builder().backend("default", Local::default()).build().unwrap();
        let wrapped = |path, backend| {
            let limiter = TrypemaLimiter::builder(backend).namespace("same").rate(per_minute(5));
            web::resource(path)
                .wrap(limiter.extractor(PeerIp::default()).build().unwrap())
                .to(HttpResponse::Ok)
        };
        let minute = Local::new(actix_trypema::trypema::WindowSize::minutes_or_panic(1)).unwrap();
        App::new().app_data(registry).service((
            five,
            wrapped("/a", minute),
            wrapped("/b", Local::default()),
        ))
    });
    let server = server
        .workers(4)
        .disable_signals()
        .bind("127.0.0.1:0")
        .unwrap()
        .bind("127.0.0.1:0")
        .unwrap();
    assert_eq!(admitted_by(server.addrs(), server.run(), ["/attribute", "/a", "/b"]).await, [5; 3]);
}

/// Runs the server, and returns how many requests to each path it admits on all of its sockets.
async fn admitted_by<const N: usize>(
    addresses: Vec<SocketAddr>,
    server: actix_web::dev::Server,
    paths: [&'static str; N],
) -> [usize; N] {
    let handle = server.handle();
    let requests = web::block(move || {
        paths.map(|path| {
            addresses.iter().flat_map(|it| statuses(*it, path)).filter(|it| it == "200").count()
        })
    });
    let requests = async {
        let admitted = requests.await;
        handle.stop(true).await;
        admitted
    };
    futures_util::join!(server, requests).1.unwrap()
}

#[test]
fn backends_built_in_the_servers_closure_share_their_counts_within_that_server() {
    let run = || actix_web::rt::System::new().block_on(workers_share_what_they_build());
    std::thread::scope(|scope| _ = [scope.spawn(run), scope.spawn(run)]);
    // As under `#[tokio::main]`.
    actix_web::rt::Runtime::new().unwrap().block_on(workers_share_what_they_build());
}

#[actix_web::test]
async fn backends_built_at_one_place_in_a_test_are_fresh() {
    for _ in 0..2 {
        let app = TestApp::with(&OnLocal.registry().await, five).await;
        assert_eq!(app.admitted("/attribute", 9).await, 5);
    }
}

async fn a_request_is_charged_to_one_budget_once(fixture: impl Fixture) {
    let backend = fixture.backend(60).await;
    let limiter = |namespace, limit, cost| {
        let limiter =
            TrypemaLimiter::builder(backend.clone()).namespace(namespace).cost_fn(move |_| cost);
        limiter.extractor(PeerIp::default()).rate(per_minute(limit)).build().unwrap()
    };
    let same = limiter("same", 6, 1);
    for (outer, inner, admitted) in [
        (same.clone(), same, 6),
        (limiter("twins", 6, 1), limiter("twins", 6, 1), 6),
        (limiter("lower", 50, 1), limiter("lower", 6, 1), 6),
        (limiter("dearer", 6, 1), limiter("dearer", 6, 3), 2),
    ] {
        let scope = web::scope("/scope").wrap(inner).default_service(web::to(HttpResponse::Ok));
        let app = TestApp::new(App::new().wrap(outer).service(scope)).await;
        assert_eq!(app.admitted("/scope/", 9).await, admitted);
        assert!(app.get("/scope/").await.retry_after() >= Some(59));
    }

    let registry = Registry::builder().backend("default", backend.clone()).build().unwrap();
    let app = App::new().app_data(registry).wrap(limiter("set-up", 5, 1)).service(five);
    assert_eq!(TestApp::new(app).await.admitted("/attribute", 9).await, 5);
}

/// A budget of one for whoever calls this. Returns whether that one was still there.
async fn spends_from_a_new_backend() -> HttpResponse {
    let limiter = TrypemaLimiter::builder(Local::default()).namespace("socket").rate(per_minute(1));
    let limiter = limiter.extractor(PeerIp::default()).build().unwrap();
    let spent = limiter.client("192.0.2.1").unwrap().spend(1).await;
    // As an open WebSocket would, this keeps the backend alive.
    std::mem::forget(limiter);
    spent.map_or_else(HttpResponse::from_error, |_| HttpResponse::Ok().finish())
}

async fn handlers_get_backends_of_their_own() {
    let server = HttpServer::new(|| {
        let built_later = || async {
            actix_trypema_suite::sleep_ms(5).await;
            actix_trypema_suite::sleep_ms(5).await;
            Registry::builder().backend("default", Local::default()).build()
        };
        App::new().data_factory(built_later).service(five)
    });
    let server = server.workers(3).disable_signals().bind("127.0.0.1:0").unwrap();
    assert_eq!(admitted_by(server.addrs(), server.run(), ["/attribute"]).await, [5]);

    let server = HttpServer::new(|| App::new().route("/", web::to(spends_from_a_new_backend)));
    let server = server.workers(3).disable_signals().bind("127.0.0.1:0").unwrap();
    assert_eq!(admitted_by(server.addrs(), server.run(), ["/"]).await, [24]);
}

#[test]
fn a_backend_built_in_a_handler_is_its_own_and_one_from_a_data_factory_is_shared() {
    actix_web::rt::System::new().block_on(handlers_get_backends_of_their_own());
    let under_tokio =
        || actix_web::rt::Runtime::new().unwrap().block_on(handlers_get_backends_of_their_own());
    std::thread::spawn(under_tokio).join().unwrap();
}

async fn a_block_from_one_workers_data_factory_holds_on_all() {
    let has_blocked = Arc::new(std::sync::atomic::AtomicBool::new(false));
    let server = HttpServer::new(move || {
        let has_blocked = Arc::clone(&has_blocked);
        let built_later = move || {
            let is_first = !has_blocked.swap(true, std::sync::atomic::Ordering::SeqCst);
            async move {
                actix_trypema_suite::sleep_ms(5).await;
                actix_trypema_suite::sleep_ms(5).await;
                let registry = Registry::builder().backend("default", Local::default()).build()?;
                if is_first {
                    let client = registry.client("set-up", "127.0.0.1").unwrap();
                    client.block(std::time::Duration::from_hours(1)).await.unwrap();
                }
                Ok::<_, actix_trypema::ConfigError>(registry)
            }
        };
        App::new().data_factory(built_later).service(five)
    });
    let server = server.workers(3).disable_signals().bind("127.0.0.1:0").unwrap();
    assert_eq!(admitted_by(server.addrs(), server.run(), ["/attribute"]).await, [0]);
}

#[test]
fn what_a_data_factory_does_to_its_backend_stays_in_force() {
    actix_web::rt::System::new().block_on(a_block_from_one_workers_data_factory_holds_on_all());
}
