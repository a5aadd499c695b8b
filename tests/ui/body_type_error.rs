use actix_trypema::rate_limit;
use actix_web::{HttpResponse, Responder, get};

#[rate_limit(namespace = "a", per_minute = 5)]
#[get("/")]
async fn inside() -> impl Responder {
    let count: u32 = "five";
    count.to_string()
}

#[rate_limit(namespace = "a", per_minute = 5)]
async fn returned() -> HttpResponse {
    "five"
}

fn main() {}
