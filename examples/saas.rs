//! A metered API: `cargo run --example saas --all-features`.
//!
//! Usage is kept in the file `saas.db`, or in `DATABASE_FILE`. If `DATABASE_URL` is set, it is kept in that Postgres.
//!
//! `SITE_LIMIT` tunes the limit on every address, as in `SITE_LIMIT="20/s, 5000/hour"`. `OFFICE` lists
//! the addresses, separated by commas, that no limit applies to. The routes under `/admin` need
//! `ADMIN_TOKEN`, in the header `x-admin-token`.

use std::{
    convert::Infallible,
    env,
    future::{Ready, ready},
    time::Duration,
};

use actix_trypema::{
    ActualCost, Local, Postgres, ProblemResponder, Registry, Sqlite, openapi::RateLimits,
    rate_limit,
};
use actix_web::{
    App, Error, FromRequest, HttpRequest, HttpResponse, HttpServer, Responder, dev::Payload, error,
    get, guard, post, rt, web,
};
use futures_util::{StreamExt, stream};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use utoipa::{Modify, OpenApi};

type Answer<T> = Result<T, Box<dyn std::error::Error>>;

struct Account {
    name: &'static str,
    /// `None` for no limit.
    tokens_per_month: Option<u64>,
}

impl FromRequest for Account {
    type Error = Error;
    type Future = Ready<Result<Self, Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(match request.headers().get("x-api-key").map(|key| key.as_bytes()) {
            Some(b"free-key") => Ok(Self { name: "acme", tokens_per_month: Some(10) }),
            Some(b"pro-key") => Ok(Self { name: "globex", tokens_per_month: None }),
            _ => Err(error::ErrorUnauthorized("Unknown API key")),
        })
    }
}

// What has no limit of its own gets this one: by account, or else by address.
#[rate_limit(namespace = "api", per_minute = 60, key = arg_or_ip(account.as_ref().map(|it| it.name)))]
mod api {
    use super::*;

    #[utoipa::path]
    #[get("/models")]
    pub async fn models(account: Option<Account>) -> impl Responder {
        web::Json(if account.is_some() { vec!["small", "large"] } else { vec!["small"] })
    }

    #[rate_limit(skip)]
    #[utoipa::path]
    #[get("/health")]
    pub async fn health() -> impl Responder {
        "Up\n"
    }

    /// Streams the prompt's words back. Four tokens must be left, and each word costs one.
    #[rate_limit(
        namespace = "tokens",
        key = arg(account.name),
        per_month = arg(account.tokens_per_month),
        cost = reserve(4),
        headers = github
    )]
    #[utoipa::path]
    #[post("/complete")]
    pub async fn complete(account: Account, prompt: String, cost: ActualCost) -> impl Responder {
        let words: Vec<_> = prompt.split_whitespace().map(|word| format!("{word}\n")).collect();
        HttpResponse::Ok().streaming(stream::iter((1..).zip(words)).map(move |(tokens, word)| {
            cost.set(tokens);
            Ok::<_, Infallible>(web::Bytes::from(word))
        }))
    }

    #[rate_limit(namespace = "exports", key = arg(account.name), concurrent = 2, per_day = 50, align = utc)]
    #[utoipa::path]
    #[get("/export")]
    pub async fn export(account: Account) -> impl Responder {
        HttpResponse::Ok().streaming(stream::iter(1..=50).then(async |row| {
            rt::time::sleep(Duration::from_millis(100)).await;
            Ok::<_, Infallible>(web::Bytes::from(format!("row {row}\n")))
        }))
    }

    #[rate_limit(namespace = "usage", key = arg(account.name), per_second = 10)]
    #[utoipa::path]
    #[get("/me/usage")]
    pub async fn usage(account: Account, registry: Registry) -> Answer<impl Responder> {
        Ok(web::Json(registry.client("tokens", account.name)?.usage().await?))
    }
}

/// A WebSocket that echoes, as far as the account's limit on messages allows.
#[get("/chat")]
async fn chat(
    account: Account,
    request: HttpRequest,
    body: web::Payload,
    registry: Registry,
) -> Answer<HttpResponse> {
    let sender = registry.client("messages", account.name)?;
    let (response, mut session, mut messages) = actix_ws::handle(&request, body)?;
    rt::spawn(async move {
        while let Some(Ok(actix_ws::Message::Text(text))) = messages.recv().await {
            let answer = if sender.spend(1).await.is_ok() { text } else { "Slow down".into() };
            session.text(answer).await?;
        }
        session.close(None).await
    });
    Ok(response)
}

/// `POST /admin/tokens/acme/pi_123` with a number tops the account up, once for that payment.
#[post("/tokens/{account}/{payment}")]
async fn grant(
    path: web::Path<(String, String)>,
    tokens: String,
    registry: Registry,
) -> Answer<HttpResponse> {
    let (account, payment) = path.into_inner();
    registry.client("tokens", &account)?.grant(&payment, tokens.trim().parse()?, None).await?;
    Ok(HttpResponse::NoContent().finish())
}

/// `POST /admin/limits/site` with a text such as `20/s` changes that limit.
#[post("/limits/{namespace}")]
async fn tune(
    namespace: web::Path<String>,
    text: String,
    registry: Registry,
) -> Result<String, Error> {
    let limit = text.parse().map_err(error::ErrorBadRequest)?;
    registry.set_limit(&namespace, limit).map_err(error::ErrorBadRequest)?;
    Ok(registry.policies().to_string())
}

#[get("/metrics")]
async fn metrics(prometheus: web::Data<PrometheusHandle>) -> impl Responder {
    prometheus.render()
}

/// Stands in for your own sign-in. The peer's address would not do: behind a proxy, all have the proxy's.
fn is_operator(context: &guard::GuardContext<'_>) -> bool {
    let token = env::var("ADMIN_TOKEN").ok().filter(|token| !token.is_empty());
    token
        .zip(context.head().headers.get("x-admin-token"))
        .is_some_and(|(token, sent)| *sent == token)
}

#[derive(OpenApi)]
#[openapi(paths(api::models, api::health, api::complete, api::export, api::usage))]
struct Api;

#[actix_web::main]
async fn main() -> Answer<()> {
    let prometheus = web::Data::new(PrometheusBuilder::new().install_recorder()?);
    // The exporter keeps every latency sample until it is scraped or tidied.
    let upkeep = prometheus.clone();
    rt::spawn(async move {
        loop {
            rt::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });

    let registry = match env::var("DATABASE_URL") {
        Ok(url) => Registry::builder().backend("default", Postgres::connect(url).await?),
        Err(_) => Registry::builder().backend(
            "default",
            Sqlite::open(env::var("DATABASE_FILE").unwrap_or("saas.db".into()))?,
        ),
    };
    // A flood is turned away in this process, and never reaches the database.
    let registry = registry
        .backend("local", Local::default())
        .limit_on("local", "site", env::var("SITE_LIMIT").unwrap_or("100/s".into()).parse()?)
        .limit("messages", "3/10s".parse()?)
        .allow(env::var("OFFICE").unwrap_or_default().split(','))
        .responder(ProblemResponder)
        .build()?;
    registry.verify()?;
    print!("{}", registry.policies());

    let site = registry.middleware_builder("site")?.exclude(|it| it.path() == "/health").build()?;
    let mut description = Api::openapi();
    RateLimits::of(&registry).scope("/", &site).modify(&mut description);

    let port: u16 = env::var("PORT").map_or(Ok(8080), |port| port.parse())?;
    let server = HttpServer::new(move || {
        let description = description.clone();
        App::new()
            .app_data(registry.clone())
            .app_data(prometheus.clone())
            .service(
                web::scope("/admin")
                    .guard(guard::fn_guard(is_operator))
                    .service((grant, tune, metrics)),
            )
            .service(
                web::scope("")
                    .wrap(site.clone())
                    .service((
                        api::models,
                        api::health,
                        api::complete,
                        api::export,
                        api::usage,
                        chat,
                    ))
                    .route(
                        "/openapi.json",
                        web::get().to(move || ready(web::Json(description.clone()))),
                    ),
            )
    })
    // Ends the stream of a client that has left, and so frees its slot.
    .h1_allow_half_closed(false)
    .bind(("127.0.0.1", port))?;
    println!(
        "Run this three times: curl -i http://{}/complete -H 'x-api-key: free-key' -d 'one two three four five'",
        server.addrs()[0]
    );
    Ok(server.run().await?)
}
