//! Allocations and memory. The allocator counts for the whole process, so this is one test.

use std::{alloc::System, net::Ipv4Addr};

use actix_trypema::{Registry, rate_limit, trypema::RateLimit};
use actix_trypema_suite::{Fixture, OnLocal, TestApp, from, get, per_minute, sleep_ms};
use actix_web::{App, HttpResponse, dev::Service, get, test, web};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn heap() -> usize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated - stats.bytes_deallocated
}

#[actix_web::test]
async fn memory() {
    admitting_allocates_no_more_than_a_bare_handler().await;
    a_busy_client_below_its_limit_does_not_grow().await;
    // Trypema's table keeps its slots for later clients, and frees the rest.
    let (peak, kept) = heap_of_one_off_clients(OnLocal).await;
    assert!(peak > 50_000 && kept * 100 <= peak * 60, "{kept} of {peak} bytes were kept");
    customers_own_plans_cost_only_their_records().await;
    #[cfg(feature = "redis")]
    {
        idle_namespaces_take_next_to_nothing().await;
        let (peak, _) = heap_of_one_off_clients(actix_trypema_suite::OnHybrid::default()).await;
        assert!(peak < 5000 * 10, "Hybrid kept {peak} bytes for clients that came once");
    }
}

#[rate_limit(namespace = "one", per_minute = 1_000, per_day = 10_000, headers = off)]
#[rate_limit(namespace = "two", per_minute = 1_000, headers = off)]
#[get("/attribute")]
async fn quiet() -> HttpResponse {
    HttpResponse::Ok().finish()
}

#[rate_limit(namespace = "legacy", per_minute = 1_000)]
#[get("/legacy")]
async fn legacy() -> HttpResponse {
    HttpResponse::Ok().finish()
}

#[rate_limit(namespace = "ietf", per_minute = 1_000, headers = ietf)]
#[get("/ietf")]
async fn ietf() -> HttpResponse {
    HttpResponse::Ok().finish()
}

async fn admitting_allocates_no_more_than_a_bare_handler() {
    let limiter = OnLocal.limiter(60).await.rate(per_minute(1000));
    let limiter = limiter.headers(actix_trypema::HeaderMode::Off).build().unwrap();
    let app = App::new()
        .app_data(Registry::default())
        .service((quiet, legacy, ietf))
        .service(web::resource("/middleware").wrap(limiter).to(HttpResponse::Ok))
        .service(web::resource("/bare").to(HttpResponse::Ok));
    let app = test::init_service(app).await;
    let allocations = async |peer, path| {
        let mut counts = Vec::new();
        for _ in 0..101 {
            let request = from(peer, path).to_request();
            let region = Region::new(ALLOCATOR);
            assert_eq!(app.call(request).await.unwrap().status(), 200);
            counts.push(region.change().allocations);
        }
        // A client's first request makes its entry.
        counts.sort_unstable();
        counts[90]
    };
    for peer in ["203.0.113.7", "2001:db8::1"] {
        let bare = allocations(peer, "/bare").await;
        for path in ["/attribute", "/middleware", "/legacy", "/ietf"] {
            assert_eq!(allocations(peer, path).await, bare, "{path} from {peer}");
        }
    }
}

async fn a_busy_client_below_its_limit_does_not_grow() {
    let limiter = OnLocal.limiter(1).await.rate(RateLimit::per_second_or_panic(1e9));
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    let run = async |buckets| {
        for _ in 0..buckets {
            app.send(get("/")).await;
            sleep_ms(10).await;
        }
        heap()
    };
    let (settled, later) = (run(120).await, run(150).await);
    // 256 more buckets would take 8 kB.
    assert!(later < settled + 6000, "{settled} then {later}");
}

/// Its growth at the peak, and once they have expired.
async fn heap_of_one_off_clients(fixture: impl Fixture) -> (usize, usize) {
    let limiter = fixture.limiter(1).await.rate(RateLimit::per_second_or_panic(5.0));
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    app.get("/").await;
    let (before, mut peak) = (heap(), 0);
    for client in 0..5000 {
        let peer = Ipv4Addr::from(0xC612_0000 + client).to_string();
        assert_eq!(app.send(from(&peer, "/")).await.status, 200);
        peak = peak.max(heap().saturating_sub(before));
    }
    sleep_ms(3300).await;
    (peak, heap().saturating_sub(before))
}

async fn customers_own_plans_cost_only_their_records() {
    let limiter = OnLocal.limiter(60).await.rate(per_minute(1)).build().unwrap();
    let before = heap();
    for customer in 0..100_000 {
        let start = std::time::UNIX_EPOCH + std::time::Duration::from_secs(customer.into());
        let plan = actix_trypema::Limit::per_month(u64::from(customer) + 1).starting(start);
        let client = limiter.client(&actix_trypema_suite::address(customer)).unwrap();
        client.with_limit(plan).spend(1).await.unwrap();
    }
    let bytes = (heap() - before) / 100_000;
    assert!(bytes < 300, "{bytes} bytes a customer");
}

#[cfg(feature = "redis")]
async fn idle_namespaces_take_next_to_nothing() {
    let fixture = actix_trypema_suite::OnHybrid::default();
    let (backend, before) = (fixture.backend(60).await, heap());
    let names: Vec<_> = (0..1000).map(|index| format!("idle-{index}")).collect();
    let limit = |registry: actix_trypema::RegistryBuilder, name| {
        registry.limit(name, "9/m".parse().unwrap())
    };
    let registry = names.iter().fold(Registry::builder().backend("default", backend), limit);
    let registry = registry.build().unwrap();
    for name in &names {
        registry.client(name, "alice").unwrap().spend(1).await.unwrap();
    }
    let bytes = (heap() - before) / 1000;
    assert!(bytes < 5000, "{bytes} bytes a namespace");
}
