//! One instance of a fleet behind a proxy. Start Redis, then several of these on different ports:
//! `PORT=8081 cargo run --example fleet --features redis`.
//!
//! `REDIS_URL` and `TRUSTED_PROXIES` (separated by commas) default to this machine.

use std::env;

use actix_trypema::{
    Hybrid, Redis, Registry,
    extract::{RealIp, TrustedProxies},
    rate_limit,
};
use actix_web::{App, HttpServer, Responder, get, post};

// Without Redis nobody logs in: guesses must never go uncounted.
#[rate_limit(namespace = "login", per_minute = 5, headers = off, on_error = fail_closed)]
#[post("/login")]
async fn login() -> impl Responder {
    "Welcome\n"
}

// Without Redis the API stays up, and each instance enforces the limit alone.
#[rate_limit(namespace = "api", per_minute = 100, backend = "fast", on_error = fallback)]
#[get("/api")]
async fn api() -> impl Responder {
    "Data\n"
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let url = env::var("REDIS_URL").unwrap_or("redis://127.0.0.1/".into());
    let proxies = env::var("TRUSTED_PROXIES").unwrap_or("127.0.0.1".into());
    let registry = Registry::builder()
        .backend("default", Redis::connect(&url).await?)
        .backend("fast", Hybrid::connect(&url).await?)
        .client_ip(RealIp::xff(TrustedProxies::new(proxies.split(','))?))
        .build()?;
    registry.verify()?;

    let port: u16 = env::var("PORT").map_or(Ok(8080), |port| port.parse())?;
    let app = move || App::new().app_data(registry.clone()).service(login).service(api);
    let server = HttpServer::new(app).bind(("127.0.0.1", port))?;
    println!(
        "Play the proxy: curl -i -X POST http://{}/login -H 'x-forwarded-for: 203.0.113.7'",
        server.addrs()[0]
    );
    Ok(server.run().await?)
}
