//! The server that the tests with several processes, and the soak, start.

use std::{alloc::System, env, sync::OnceLock};

use actix_trypema::{
    Hybrid, Redis, Registry, RegistryBuilder, rate_limit,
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
    overloaded: "/overloaded", namespace = "overloaded", per_second = 1;
    flooded: "/flooded", namespace = "flooded", per_second = 1, backend = "capped";
    monthly_local: "/monthly/local", namespace = "monthly-local", per_month = 2, headers = github, backend = "local";
    monthly_redis: "/monthly/redis", namespace = "monthly-redis", per_month = 2, headers = github, backend_timeout = "5s";
    monthly_hybrid: "/monthly/hybrid", namespace = "monthly-hybrid", per_month = 2, headers = github, backend = "hybrid", backend_timeout = "5s";
    daily_local: "/daily/local", namespace = "daily-local", per_day = 2, align = utc, headers = github, backend = "local";
    daily_redis: "/daily/redis", namespace = "daily-redis", per_day = 2, align = utc, headers = github, backend_timeout = "5s";
    daily_hybrid: "/daily/hybrid", namespace = "daily-hybrid", per_day = 2, align = utc, headers = github, backend = "hybrid", backend_timeout = "5s";
    login: "/login", namespace = "login", per_second = 20, block_for = "1s", on_error = fail_closed;
}

#[get("/heap")]
async fn heap() -> String {
    let stats = ALLOCATOR.stats();
    (stats.bytes_allocated - stats.bytes_deallocated).to_string()
}

/// Spends for more new keys at once than a queue holds. Tells how many got through uncounted.
#[get("/flood/{namespace}/{round}")]
async fn flood(path: web::Path<(String, u32)>, request: actix_web::HttpRequest) -> String {
    let registry = request.app_data::<Registry>().unwrap().clone();
    let flood = web::block(move || {
        let spend = async |key| {
            registry.client(&path.0, &format!("{} {key}", path.1)).unwrap().spend(1).await
        };
        let results = actix_web::rt::System::new()
            .block_on(futures_util::future::join_all((0..12_000).map(spend)));
        results.iter().flatten().filter(|admitted| admitted.remaining().is_none()).count()
    });
    flood.await.unwrap().to_string()
}

/// Streams for as long as its caller stays.
#[rate_limit(namespace = "exports", concurrent = 2, key = global, backend_timeout = "5s")]
#[get("/export")]
async fn export() -> actix_web::HttpResponse {
    actix_web::HttpResponse::Ok().streaming(futures_util::stream::unfold((), async |()| {
        actix_web::rt::time::sleep(std::time::Duration::from_millis(100)).await;
        Some((Ok::<_, std::convert::Infallible>(web::Bytes::from_static(b"row")), ()))
    }))
}

/// Holds its estimate for as long as its caller stays.
#[rate_limit(namespace = "held", per_second = 1, burst = 100, cost = reserve(100), key = global, backend_timeout = "5s")]
#[get("/held")]
async fn held(cost: actix_trypema::ActualCost) -> actix_web::HttpResponse {
    actix_web::HttpResponse::Ok().streaming(futures_util::stream::once(async move {
        let _held = cost;
        std::future::pending::<actix_web::Result<web::Bytes>>().await
    }))
}

#[rate_limit(namespace = "paced", key = header("client"), per_second = 300, burst = 20, max_delay = "300ms")]
#[rate_limit(namespace = "billed", key = header("client"), per_month = 1_000_000_000, cost = reserve(100), on_error = fail_closed)]
#[get("/billed/{cost}")]
async fn billed(path: web::Path<u64>, cost: actix_trypema::ActualCost) -> &'static str {
    actix_web::rt::time::sleep(std::time::Duration::from_millis(*path % 40)).await;
    cost.set(*path);
    "served"
}

/// What is used of the client's first window, and was in the month before.
#[get("/usage/{namespace}/{client}")]
async fn usage(path: web::Path<(String, String)>, request: actix_web::HttpRequest) -> String {
    let client = request.app_data::<Registry>().unwrap().client(&path.0, &path.1).unwrap();
    let window = client.usage().await.unwrap().windows[0];
    format!("{} {:?}", window.used, window.previous)
}

#[get("/stop")]
async fn stop() -> &'static str {
    actix_web::rt::spawn(SERVER.get().unwrap().stop(true));
    "stopping"
}

async fn registry() -> Result<RegistryBuilder, Box<dyn std::error::Error>> {
    #[cfg(feature = "postgres")]
    if let Ok(url) = env::var("DATABASE_URL") {
        return Ok(all_on(&actix_trypema::Postgres::connect(url).await?));
    }
    #[cfg(feature = "sqlite")]
    if let Ok(path) = env::var("DATABASE_FILE") {
        return Ok(all_on(&actix_trypema::Sqlite::open(path)?));
    }
    let (url, minute) = (env::var("REDIS_URL")?, WindowSize::minutes(1)?);
    let never = SyncInterval::hours(1)?;
    Ok(Registry::builder()
        .backend("default", Redis::connect(&url).await?)
        .backend("hybrid", Hybrid::connect(&url).await?)
        .backend("capped", Redis::connect_with(&url, minute, |b| b.max_clients(500)).await?)
        .backend("unsynced", Hybrid::connect_with(&url, minute, |b| b.sync_interval(never)).await?))
}

#[cfg(any(feature = "postgres", feature = "sqlite"))]
fn all_on(backend: &impl actix_trypema::Backend) -> RegistryBuilder {
    let names = ["default", "hybrid", "capped", "unsynced"].into_iter();
    names.fold(Registry::builder(), |registry, name| registry.backend(name, backend.clone()))
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    if env::var_os("LOG").is_some() {
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    }
    let registry = registry().await?.backend("local", actix_trypema::Local::default()).build()?;
    registry.verify()?;
    // As a worker may, this holds on to the backends until the process is gone.
    std::mem::forget(registry.clone());

    let app = move || {
        App::new()
            .app_data(registry.clone())
            .configure(routes)
            .service((heap, flood, export, held, billed, usage, stop))
    };
    let server = HttpServer::new(app)
        .workers(env::var("WORKERS").map_or(Ok(2), |it| it.parse())?)
        .bind("127.0.0.1:0")?;
    println!("http://{}/", server.addrs()[0]);
    let server = server.run();
    SERVER.get_or_init(|| server.handle());
    Ok(server.await?)
}
