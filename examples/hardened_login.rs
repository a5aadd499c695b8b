//! A login that follows OWASP's and NIST's advice: `cargo run --example hardened_login`.

use actix_trypema::{RateLimitInfo, Registry, extract::ClientIp, rate_limit};
use actix_web::{App, HttpResponse, HttpServer, error::ErrorServiceUnavailable, post, web};

#[derive(serde::Deserialize)]
pub struct Login {
    email: String,
    password: String,
    captcha: Option<String>,
}

impl Login {
    /// The limiter must spell an account as the login does, or each spelling has its own guesses.
    fn account(&self) -> String {
        self.email.trim().to_lowercase()
    }

    fn pair(&self, ip: &ClientIp) -> String {
        format!("{ip} {}", self.account())
    }
}

/// Stands in for your database, which is down for one account.
async fn is_password_right(form: &Login) -> Result<bool, &'static str> {
    match &*form.account() {
        "down@example.com" => Err("The database is down"),
        account => Ok(account == "demo@example.com" && form.password == "demo"),
    }
}

// One machine that tries many accounts. This is decided before the body is read.
#[rate_limit(namespace = "login-ip", per_minute = 20, headers = off, on_error = fail_closed)]
// One machine that tries one account. Its blocks do not keep the owner out.
#[rate_limit(
    namespace = "login-pair",
    key = arg(form.pair(&ip)),
    limit = 5,
    window = "15m",
    per_day = 10,
    count = failures,
    block_for = ["15m", "1h", "24h"],
    headers = off,
    on_error = fail_closed
)]
// Many machines that try one account. A good login resets it, so these are failures in a row.
#[rate_limit(
    namespace = "login-account",
    key = arg(form.account()),
    limit = 100,
    window = "365d",
    count = failures,
    headers = off,
    on_error = fail_closed
)]
#[post("/login")]
pub async fn login(
    form: web::Form<Login>,
    ip: ClientIp,
    info: RateLimitInfo,
    registry: Registry,
) -> actix_web::Result<HttpResponse> {
    // This attempt is among them.
    let attempts = info.usage("login-account").map_or(0, |usage| usage.windows[0].used);
    if attempts > 3 && form.captcha.as_deref() != Some("solved") {
        return Ok(HttpResponse::SeeOther().insert_header(("location", "/captcha")).finish());
    }
    // A 503 is not counted as a failure.
    if !is_password_right(&form).await.map_err(ErrorServiceUnavailable)? {
        return Ok(HttpResponse::Unauthorized().body("Wrong e-mail address or password\n"));
    }
    registry.client("login-account", &form.account())?.reset().await?;
    registry.client("login-pair", &form.pair(&ip))?.reset().await?;
    Ok(HttpResponse::Ok().body("Welcome\n"))
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let registry = Registry::builder().build()?;
    registry.verify()?;
    print!("{}", registry.policies());

    let port: u16 = std::env::var("PORT").map_or(Ok(8080), |port| port.parse())?;
    let server = HttpServer::new(move || App::new().app_data(registry.clone()).service(login))
        .bind(("127.0.0.1", port))?;
    println!(
        "Run this six times: curl -i http://{}/login -d 'email=demo@example.com&password=guess&captcha=solved'",
        server.addrs()[0]
    );
    Ok(server.run().await?)
}
