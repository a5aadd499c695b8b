//! An API with plans, costs, metrics and an admin route:
//! `cargo run --example saas --features json,metrics`.

use std::future::{Ready, ready};

use actix_trypema::{
    JsonResponder, LimitOutcome, RateLimitInfo, Registry, rate_limit, trypema::WindowSize,
};
use actix_web::{
    App, Error, FromRequest, HttpRequest, HttpServer, Responder, dev::Payload, error, get, guard,
    post, web,
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use serde_json::{Value, json};

struct Account {
    name: &'static str,
    items_per_day: u32,
}

impl FromRequest for Account {
    type Error = Error;
    type Future = Ready<Result<Self, Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(match request.headers().get("x-api-key").map(|key| key.as_bytes()) {
            Some(b"free-key") => Ok(Self { name: "acme", items_per_day: 10 }),
            Some(b"pro-key") => Ok(Self { name: "globex", items_per_day: 10_000 }),
            _ => Err(error::ErrorUnauthorized("Unknown API key")),
        })
    }
}

// Requests with a wrong key never reach the quota, so the first limit is what slows them down.
#[rate_limit(namespace = "ip", per_second = 100, headers = off)]
#[rate_limit(
    namespace = "quota",
    per_day = arg(account.items_per_day),
    key = arg(account.name),
    cost = arg(items.len()),
    remaining_header = true
)]
#[post("/items")]
async fn store(
    account: Account,
    items: web::Json<Vec<Value>>,
    info: RateLimitInfo,
) -> impl Responder {
    let remaining = match info.outcome() {
        LimitOutcome::Admitted { remaining, .. } => Some(*remaining),
        _ => None,
    };
    web::Json(json!({ "account": account.name, "stored": items.len(), "remaining": remaining }))
}

#[derive(serde::Deserialize)]
struct Change {
    limit: Option<u64>,
    #[serde(default)]
    reset: bool,
}

/// `POST /admin/acme?limit=50&reset=true`. Without `limit`, the plan's own applies again.
#[post("/{account}")]
async fn manage(
    account: web::Path<String>,
    change: web::Query<Change>,
    registry: web::Data<Registry>,
) -> Result<impl Responder, Box<dyn std::error::Error>> {
    let client = registry.client("quota", &account)?;
    match change.limit {
        Some(limit) => client.set_limit(WindowSize::days(1)?, limit).await?,
        None => client.clear_limit().await?,
    }
    if change.reset {
        client.reset().await?;
    }
    let day = client.usage().await?.windows[0];
    Ok(web::Json(json!({ "used": day.used, "limit": day.limit })))
}

/// A proxy on this machine is a loopback peer too, so what it forwards is turned away.
fn is_operator(context: &guard::GuardContext<'_>) -> bool {
    let head = context.head();
    let forwarded = ["forwarded", "x-forwarded-for", "x-real-ip"];
    head.peer_addr.is_some_and(|peer| peer.ip().is_loopback())
        && !forwarded.iter().any(|name| head.headers.contains_key(*name))
}

#[get("/metrics")]
async fn metrics(prometheus: web::Data<PrometheusHandle>) -> impl Responder {
    prometheus.render()
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let prometheus = web::Data::new(PrometheusBuilder::new().install_recorder()?);
    // The exporter keeps every latency sample until it is scraped or tidied.
    let upkeep = prometheus.clone();
    actix_web::rt::spawn(async move {
        loop {
            actix_web::rt::time::sleep(std::time::Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });

    let registry = web::Data::new(Registry::builder().responder(JsonResponder).build()?);
    registry.verify()?;
    print!("{}", registry.policies());

    let port: u16 = std::env::var("PORT").map_or(Ok(8080), |port| port.parse())?;
    let server = HttpServer::new(move || {
        App::new()
            .app_data(registry.clone())
            .app_data(prometheus.clone())
            .service(store)
            .service(metrics)
            .service(web::scope("/admin").guard(guard::fn_guard(is_operator)).service(manage))
    })
    .bind(("127.0.0.1", port))?;
    println!(
        "Run this three times: curl -i http://{}/items -H 'x-api-key: free-key' -H 'content-type: application/json' -d '[1,2,3,4]'",
        server.addrs()[0]
    );
    Ok(server.run().await?)
}
