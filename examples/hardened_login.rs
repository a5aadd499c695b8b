//! A login limited by address and by account: `cargo run --example hardened_login`.

use std::error::Error;

use actix_trypema::{Registry, rate_limit};
use actix_web::{App, HttpResponse, HttpServer, post, web};

#[derive(serde::Deserialize)]
struct Login {
    email: String,
    password: String,
}

impl Login {
    /// The limiter must spell an account as the login does, or each spelling has its own guesses.
    fn account(&self) -> String {
        self.email.trim().to_lowercase()
    }
}

// The first limit is decided before the body is read. The second follows one account across
// addresses, and only wrong passwords count against it.
#[rate_limit(namespace = "login-ip", per_minute = 20, headers = off, on_error = fail_closed)]
#[rate_limit(
    namespace = "login-account",
    limit = 5,
    window = "15m",
    key = arg(form.account()),
    count = failures,
    block_for = "30m",
    headers = off,
    on_error = fail_closed
)]
#[post("/login")]
async fn login(
    form: web::Form<Login>,
    registry: web::Data<Registry>,
) -> Result<HttpResponse, Box<dyn Error>> {
    if form.account() == "demo@example.com" && form.password == "demo" {
        // The owner is back, so earlier typos no longer count.
        registry.client("login-account", &form.account())?.reset().await?;
        Ok(HttpResponse::Ok().body("Welcome\n"))
    } else {
        Ok(HttpResponse::Unauthorized().body("Wrong e-mail address or password\n"))
    }
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let registry = web::Data::new(Registry::builder().build()?);
    registry.verify()?;
    print!("{}", registry.policies());

    let port: u16 = std::env::var("PORT").map_or(Ok(8080), |port| port.parse())?;
    let server = HttpServer::new(move || App::new().app_data(registry.clone()).service(login))
        .bind(("127.0.0.1", port))?;
    println!(
        "Run this six times: curl -i http://{}/login -d 'email=demo@example.com&password=guess'",
        server.addrs()[0]
    );
    Ok(server.run().await?)
}
