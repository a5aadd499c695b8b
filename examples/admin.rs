//! The admin page, with some traffic to look at. It needs no Redis.
//!
//! `cargo run --example admin --features admin`

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
    time::Duration,
};

use actix_trypema::{Registry, rate_limit};
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, get, post, rt, web};

#[rate_limit(namespace = "login", per_minute = 5, block_for = ["15m", "1h"])]
#[post("/login")]
async fn login() -> &'static str {
    "Welcome\n"
}

#[rate_limit(namespace = "search", per_minute = 30, per_day = 1000, key = bearer)]
#[get("/search")]
async fn search() -> &'static str {
    "Results\n"
}

#[rate_limit(namespace = "exports", per_day = 20, align = utc, key = header("x-team"))]
#[post("/export")]
async fn export() -> &'static str {
    "Exported\n"
}

#[rate_limit(namespace = "uploads", per_minute = 10, permissive = true)]
#[post("/upload")]
async fn upload() -> &'static str {
    "Uploaded\n"
}

/// Stands in for your own sign-in. The peer's address would not do: behind a proxy, all have the proxy's.
static TOKEN: LazyLock<String> = LazyLock::new(|| {
    let random = || format!("{:016x}", RandomState::new().hash_one(()));
    std::env::var("ADMIN_TOKEN").unwrap_or_else(|_| random() + &random())
});

#[get("/sign-in/{token}")]
async fn sign_in(token: web::Path<String>) -> HttpResponse {
    let mut response = HttpResponse::SeeOther();
    if *token == *TOKEN {
        response.insert_header((
            "set-cookie",
            format!("operator={token}; Path=/; HttpOnly; SameSite=Lax"),
        ));
    }
    response.insert_header(("location", "../limits")).finish()
}

fn is_operator(request: &HttpRequest) -> bool {
    let cookies = request.headers().get("cookie").and_then(|it| it.to_str().ok()).unwrap_or("");
    cookies.split("; ").any(|cookie| cookie.strip_prefix("operator=") == Some(&TOKEN))
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let registry = Registry::builder()
        .limit("site", "600/minute burst 100".parse()?)
        // A team's name is no secret. The tokens of `search` are listed by their digests.
        .show_keys("exports")
        .build()?;
    registry.verify()?;
    registry.ban("192.0.2.0/24", Duration::from_secs(12 * 3600)).await?;
    rt::spawn(make_traffic(registry.clone()));

    let site = registry.middleware("site")?;
    let port = std::env::var("PORT").map_or(Ok(8080), |port| port.parse())?;
    let server = HttpServer::new(move || {
        App::new()
            .app_data(registry.clone())
            // The page is outside the scope that the middleware wraps, so no limit or ban can lock its
            // operator out.
            .service((sign_in, registry.admin("/limits", is_operator)))
            .service(web::scope("").wrap(site.clone()).service((login, search, export, upload)))
    })
    .bind(("127.0.0.1", port))?;
    println!("Open http://{}/sign-in/{}", server.addrs()[0], *TOKEN);
    Ok(server.run().await?)
}

/// Clients that ask for more than their limits: 40 times at once, and then every two seconds.
async fn make_traffic(registry: Registry) {
    let clients = [
        ("login", "203.0.113.7", 6),
        ("login", "2001:db8:1:2::9", 1),
        ("search", "sk-demo-1234", 3),
        ("exports", "acme", 1),
        ("uploads", "198.51.100.40", 2),
        ("site", "198.51.100.23", 4),
    ];
    for round in 0_u64.. {
        for (namespace, key, requests) in clients {
            let client = registry.client(namespace, key).expect("the namespaces are above");
            for _ in 0..requests {
                let _ = client.spend(1).await;
            }
        }
        if round >= 40 {
            rt::time::sleep(Duration::from_secs(2)).await;
        }
    }
}
