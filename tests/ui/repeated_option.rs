use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", per_minute = 5, per_minute = 6)]
async fn handler_1() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5, limit = 9, window = "60s")]
async fn handler_2() -> String {
    String::new()
}

fn main() {}
