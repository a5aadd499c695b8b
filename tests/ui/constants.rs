use actix_trypema::rate_limit;

const NONE: u64 = 0;
const FIVE: u64 = 5;

#[rate_limit(namespace = "a", per_minute = NONE)]
async fn handler_1() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = FIVE, cost = FIVE + 1)]
async fn handler_2() -> String {
    String::new()
}

fn main() {}
