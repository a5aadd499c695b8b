use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", per_minute = 5)]
fn blocking() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5)]
struct Api;

impl Api {
    #[rate_limit(namespace = "a", per_minute = 5)]
    async fn method(&self) -> String {
        String::new()
    }
}

#[rate_limit(namespace = "a", per_minute = 5)]
async fn silent() {}

fn main() {}
