use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", limit = 5, window = "15M", block_for = "1h 30M")]
async fn handler() -> String {
    String::new()
}

fn main() {}
