use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", per_minute = 5, key = header("api key"))]
async fn handler_1() -> String {
    String::new()
}

fn main() {}
