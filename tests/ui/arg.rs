use actix_trypema::rate_limit;
use actix_web::web::Json;

#[derive(serde::Deserialize)]
struct Login {
    email: String,
    balance: i64,
}

#[rate_limit(namespace = "a", per_minute = 5, key = arg(form.emial))]
async fn misspelt(form: Json<Login>) -> String {
    form.email.clone()
}

#[rate_limit(namespace = "b", per_minute = 5, cost = arg(form.balance))]
async fn signed(form: Json<Login>) -> String {
    form.email.clone()
}

#[rate_limit(namespace = "c", per_minute = arg(form.balance), cost = arg(Some(1_u64)))]
async fn optional(form: Json<Login>) -> String {
    form.email.clone()
}

fn main() {}
