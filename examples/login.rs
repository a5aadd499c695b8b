//! One attribute and no set-up: `cargo run --example login`.

use actix_trypema::rate_limit;
use actix_web::{App, HttpResponse, HttpServer, Responder, post, web};

#[derive(serde::Deserialize)]
struct Login {
    user: String,
    password: String,
}

#[rate_limit(namespace = "login", per_minute = 5, headers = off, on_error = fail_closed)]
#[post("/login")]
async fn login(form: web::Json<Login>) -> impl Responder {
    if form.user == "demo" && form.password == "demo" {
        HttpResponse::Ok().body("Welcome\n")
    } else {
        HttpResponse::Unauthorized().body("Wrong user or password\n")
    }
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let port: u16 = std::env::var("PORT").map_or(Ok(8080), |port| port.parse())?;
    let server =
        HttpServer::new(|| App::new().service(login)).workers(4).bind(("127.0.0.1", port))?;
    println!(
        r#"Run this six times: curl -i http://{}/login -H 'content-type: application/json' -d '{{"user":"demo","password":"demo"}}'"#,
        server.addrs()[0]
    );
    Ok(server.run().await?)
}
