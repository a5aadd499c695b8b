use actix_trypema::rate_limit;
use actix_web::{App, Responder, post, web};

#[rate_limit(namespace = "Log In", per_minute = 0, headers = of, blok_for = "1m")]
#[post("/login")]
async fn login(form: web::Json<String>) -> impl Responder {
    form.into_inner()
}

fn main() {
    App::new().service(login);
}
