use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", limit = 5)]
async fn handler_1() -> String {
    String::new()
}

#[rate_limit(namespace = "a", window = "15m")]
async fn handler_2() -> String {
    String::new()
}

fn main() {}
