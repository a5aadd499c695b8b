use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", concurrent = 0)]
async fn none() -> String {
    String::new()
}

#[rate_limit(namespace = "b", concurrent = 1_000_000)]
async fn too_many() -> String {
    String::new()
}

#[rate_limit(namespace = "c", concurrent = 2, cost = 3, block_for = "1m")]
async fn without_a_rate() -> String {
    String::new()
}

fn main() {}
