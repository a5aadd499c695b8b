//! The server that the tests with several processes, and the soak, start.

use std::{alloc::System, env, sync::OnceLock};

use actix_trypema::{
    Hybrid, Redis, Registry, rate_limit,
    trypema::{WindowSize, hybrid::SyncInterval},
};
use actix_web::{App, HttpServer, dev::ServerHandle, get, web};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;
static SERVER: OnceLock<ServerHandle> = OnceLock::new();

macro_rules! routes {
    ($($name:ident: $path:literal, $($option:ident = $value:expr),*;)*) => {
        $(
            #[rate_limit(key = header("client"), $($option = $value),*)]
            #[get($path)]
            async fn $name() -> &'static str {
                "served"
            }
        )*

        fn routes(config: &mut web::ServiceConfig) {
            config$(.service($name))*;
        }
    };
}

routes! {
    exact: "/exact", namespace = "exact", per_minute = 100, backend_timeout = "5s";
    unsynced: "/unsynced", namespace = "unsynced", per_hour = 1_000_000, backend = "unsynced";
    closed: "/closed", namespace = "closed", per_second = 20, on_error = fail_closed;
    open: "/open", namespace = "open", per_second = 20, per_minute = 600;
    fallback: "/fallback", namespace = "fallback", per_second = 20, on_error = fallback;
    hybrid: "/hybrid", namespace = "hybrid", per_second = 20, backend = "hybrid";
    login: "/login", namespace = "login", per_second = 20, block_for = "1s", on_error = fail_closed;
}

#[get("/heap")]
async fn heap() -> String {
    let stats = ALLOCATOR.stats();
    (stats.bytes_allocated - stats.bytes_deallocated).to_string()
}

#[get("/stop")]
async fn stop() -> &'static str {
    actix_web::rt::spawn(SERVER.get().unwrap().stop(true));
    "stopping"
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = env::var("REDIS_URL")?;
    let never = SyncInterval::hours(1)?;
    let idle = Hybrid::connect_with(&url, WindowSize::minutes(1)?, |b| b.sync_interval(never));
    let registry = Registry::builder()
        .backend("default", Redis::connect(&url).await?)
        .backend("hybrid", Hybrid::connect(&url).await?)
        .backend("unsynced", idle.await?)
        .build()?;
    registry.verify()?;
    // As a worker may, this holds on to the backends until the process is gone.
    std::mem::forget(registry.clone());

    let app = move || App::new().app_data(registry.clone()).configure(routes).service((heap, stop));
    let server = HttpServer::new(app).workers(2).bind("127.0.0.1:0")?;
    println!("http://{}/", server.addrs()[0]);
    let server = server.run();
    SERVER.get_or_init(|| server.handle());
    Ok(server.await?)
}
