use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", limit = configured, per_minute = 5)]
async fn with_a_constant() -> String {
    String::new()
}

#[rate_limit(namespace = "b", limit = configured, window = "15m")]
async fn with_a_window() -> String {
    String::new()
}

#[rate_limit(namespace = "c", per_minute = configured)]
async fn as_a_rate() -> String {
    String::new()
}

fn main() {}
