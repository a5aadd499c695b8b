use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", limit = 5, window = "15")]
async fn handler_1() -> String {
    String::new()
}

#[rate_limit(namespace = "a", limit = 5, window = "1500ms")]
async fn handler_2() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5, block_for = "0s")]
async fn handler_3() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5, backend_timeout = 200)]
async fn handler_4() -> String {
    String::new()
}

fn main() {}
